"""A call's checkpoint folder, which only the leading process claims and writes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from optax_momentum._engine.devices import Devices
from optax_momentum._results.result import Result
from optax_momentum._results.tuning import Tuning
from optax_momentum._store.folder import Folder
from optax_momentum._store.record import Record


class Checkpoint(NamedTuple):
    """What the folder held, and how to write to it. All are `None` where there is no folder.

    Attributes:
        set_aside: Writes a record under another name, where no checkpoint will replace it.
    """

    stored: Record | None = None
    save: Callable[[Result | Tuning], None] | None = None
    set_aside: Callable[[Record, str], None] | None = None


@contextlib.contextmanager
def claimed(path: str | os.PathLike[str] | None, devices: Devices) -> Iterator[Checkpoint]:
    if path is None:
        yield Checkpoint()
        return
    folder = Folder(path)

    def write(record: Record, *name: str) -> None:
        with devices.together():
            if devices.leader:
                folder.write(record, *name)

    with contextlib.ExitStack() as stack:
        with devices.together():
            if devices.leader:
                stack.enter_context(folder)
        yield Checkpoint(folder.read(), lambda result: write(result._record), write)
