"""Whether a cell is at an end of what was tried, so that a better one may lie beyond."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optax_momentum._cells.grid import EFFECTIVE, is_numeric
from optax_momentum._results.trials import Trials

_LIMITS = {"momentum": (-1, 1), "dampening": (0, 1)}
_CONTINUOUS = ("learning_rate", EFFECTIVE, *_LIMITS)  # Even if written as whole numbers.


class End(NamedTuple):
    """A way in which an axis could be extended."""

    axis: str
    side: str  # "low" or "high".
    advice: str  # Such as "learning_rate above 0.3".


def open_ends(trials: Trials, cell: int, among: np.ndarray | None = None) -> list[End]:
    """The ends that `cell` is at, of the cells that the mask `among` picks, or of all."""
    cells = trials.cells
    kin = trials.kin(cell)  # One optimizer's range says nothing of another's.
    among = kin if among is None else among & kin
    tied = np.flatnonzero(among & (trials.standings == trials.standings[cell]).all(axis=1))
    ends = []
    for name, axis in sorted(cells.axes.items()):
        if not is_numeric(axis) or len(axis) == 1 or name in trials.ignored(cell):
            continue
        tried, held = cells.column(name)[among], cells.column(name, tied)
        rate = name == trials.rate_axis
        # One value is a setting, not a search. But a side with one of several rates is untuned.
        if tried.min() == tried.max() and not rate:
            continue
        # Where another value does exactly as well there is no sign of more to gain, unless the
        # rates tie because none of them has got anywhere.
        if held.min() < held.max() and not (rate and trials.stalled(cell)):
            continue
        if name == "momentum":  # Every method with momentum becomes the one at 0.
            tried = cells.column(name)[kin]
        for side, value, last in (
            ("low", held.min(), tried.min()),
            ("high", held.max(), tried.max()),
        ):
            if value == last and _can_pass(name, value.item(), side):
                ends.append(end(trials, name, side, value.item()))
    return ends


def advice(ends: Sequence[End]) -> str:
    *others, last = (end.advice for end in ends)
    return f"{', '.join(others)} and {last}" if others else last


def end(trials: Trials, name: str, side: str, value: float) -> End:
    advice = f"{name} {'below' if side == 'low' else 'above'} {trials.shown(name, value)}"
    return End(name, side, advice + " (but below 1)" * (name == "momentum" and side == "high"))


def _can_pass(name: str, value: float, side: str) -> bool:
    """Whether there is a sensible value beyond this one."""
    low, high = _LIMITS.get(name, (-np.inf, np.inf))
    if value == 0:  # It switches something off, and a change of sign is another method.
        return False
    if side == "high":
        return value < high
    is_count = isinstance(value, int) and name not in _CONTINUOUS
    return value > low and not (is_count and value == 1)
