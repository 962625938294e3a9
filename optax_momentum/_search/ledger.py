"""All that one `tune` has run, as a sheet for each stage, and what is left of its budget."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from optax_momentum._cells.families import Catalogue
from optax_momentum._cells.grid import Cells, identity
from optax_momentum._engine.plan import Demand
from optax_momentum._engine.population import Population
from optax_momentum._engine.table import PENDING, Course
from optax_momentum._engine.workers import uninterrupted
from optax_momentum._search.halving import Rungs
from optax_momentum._search.sheet import Goal, Sheet, Timeline
from optax_momentum._search.terrain import Terrain

STAGES = PROBES, TRIALS, CHECKS, FINALISTS = "probes", "trials", "checks", "finalists"

_LEAST_BATCH = 4


class Ledger:
    """A cell that a stage already has is not run again, so a search can retrace its steps for free.

    Args:
        timelines: For each stage.
        steps: The length of the longest run.
        budget: In steps.

    Attributes:
        batch: How many trials run at once. It is even, to fill two threads or a tile of two.
        points: For each stage, the point of each of its sheet's cells.
        rungs: The trials' standings where they were paused.
        spent_before: The steps that earlier calls took.
    """

    def __init__(
        self,
        population: Population,
        catalogue: Catalogue,
        terrain: Terrain,
        timelines: Mapping[str, Timeline],
        goal: Goal,
        steps: int,
        budget: int,
    ) -> None:
        self.population, self.catalogue, self.terrain = population, catalogue, terrain
        self.timelines, self.goal = timelines, goal
        self.steps = steps
        self.budget = budget
        self.batch = max(_LEAST_BATCH, budget // steps // 20 * 2)
        self.sheets: dict[str, Sheet] = {}
        self.points = {stage: np.zeros((0, len(terrain.names))) for stage in STAGES}
        self.rungs: Rungs = {}
        self.spent_before = 0
        self._numbers: dict[str, dict[Hashable, int]] = {stage: {} for stage in STAGES}

    @property
    def spent(self) -> int:
        return self.spent_before + self.population.table.spent

    @property
    def left(self) -> int:
        """The steps that are neither spent, nor owed to runs that are under way."""
        table, owed = self.population.table, 0
        for sheet in self.sheets.values():
            remaining = sheet.lengths[:, None] - table.step[sheet.runs]
            owed += int(remaining[table.status[sheet.runs] == PENDING].sum())
        return self.budget - self.spent - owed

    def length(self, stage: str) -> int:
        return self.timelines[stage].last or self.steps

    def read(self, points: np.ndarray) -> Cells:
        return self.catalogue.recipe.read(self.terrain.cells(points))

    def add(
        self, stage: str, points: np.ndarray, seeds: Sequence[int], allowance: float = np.inf
    ) -> np.ndarray:
        """Adds the new ones of `points` while `allowance` lasts, and returns all that are there."""
        numbers, keys = self._numbers[stage], list(map(identity, self.terrain.cells(points)))
        new = [row for row, key in enumerate(keys) if key not in numbers and keys.index(key) == row]
        new = new[: int(np.clip(allowance / (self.length(stage) * len(seeds)), 0, len(new)))]
        if new:
            placed = self.catalogue.place(self.read(points[new]))
            every = np.concatenate([self.points[stage], points[new]])
            with uninterrupted():
                if stage in self.sheets:
                    self.sheets[stage].extend(self.read(every), placed)
                else:
                    self.sheets[stage] = Sheet(
                        self.population,
                        self.read(every),
                        placed,
                        seeds,
                        self.timelines[stage],
                        self.goal,
                    )
                numbers |= {keys[row]: number for number, row in enumerate(new, len(numbers))}
                self.points[stage] = every
        return np.array([numbers[key] for key in dict.fromkeys(keys) if key in numbers], int)

    def advance(self, stage: str, until: Callable[[Course], int] | None = None) -> None:
        """Takes a stage's pending runs to a step, or to their end."""
        if (sheet := self.sheets.get(stage)) is None:
            return
        table, population = sheet.table, self.population
        waiting = sheet.variant[(table.status[sheet.runs] == PENDING).any(axis=1)]
        # One plan serves every stage, so it is made for a batch of trials.
        # On a CPU, a few trials gain less from sharing a tile than it costs to compile.
        apart = self.batch <= _LEAST_BATCH and not population.devices.chunked
        cells = min(self.batch, population.devices.cores) if apart else self.batch
        demand = Demand(cells, 1, steps=self.budget // cells, stride=self.length(PROBES))
        families = dict.fromkeys(sheet.families[variant] for variant in waiting)
        if new := {family: demand for family in families if family not in population.plans}:
            population.prepare(new, {})
        population.advance(sheet.order, sheet.keep_best, until)
