"""A grid on some seeds, as runs of a population."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from optax_momentum._cells.families import Family, Placed
from optax_momentum._cells.grid import Cells
from optax_momentum._cells.recipe import steps_per_epoch
from optax_momentum._cells.variants import Variant
from optax_momentum._engine.plan import Demand, Plan
from optax_momentum._engine.population import Population
from optax_momentum._engine.table import COMPLETE, PENDING, Course
from optax_momentum._search import ranking

DEFAULT_POINTS = 100


class Goal(NamedTuple):
    """The score that picks a winner, and whether its `"min"` or its `"max"` does."""

    metric: str
    mode: str


class Timeline(NamedTuple):
    """When runs begin, end and are recorded.

    Attributes:
        points: In steps, or with `epochs` in those.
        scored: At how many of the last points runs are scored too.
        last: The step at which runs end, if that is before their variant's length.
    """

    points: np.ndarray
    scored: int
    epochs: bool = False
    first: int = 0
    last: int | None = None


def spaced(first: int, last: int, count: int) -> np.ndarray:
    """Up to `count` steps from `first` to the one before `last`, which is always among them."""
    backwards = np.linspace(last - 1, first, min(count, last - first))
    return np.round(backwards[::-1]).astype(np.int32)


def as_steps(epochs: np.ndarray, pace: Fraction | float) -> np.ndarray:
    """The step that is under way at each of `epochs`."""
    return np.floor(epochs * float(pace) + 1e-6).astype(np.int32)


class Sheet:
    """Adds every cell on every seed to a population, and knows which run is which.

    Attributes:
        runs: Over (cell, seed). Cells that differ only in an axis that they do not take share runs.
        variants: Each distinct variant, and `variant` the index of each cell's.
        cell_of: For each of the population's runs, a cell that has it, or −1.
    """

    def __init__(
        self,
        population: Population,
        cells: Cells,
        placed: Sequence[Placed],
        seeds: Sequence[int],
        timeline: Timeline,
        goal: Goal,
    ) -> None:
        self.population, self.table = population, population.table
        self.seeds, self.timeline, self.goal = seeds, timeline, goal
        self.variants: list[Variant] = []
        self.families: list[Family] = []
        self.runs = np.zeros((0, len(seeds)), int)
        self.variant, self.distinct = np.zeros(0, np.int32), np.zeros(0, int)
        self._courses: dict[Family, Course] = {}
        self.extend(cells, placed)

    def extend(self, cells: Cells, placed: Sequence[Placed]) -> None:
        """`cells` are those that it has and then new ones, which `placed` numbers from 0."""
        known, courses = len(self.runs), self._courses
        runs = np.zeros((cells.size - known, len(self.seeds)), int)
        variant = np.zeros(len(runs), np.int32)
        numbers = {seen: number for number, seen in enumerate(self.variants)}
        for group in placed:
            if numbers.setdefault(group.variant, len(numbers)) == len(self.variants):
                self.variants.append(group.variant)
                self.families.append(group.family)
        for family in dict.fromkeys(group.family for group in placed):
            course = courses.setdefault(family, self._course(family))
            groups = [group for group in placed if group.family is family]
            members = np.concatenate([group.members for group in groups])
            own = np.concatenate([group.cells for group in groups])
            runs[own] = self.population.add(family, course, members, self.seeds)
            for group in groups:
                runs[group.twins] = runs[group.cells[group.twin_of]]
                variant[group.cells] = variant[group.twins] = numbers[group.variant]
        self.cells, self.runs = cells, np.concatenate([self.runs, runs]) if known else runs
        self.variant = np.append(self.variant, variant)
        distinct = np.sort(np.concatenate([group.cells for group in placed]))
        self.distinct = np.append(self.distinct, known + distinct)
        self.cell_of = np.full(len(self.table), -1)
        self.cell_of[self.runs[self.distinct]] = self.distinct[:, None]
        self.courses = [courses[family] for family in self.families]
        # The first seed goes last: its parameters are kept, and by then the means are known.
        self.order = self.runs[self.distinct].T[::-1].ravel()

    @property
    def lengths(self) -> np.ndarray:
        """The step at which each cell's runs end."""
        return np.array([course.last for course in self.courses])[self.variant]

    def prepare(self, earlier: Mapping[Family, Plan] | None = None) -> None:
        """Compiles the families that have runs to make."""
        pending, demands = self.table.status[self.runs[self.distinct]] == PENDING, {}
        numbers = {family: number for number, family in enumerate(dict.fromkeys(self.families))}
        family_of = np.array([numbers[f] for f in self.families])[self.variant[self.distinct]]
        for family, course in dict(zip(self.families, self.courses, strict=True)).items():
            own = pending[family_of == numbers[family]]
            if own.any() and family not in self.population.plans:
                gaps = np.diff(course.points[course.scored])
                stride = int(gaps.max()) if gaps.size else course.last - course.first
                cells, seeds = int(own.sum(0).max()), int(own.any(0).sum())
                demands[family] = Demand(cells, seeds, course.last - course.first, stride)
        self.population.prepare(demands, earlier or {})

    def standings(self, cells: np.ndarray, status: int = COMPLETE) -> np.ndarray:
        """By their latest scores. Only a cell with this status on every seed can win."""
        runs, names = self.runs[cells], {self.goal.metric, "loss"} & self.table.scores.keys()
        scores = {name: self.table.scores[name][runs] for name in names}
        return ranking.standing(scores, self.table.status[runs] == status, *self.goal)

    def keep_best(self, finished: np.ndarray) -> np.ndarray:
        """The first seed's run of the best cell, and of any that is not decided yet."""
        ours = np.isin(finished, self.order) if len(self.order) < len(self.table) else True
        ours = np.broadcast_to(ours, finished.shape)
        cells = self.cell_of[finished[ours & (self.table.seed[finished] == self.seeds[0])]]
        if (
            len(self.distinct) < self.cells.size
        ):  # A tie goes by the values of any that share a run.
            cells = np.flatnonzero(np.isin(self.runs[:, 0], self.runs[cells, 0]))
        best = ranking.winner(self.cells, self.standings(cells), cells)
        undecided = (self.table.status[self.runs[cells]] == PENDING).any(axis=1)
        return np.append(finished[~ours], self.runs[cells[undecided | (cells == best)], 0])

    def keep_all(self, finished: np.ndarray) -> np.ndarray:
        return np.asarray(finished[self.table.status[finished] == COMPLETE])

    def _course(self, family: Family) -> Course:
        timeline, points = self.timeline, self.timeline.points
        if timeline.epochs:
            points = as_steps(points, steps_per_epoch(family.first.staged.source))
        scored = np.arange(len(points)) >= len(points) - timeline.scored
        return Course(timeline.first, timeline.last or family.first.steps, points, scored)


def share_of(course: Course, step: int, steps: int) -> int:
    """The step of `course` that is as far along as `step` is in a run of `steps`."""
    return math.ceil(step * course.last / steps)
