"""What has been made from programs, such as their compiled forms, kept for the whole process."""

import collections
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_REMEMBERED = 256
_memory: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


def remembered(key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, or what it gave for an equal key, in this call or an earlier one."""
    known = _memory.pop(key, None)
    failed = isinstance(known, Future) and known.done() and (known.cancelled() or known.exception())
    _memory[key] = made = make() if known is None or failed else known
    while len(_memory) > _MOST_REMEMBERED:
        _memory.popitem(last=False)
    return made
