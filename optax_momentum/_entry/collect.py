"""From a population's plain arrays to a result."""

import dataclasses
import functools
import importlib
from typing import Any

import numpy as np

from optax_momentum._cells.grid import EFFECTIVE, label
from optax_momentum._cells.recipe import OPTIMIZER, RESERVED, Recipe, steps_per_epoch
from optax_momentum._cells.variants import Variant
from optax_momentum._engine.table import COMPLETE, DIVERGED, PENDING, STATUSES, Held
from optax_momentum._entry.keeping import to_stacks
from optax_momentum._results.dataset import Facts, build_dataset
from optax_momentum._results.result import Result
from optax_momentum._rule import sgd_momentum
from optax_momentum._search.sheet import Sheet
from optax_momentum._store.record import Record
from optax_momentum._training.data import not_finite
from optax_momentum._training.problem import Problem
from optax_momentum._training.scoring import first_flaws

_LIBRARIES = ("optax_momentum", "jax", "jaxlib", "optax", "numpy", "xarray")
_SUSPECT_BATCHES = 256  # Of a stream, that are read again to find out why runs diverged.


def check_names(
    variant: Variant, axes: list[str], metric: str | None, scored: bool, pruned: bool
) -> None:
    """The metric must be a score, and no two variables of the result may have one name."""
    scores = list(variant.score.outputs)
    if metric is not None and metric not in scores:
        raise ValueError(
            f"metric is {metric!r}, but the scores are {scores}. "
            "Choose one of those, or return it from evaluate."
        )
    names = [*axes, *scores, *variant.routine.curves, *(f"eval_{n}" for n in scores if scored)]
    for name in names:
        if names.count(name) > 1 or (name in RESERVED and name in scores and name != "loss"):
            raise ValueError(
                f"The result would use the name {name!r} twice. Rename the axis or the score."
            )
    if (scored or pruned) and variant.scoring.rereads:
        raise ValueError(
            "With a stream as data, eval_history and prune need eval_data. Otherwise each score "
            "would read the whole stream again."
        )


@dataclasses.dataclass(eq=False)
class Collector:
    """Builds the result of a sheet so far.

    Attributes:
        seeded: Whether the result has a dimension of seeds.
        plan: How it ran before, in case nothing runs now.
    """

    sheet: Sheet
    recipe: Recipe
    seeded: bool
    pruned: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    plan: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._spent_before = self.sheet.table.spent

    def result(
        self, states: list[Held], notes: Any = None, arrays: Any = None, spent: int | None = None
    ) -> Result:
        """`spent` is the sheet's share of the steps, where the population has other sheets."""
        sheet, table, runs = self.sheet, self.sheet.table, self.sheet.runs
        status, points = table.status[runs], sheet.timeline.points
        names = sorted(table.scores, key=lambda name: name != "loss")
        variables = {
            **{n: np.where(status == COMPLETE, table.scores[n][runs], np.nan) for n in names},
            "status": np.array(STATUSES)[status],
            "steps_run": table.step[runs],
            "start_score": table.start[runs],
        }
        if self.pruned:
            variables["last_score"] = table.scores[sheet.goal.metric][runs]
        if sheet.timeline.epochs:
            paces = [float(steps_per_epoch(v.staged.source)) for v in sheet.variants]
            variables["steps_per_epoch"] = np.array(paces)[sheet.variant, None] * np.ones(
                runs.shape
            )
        for name, curve in table.curves.items() if len(points) else ():
            if sheet.timeline.scored or not name.startswith("eval_"):
                variables[name] = curve[:, : len(points)][runs]
        seeds = sheet.seeds if self.seeded else None
        facts = self._facts(names, table.spent - self._spent_before if spent is None else spent)
        dataset = build_dataset(sheet.cells, seeds, points, variables, facts)
        shared = {"run": sheet.cell_of[runs[:, 0]]} if len(sheet.distinct) < len(runs) else {}
        record = Record(dataset, to_stacks(sheet, states), notes or {}, (arrays or {}) | shared)
        optimized = isinstance(sheet.variants[0].staged.source, Problem)
        return Result(record, self.recipe.without_subject() if optimized else None)

    def _facts(self, scores: list[str], spent: int) -> Facts:
        sheet, recipe, population = self.sheet, self.recipe, self.sheet.population
        source, variants = sheet.variants[0].staged.source, sheet.variants
        optimized, held_out = isinstance(source, Problem), source.eval_data is not None
        usual = optimized and recipe.factories == {"": sgd_momentum}
        plans = [population.plans[f] for f in sheet.families if f in population.plans]
        return Facts(
            axes=list(sheet.cells.axes),
            scores=scores,
            metric=sheet.goal.metric,
            mode=sheet.goal.mode,
            steps=int(sheet.lengths.max()),
            epochs=recipe.epochs if sheet.timeline.epochs else None,
            scored_on="no" if source.data is None else "validation" if held_out else "training",
            noisy=any(variant.noisy for variant in variants),
            noisy_scores=self._noisy_scores,
            optimizer=", ".join(str(label(f)) for f in recipe.factories.values()) * optimized,
            default_optimizer=usual
            and (EFFECTIVE not in sheet.cells.axes or recipe.converts(sheet.cells)),
            ignored={
                str(v.values[OPTIMIZER]): [n for n in sheet.cells.axes if n not in v.values]
                for v in variants
                if recipe.rivals
            },
            untrained=variants[0].staged.untrained(),
            steps_spent=spent,
            plan=vars(min(plans, key=lambda plan: plan.tile)) if plans else self.plan,
            device=str(population.devices),
            versions={name: importlib.import_module(name).__version__ for name in _LIBRARIES},
            notes=self.notes + population.notes,
            bad_data=self._bad_data(),
        )

    @functools.cached_property
    def _noisy_scores(self) -> bool:
        return any(family.first.scored_with_noise for family in dict.fromkeys(self.sheet.families))

    def _bad_data(self) -> list[str]:
        """Where the data is not finite. A stream is read again only if no cell has completed."""
        table, runs, seed = self.sheet.table, self.sheet.runs, self.sheet.seeds[0]
        status, flaws = table.status[runs], self._flaws
        if (status == DIVERGED).any(axis=1).all() and not (status == PENDING).any():
            steps = min(_SUSPECT_BATCHES, int(table.step[runs[:, 0]].max()))
            for batches in {variant.scoring.batches for variant in self.sheet.variants}:
                if batches.streamed:
                    flaws = flaws + first_flaws("data", batches.checked(seed, steps))
        return sorted(set(flaws))

    @functools.cached_property
    def _flaws(self) -> list[str]:
        scorings = {variant.scoring for variant in self.sheet.variants}
        arrays = [("data", scoring.batches.data) for scoring in scorings]
        arrays += [("eval_data", s.arrays) for s in scorings if s.arrays is not s.batches.data]
        return [flaw for name, data in arrays for flaw in not_finite(name, data)]
