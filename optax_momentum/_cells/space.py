"""Spaces: axes that are lists or distributions, from which cells are drawn."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optax_momentum._cells.grid import identity, is_numeric, labels, plain
from optax_momentum._cells.reading import read_grid
from optax_momentum._checks import check_seed, whole_number

_MOST_DRAWS = 64  # For each cell that is wanted, where draws repeat.


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """One axis of a space.

    Attributes:
        at: Its quantile function, from shares between 0 and 1 to values.
        choices: Its values, if it is a list. Numbers are sorted.
    """

    at: Callable[[np.ndarray], np.ndarray]
    choices: np.ndarray | None = None

    def shares(self) -> np.ndarray:
        """One for each choice, or two near the ends of a distribution."""
        if self.choices is None:
            return np.array([0.005, 0.995])
        return (np.arange(len(self.choices)) + 0.5) / len(self.choices)

    def describe(self) -> list[str]:
        """Enough to recognize it by, in any process."""
        values = self.at(np.union1d(self.shares(), 0.5))
        return [f"{x:.9g}" if isinstance(x, float) else repr(x) for x in labels(values)]


def read_space(space: Any) -> dict[str, Range]:
    if not isinstance(space, Mapping):
        raise TypeError(
            "space must be a dict from names to lists or SciPy distributions, but is a "
            f"{type(space).__name__}."
        )
    if not space:
        raise ValueError("space is empty. Give it an axis, such as {'nesterov': [False, True]}.")
    return {name: _read_range(name, given) for name, given in space.items()}


def sample(space: Mapping[str, Any], n: int, *, seed: int = 0) -> list[dict[str, Any]]:
    """`n` distinct cells for `sweep`, which cover a space more evenly than random ones would.

    They are a scrambled Halton sequence, so a larger `n` adds to the same cells, and `start=` then
    runs only the new ones. A space that has fewer than `n` cells gives fewer.

    Args:
        space: For each axis, a list, a SciPy distribution, or one value.
        n: How many cells.
        seed: Picks the scrambling.

    Examples:
        >>> import scipy.stats
        >>> space = {"learning_rate": scipy.stats.loguniform(0.01, 1), "nesterov": [False, True]}
        >>> cells = om.sample(space, 8)
        >>> len(cells), sum(cell["learning_rate"] < 0.1 for cell in cells)
        (8, 4)
    """
    from scipy.stats import qmc  # Slow to load.

    ranges, n = read_space(space), whole_number("n", n, 1)
    sequence = qmc.Halton(len(ranges), seed=check_seed("seed", seed))
    cells: dict[Any, dict[str, Any]] = {}
    for _ in range(_MOST_DRAWS):
        shares = sequence.random(n).T
        columns = [axis.at(column) for axis, column in zip(ranges.values(), shares, strict=True)]
        for row in zip(*columns, strict=True):
            values = tuple(map(plain, row))
            cells.setdefault(identity(values), dict(zip(ranges, values, strict=True)))
        if len(cells) >= n:
            break
    return list(cells.values())[:n]


def _read_range(name: str, given: Any) -> Range:
    if quantile := getattr(given, "ppf", None) or getattr(given, "icdf", None):
        return _distribution(name, given, quantile)
    if hasattr(given, "rvs"):
        raise TypeError(f"The axis {name!r} has no ppf. Give a SciPy distribution of one variable.")
    choices = read_grid({name: given}, lambda _: None).axes[name]
    choices = np.sort(choices) if is_numeric(choices) else choices
    return Range(lambda shares: choices[(shares * len(choices)).astype(int)], choices)


def _distribution(name: str, given: Any, quantile: Callable[[Any], Any]) -> Range:
    try:
        middle = np.asarray(quantile(0.5))
    except TypeError:
        middle = np.array(np.nan)
    if middle.shape or not np.isfinite(middle):
        raise ValueError(
            f"The distribution of the axis {name!r} has no one median. Give it valid parameters, "
            "as in scipy.stats.loguniform(1e-6, 1e-1)."
        )
    counts = not hasattr(given, "pdf") or any("Discrete" in c.__name__ for c in type(given).mro())
    kind = int if counts and middle == np.round(middle) else float
    return Range(lambda shares: np.asarray(quantile(shares)).astype(kind))
