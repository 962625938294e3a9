"""Beside training: the bar, the callback, checkpoints, and endings that lose nothing."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from optax_momentum._checks import check_function
from optax_momentum._engine.population import Population
from optax_momentum._engine.table import PENDING
from optax_momentum._engine.workers import uninterrupted
from optax_momentum._programs.arrays import count_bytes

_SECONDS_PER_BYTE = 2e-7  # A callback waits this long for each byte of a result that must be built.


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the work so far.

    Attributes:
        result: What the call would have returned, with its unfinished runs `"pending"`.

    Examples:
        >>> def press_ctrl_c(run):
        ...     raise KeyboardInterrupt
        >>> problem = om.Problem(lambda theta: theta**2, 1.0)
        >>> try:
        ...     om.train(problem, om.sgd_momentum(0.1), steps=1000, callback=press_ctrl_c)
        ... except om.Interrupted as stop:
        ...     print(stop.result.status)
        pending
    """

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return (
            "The work so far is this error's .result. In a notebook, run `import sys; result = "
            "sys.last_value.result` next, and pass start=result to carry on."
        )


class _EndedEarly(Exception):
    """The callback has asked for the end."""


class Watch:
    """Runs some training, and sees to it that what was done comes back however that ends.

    Args:
        callback: The user's.
        every: The seconds between calls of `save`.
    """

    def __init__(self, callback: Any, progress: bool | None, every: float = 0) -> None:
        check_function("callback", callback, optional=True)
        if not isinstance(progress, bool | np.bool_ | int | None):
            raise TypeError(
                f"progress must be True, False or None, but is a {type(progress).__name__}. To "
                "have a function called as training goes, pass it as callback."
            )
        self._callback, self._progress, self._every = callback, progress, every

    def run(
        self,
        population: Population,
        work: Callable[[], object],
        so_far: Callable[[bool], Any],
        save: Callable[[Any], None] | None = None,
        total: int | None = None,
    ) -> Any:
        """Calls `work`, and returns `so_far(True)`.

        Args:
            so_far: Gives the result, with or without the states of the runs that are under way.
            save: Writes a result as a checkpoint.
            total: The most steps that will be spent. By default, those that all runs have left.
        """
        self._population, self._so_far, self._save, self._total = population, so_far, save, total
        self._called_at, self._saved_at, self._saved = 0.0, time.monotonic(), self._mark()
        self._writing: Future[None] | None = None
        try:
            with (
                self._writer() as self._in_background,
                self._bar() as self._shown,
                _terminating(bool(save)),
                contextlib.suppress(_EndedEarly),
            ):
                if self._callback or save or not self._shown.disable:
                    population.observe = self._observe
                work()
        except BaseException as error:
            self._rescue(error)
            raise
        result = so_far(True)
        try:
            with uninterrupted():
                self._write(result)
        except KeyboardInterrupt:
            raise Interrupted(result) from None
        except Exception as error:
            error.result = result  # type: ignore[attr-defined]
            raise
        return result

    def _rescue(self, error: BaseException) -> None:
        # The other processes are not there to help with a snapshot.
        whole = not self._population.devices.distributed
        with contextlib.suppress(KeyboardInterrupt), uninterrupted():
            try:
                result = self._so_far(whole)
            except Exception:  # A step has failed. The last checkpoint has what that spoiled.
                self._population.abandon()
                result = self._so_far(whole := False)
            error.result = result  # type: ignore[attr-defined]
            try:
                if whole:
                    self._write(result)
            except OSError as failure:
                error.add_note(f"No checkpoint could be written on the way out: {failure}")
        if isinstance(error, KeyboardInterrupt):
            interrupted = Interrupted(result)
            interrupted.__notes__ = getattr(error, "__notes__", [])
            raise interrupted from None
        if self._population.table.spent:
            error.add_note(
                "The work so far is this error's .result. Pass it as start= to carry on."
            )

    def _write(self, result: Any, mark: tuple[int, int] | None = None) -> None:
        if self._save and (reached := mark or self._mark()) != self._saved:
            self._save(result)
            self._saved = reached

    @contextlib.contextmanager
    def _writer(self) -> Iterator[Callable[..., "Future[None]"]]:
        """A thread, so that training does not wait for the disk. Its last write is seen out."""
        pool = ThreadPoolExecutor(1, "optax_momentum")
        try:
            yield pool.submit
        finally:
            with uninterrupted():
                pool.shutdown()

    def _write_if_due(self) -> None:
        devices = self._population.devices
        due = devices.agree(time.monotonic() - self._saved_at >= self._every)
        if self._writing and (due or self._writing.done()):
            self._writing.result()  # It raises the error of a write that has failed.
        if due:
            if devices.distributed:  # The processes write together, so in step with training.
                self._write(self._so_far(True))
            else:
                self._writing = self._in_background(self._write, self._so_far(True), self._mark())
            self._saved_at = time.monotonic()

    def _mark(self) -> tuple[int, int]:
        """Changes with any progress. Scoring a run, or pruning one, takes no step."""
        table = self._population.table
        return table.spent, int(np.count_nonzero(table.status == PENDING))

    def _observe(self) -> None:
        table, devices = self._population.table, self._population.devices
        if not self._shown.disable:
            self._shown.update(self._done() - self._shown.n)
        if self._save:
            self._write_if_due()
        if self._callback:
            pause = _SECONDS_PER_BYTE * (count_bytes(table.curves) + 100 * len(table))
            if devices.agree(time.monotonic() - self._called_at >= (pause if pause > 0.01 else 0)):
                ends = bool(self._callback(self._so_far(False)))
                self._called_at = time.monotonic()
                if not devices.agree(not ends):
                    raise _EndedEarly

    def _done(self, everything: bool = False) -> int:
        """The steps that are behind us, or will never be taken."""
        table, cohorts = self._population.table, self._population.cohorts
        if self._total is not None:
            return self._total if everything else table.spent
        first, last = np.array([(c.course.first, c.course.last) for c in cohorts])[table.cohort].T
        reached = last if everything else np.where(table.status == PENDING, table.step, last)
        return int((reached - first).sum())

    def _bar(self) -> Any:
        shown = self._progress
        if shown is None:
            shown = self._population.devices.leader and (
                sys.stderr.isatty() or "ipykernel" in sys.modules
            )
        counts = {"total": self._done(True), "initial": self._done()} if shown else {}
        return tqdm(
            unit=" steps", unit_scale=True, delay=1, leave=False, disable=not shown, **counts
        )


@contextlib.contextmanager
def _terminating(wanted: bool) -> Iterator[None]:
    """Turns SIGTERM into an exit that unwinds, unless the program has its own use for it."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with contextlib.ExitStack() as stack:
        if wanted and free and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, leave))
        yield
