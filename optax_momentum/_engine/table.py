"""What is known of each run, as plain arrays."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from optax_momentum._engine.kernel import Rows

STATUSES = ("complete", "diverged", "pruned", "pending")
COMPLETE, DIVERGED, PRUNED, PENDING = range(4)


@dataclasses.dataclass(frozen=True, eq=False)
class Course:
    """The steps that some runs take.

    Attributes:
        points: The steps at which their curves are recorded.
        scored: Whether they are scored too, at each of those.
    """

    first: int
    last: int
    points: np.ndarray
    scored: np.ndarray


class Held(NamedTuple):
    """The states of some runs of one family, at one step, on the host."""

    runs: np.ndarray
    step: int
    rows: Rows

    def take(self, which: np.ndarray | slice) -> "Held":
        return Held(self.runs[which], self.step, jax.tree.map(lambda x: x[which], self.rows))


def join(parts: list[Held]) -> Held:
    if len(parts) == 1:
        return parts[0]
    runs, rows = jax.tree.map(lambda *x: np.concatenate(x), *((p.runs, p.rows) for p in parts))
    return Held(runs, parts[0].step, rows)


class Table:
    """A row for each run: a member of a family, on a seed. It only grows.

    Attributes:
        cohort: Which family and course each run has.
        step: The step at which it ended, or which it has reached.
        scores: Its latest scores, and `scored` the step at which it got them.
        start: Its metric before the first step.
        curves: Its curves, by their names in a result. They are NaN where they are not known.
        spent: The training steps that were taken, replays included.
    """

    def __init__(self, points: int) -> None:
        self.points, self.spent = points, 0
        self.cohort, self.member, self.step, self.scored = np.zeros((4, 0), np.int32)
        self.seed = np.zeros(0, np.uint32)
        self.status = np.zeros(0, np.int8)
        self.start = np.zeros(0)
        self.scores: dict[str, np.ndarray] = {}
        self.curves: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.status)

    def add(self, cohort: int, members: np.ndarray, seeds: np.ndarray, step: int) -> np.ndarray:
        def grown(column: np.ndarray, values: object) -> np.ndarray:
            more = np.full((len(members), *column.shape[1:]), values, column.dtype)
            return np.concatenate([column, more]) if len(column) else more

        self.cohort, self.member = grown(self.cohort, cohort), grown(self.member, members)
        self.seed, self.step = grown(self.seed, seeds), grown(self.step, step)
        self.scored = grown(self.scored, -1)
        self.status, self.start = grown(self.status, PENDING), grown(self.start, np.nan)
        for columns in (self.scores, self.curves):
            columns.update({name: grown(x, _blank(x.dtype)) for name, x in columns.items()})
        return np.arange(len(self) - len(members), len(self))

    def score(self, name: str) -> np.ndarray:
        if name not in self.scores:
            self.scores[name] = np.full(len(self), np.nan)
        return self.scores[name]

    def curve(self, name: str, like: jax.ShapeDtypeStruct | None = None) -> np.ndarray:
        """By default, a curve of scores."""
        if name not in self.curves:
            shape, dtype = ((), np.dtype(float)) if like is None else (like.shape, like.dtype)
            self.curves[name] = np.full((len(self), self.points, *shape), _blank(dtype), dtype)
        return self.curves[name]

    def end(self, runs: np.ndarray, steps: np.ndarray, points: np.ndarray) -> None:
        """Marks runs as diverged at these steps, and clears what they recorded from then on."""
        self.status[runs], self.step[runs] = DIVERGED, steps
        row, point = np.nonzero(points >= steps[:, None])
        for curve in self.curves.values():
            curve[runs[row], point] = _blank(curve.dtype)


def _blank(dtype: np.dtype) -> float:
    return 0 if dtype.kind in "biu" else np.nan
