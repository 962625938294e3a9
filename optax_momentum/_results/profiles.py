"""Each axis's profile: the best score at each of its values, with the other axes tuned."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optax_momentum._cells.grid import is_numeric, labels, plain
from optax_momentum._cells.recipe import OPTIMIZER
from optax_momentum._results.findings import Finding
from optax_momentum._results.trials import Trials
from optax_momentum._results.words import digits, show
from optax_momentum._search.ranking import value_ranks

_MOST_LINES = 8
_MOST_RANGES = 5


class Bests(NamedTuple):
    """For each group of cells, in the order of the groups' numbers, the best one."""

    cell: np.ndarray
    score: np.ndarray  # NaN where no cell has one.
    why_not: np.ndarray  # Such as "diverged", or "" where there is a score.


class Ranges(NamedTuple):
    """Runs of neighbouring values on an axis, as indices into it, and the best cell in each."""

    first: np.ndarray
    last: np.ndarray
    bests: Bests


def best_of_each(trials: Trials, groups: np.ndarray, among: np.ndarray) -> Bests:
    """`groups` has a number for every cell, and only those in the mask `among` count."""
    ranked = trials.ranked[among[trials.ranked]]
    cells = ranked[np.unique(groups[ranked], return_index=True)[1]]
    badness = trials.badness[cells]

    def holds(mask: np.ndarray) -> np.ndarray:
        return np.isin(groups[cells], groups[among & mask])

    # A group has diverged only if none of its cells is still to finish, or was stopped early.
    diverged = trials.any_seed("diverged")
    reasons = {
        "": badness < np.inf,
        "pending": holds(trials.undecided),
        "pruned": holds(trials.any_seed("pruned") & ~diverged),
        "diverged": holds(diverged),
    }
    score = np.where(badness < np.inf, badness * (1 if trials.facts.mode == "min" else -1), np.nan)
    return Bests(cells, score, np.select(list(reasons.values()), list(reasons), "no score"))


def profile(trials: Trials, name: str, among: np.ndarray, most: int | None = None) -> Ranges:
    """The best at each of an axis's values, or in each of at most `most` ranges of them."""
    axis, codes = trials.cells.axes[name], trials.cells.codes(name)
    used = np.unique(codes[among])
    used = used[np.argsort(value_ranks(axis)[used])]
    number = np.arange(len(used)) * min(most or len(used), len(used)) // len(used)
    group = np.zeros(len(axis), int)
    group[used] = number
    starts = np.unique(number, return_index=True)[1]
    ends = np.append(starts[1:], len(used)) - 1
    return Ranges(used[starts], used[ends], best_of_each(trials, group[codes], among))


def is_sampled(trials: Trials, name: str) -> bool:
    """Whether so few cells share a value of this axis that the rest are not tuned there."""
    if trials.cells.listed is None or not is_numeric(trials.cells.axes[name]):
        return False
    uses = np.unique(trials.cells.codes(name)[trials.takes(name)], return_counts=True)[1]
    per_optimizer = uses / max(
        1, sum((own & trials.takes(name)).any() for own in trials.rivals.values())
    )
    return len(trials.varied) > 1 and len(uses) > 6 and bool(np.median(per_optimizer) < 2)


def axes(trials: Trials, width: int) -> Iterator[Finding]:
    """A line for each axis, of at most `width` characters. A map shows two axes better."""
    if len(trials.varied) <= 2:
        return
    names = [n for n in trials.varied if trials.takes(n).any()]
    profiles = {name: profile(trials, name, trials.takes(name)) for name in names}
    data = {
        name: {
            "values": list(map(plain, trials.cells.axes[name][found.first])),
            "scores": [None if np.isnan(x) else x for x in found.bests.score.tolist()],
        }
        for name, found in profiles.items()
    }
    names = [name for name in names if not (name == OPTIMIZER and trials.rivals)]
    shown = names if len(names) <= _MOST_LINES else names[: _MOST_LINES - 1]
    margin = max(map(len, shown), default=0) + 2
    lines = [f"{name:<{margin}}{_line(trials, name, width - margin)}" for name in shown]
    lines += [f"... and {len(names) - len(shown)} more: see plot_axes()."] * (shown != names)
    field = "the other axes tuned"
    if trials.cells.listed is not None:
        field = "the other axes as in the best cell there"
    field += ", after pruning" * bool(trials.any_seed("pruned").any())
    title = f"Best {trials.facts.metric} at each value, with {field}:"
    yield Finding("axes", "\n".join([title, *lines]), data)


def _line(trials: Trials, name: str, width: int) -> str:
    """Every value if they fit. Otherwise numbers are joined into ranges, and the rest cut short."""
    among, axis = trials.takes(name), trials.cells.axes[name]
    if not is_numeric(axis):
        found = profile(trials, name, among)
        entries = _entries(trials, name, found)
        if len(" | ".join(entries)) > width:
            entries = [entries[i] for i in np.argsort(trials.badness[found.bests.cell])] + ["..."]
            while len(entries) > 2 and len(" | ".join(entries)) > width:
                del entries[-2]
        return " | ".join(entries)
    each = [len(axis)] * (len(axis) <= 12 and not is_sampled(trials, name))
    for most in [*each, *range(_MOST_RANGES, 1, -1)]:
        found = profile(trials, name, among, most)
        for least in (3, 2):
            if len(line := " | ".join(_entries(trials, name, found, least))) <= width:
                return line
    return line


def _entries(trials: Trials, name: str, found: Ranges, least: int = 3) -> list[str]:
    """Each range and its score, to at least `least` digits."""
    axis, bests = trials.cells.axes[name], found.bests
    ends = np.union1d(found.first, found.last)
    values = labels(axis[ends])
    places = (
        digits(*values, least=3 if len(ends) == len(found.first) else 2)
        if axis.dtype.kind == "f"
        else 3
    )
    text = {end: show(value, places) for end, value in zip(ends.tolist(), values, strict=True)}
    # Enough to tell the best from the next, unless that is a matter of rounding.
    leading = bests.score[np.argsort(trials.badness[bests.cell])][:2]
    shown = min(digits(*leading, least=least), 6)
    return [
        text[first] + f" to {text[last]}" * (first != last) + f": {why or f'{score:.{shown}g}'}"
        for first, last, score, why in zip(
            found.first.tolist(), found.last.tolist(), bests.score, bests.why_not, strict=True
        )
    ]
