"""Cells, traced.

A cell trains as if its functions had been called with its plain values. Two things make that fast.
An axis of floats is traced, where that provably changes nothing, so that one trace serves all its
values. For the other axes, each combination of values is traced apart, as a *variant*.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from optax_momentum._cells.grid import identity, label
from optax_momentum._cells.recipe import OPTIMIZER, Recipe, Subject, Values
from optax_momentum._programs.arrays import Arrays, Digests, PyTree
from optax_momentum._programs.program import Program, trace
from optax_momentum._programs.special import is_special_case
from optax_momentum._training.batches import Batches
from optax_momentum._training.descent import descent
from optax_momentum._training.leaves import Layout, is_same
from optax_momentum._training.objective import Objective
from optax_momentum._training.origins import Origins
from optax_momentum._training.problem import Problem
from optax_momentum._training.routine import Axes, Routine
from optax_momentum._training.scoring import Scoring
from optax_momentum._training.training import Staged, stage

_RANDOM = ("random_bits", "random_gamma", "rng_bit_generator", "threefry2x32")


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """The cells that differ only in traced axes.

    Attributes:
        values: One of those cells.
        staged: Its training.
        scoring: Its data, which variants with equal data share.
        steps: The length of its runs.
    """

    values: Values
    staged: Staged
    routine: Routine
    scoring: Scoring
    steps: int

    @property
    def step(self) -> Program:
        return self.routine.step(self.scoring.batches.first)

    @property
    def score(self) -> Program:
        return self.routine.score(self.scoring.first)

    @property
    def noisy(self) -> bool:
        """Whether a step's scalars are estimates."""
        if self.staged.noisy is not None:
            return self.staged.noisy
        return self.staged.source.batched or self.step.uses(*_RANDOM)

    @property
    def scored_with_noise(self) -> bool:
        """Whether the scores draw random numbers, as the step does."""
        score = self.score.only(lambda scores: scores)
        return self.step.uses(*_RANDOM) and (score.uses(*_RANDOM) or not self.staged.scores_data)

    @property
    def ignores_an_axis(self) -> bool:
        """Whether a traced axis is read by none of its programs."""
        unread = set(range(len(self.routine.axes)))
        for body in (self.step.body, self.routine.begin.body, self.score.body):
            read = {var for equation in body.equations for var in equation.reads}
            unread -= {
                i for i in unread if body.invars[i] in read or body.invars[i] in body.outvars
            }
        return bool(unread)

    @property
    def depends_on_seed(self) -> bool:
        return self.staged.computed or self.noisy or self.step.uses(*_RANDOM)

    @functools.cached_property
    def watched(self) -> tuple[bool, ...]:
        """The leaves that show divergence: those that begin finite, as a mask may not."""
        routine = self.routine
        spoiled = routine.begin.spread(False, [not finite for finite in routine.origins.finite])
        return tuple(
            slot.path[0] in self.staged.watched
            and jax.dtypes.issubdtype(x.dtype, np.inexact)
            and not bad
            for slot, x, bad in zip(routine.layout.arrays, routine.state, spoiled, strict=True)
        )


@dataclasses.dataclass(eq=False)
class _Base:
    """One call of the subject's function, which variants that differ in their optimizer share."""

    subject: Subject
    objective: Objective | None
    origins: Origins | None = None
    scoring: Scoring | None = None


class Tracer:
    """Makes one call's variants, each once."""

    def __init__(self, recipe: Recipe, first_seed: int) -> None:
        self.recipe, self.digests, self._seed = recipe, Digests(), first_seed
        self._bases: dict[Hashable, _Base] = {}
        self._variants: dict[Hashable, Variant] = {}
        self._scorings: list[Scoring] = []
        self._origins: dict[str, Arrays] = {}
        self._latest: Hashable = None

    def is_optimized(self, values: Values) -> bool:
        """Whether the cell's subject is a problem, which needs an optimizer."""
        return self._base(values, ()).objective is not None

    def length(self, values: Values) -> int:
        return self.recipe.length(self._base(values, ()).subject)

    def taken(self, values: Values, optimized: bool) -> list[str]:
        """The axes that the cell's functions get."""
        recipe, names = self.recipe, list(values)
        taken = recipe.taken(recipe.subject, names)
        if optimized:
            taken += recipe.taken(recipe.factory(values), names) + [OPTIMIZER] * recipe.rivals
        return [name for name in names if name in taken]

    def variant(self, values: Values, traced: Sequence[str]) -> Variant:
        """Raises whatever a function does, if it will not take tracers for the `traced` axes."""
        if (key := _key(values, traced)) in self._variants:
            return self._variants[key]
        recipe, base = self.recipe, self._base(values, traced)
        steps = recipe.length(base.subject)
        staged = self._stage(base.subject, base.objective, values, steps)
        base.scoring = base.scoring or self._scoring(staged)

        def origin(seed: int) -> PyTree:
            self._recall(values)
            return staged.origin(seed)

        recalling = dataclasses.replace(staged, origin=origin)
        base.origins = base.origins or Origins(recalling, self._seed, self.digests, self._origins)

        def build(axes: Axes) -> Staged:
            subject, objective = base.subject, base.objective
            if recipe.taken(recipe.subject, list(axes)):
                # Otherwise what the function computes from plain arrays would join every step.
                with jax.ensure_compile_time_eval():
                    subject, self._latest = recipe.make_subject({**values, **axes}, steps), None
                if objective and isinstance(subject, Problem):
                    objective = Objective(subject, objective.parameters)
            else:
                self._recall(values)
            return self._stage(subject, objective, {**values, **axes}, steps) if axes else staged

        routine = Routine(build, list(traced), base.origins, base.scoring.batches.first)
        if recipe.taken(recipe.subject, list(traced)):
            trace(lambda axes: self._check_fixed(build(axes), staged, routine), routine.axes)
        variant = Variant(values, staged, routine, base.scoring, steps)
        if not variant.score.outputs:
            raise ValueError("There are no scores. Return a scalar from step, or pass evaluate.")
        return self._variants.setdefault(key, variant)

    def agrees(self, variant: Variant, values: Values) -> bool:
        """Whether a cell's plain values give the programs that the tracers did.

        A function can tell the two apart without raising, as `isinstance(rate, float)` does,
        or draw other constants each time that it is called.
        """
        base = self._base(variant.values, list(variant.routine.axes))
        subject, objective = base.subject, base.objective
        programs = [variant.step]
        if self.recipe.taken(self.recipe.subject, list(variant.routine.axes)):
            subject, self._latest = self.recipe.make_subject(values, variant.steps), None
            if objective and isinstance(subject, Problem):
                objective = Objective(subject, objective.parameters)
            programs.append(variant.score)
        staged = self._stage(subject, objective, values, variant.steps)
        scoring = variant.scoring
        plain = Routine(lambda _: staged, [], variant.routine.origins, scoring.batches.first)
        others = [plain.step(scoring.batches.first)]
        others += [plain.score(scoring.first)] if len(programs) > 1 else []
        axes = {name: np.asarray(values[name], x.dtype) for name, x in variant.routine.axes.items()}
        return all(is_special_case(*pair, axes) for pair in zip(others, programs, strict=True))

    def _stage(
        self, subject: Subject, objective: Objective | None, values: Values, steps: int
    ) -> Staged:
        if isinstance(subject, Problem):
            assert objective is not None
            return self.recipe.wrap(descent(objective, self.recipe.make_optimizer(values, steps)))
        return self.recipe.wrap(stage(subject))

    def _base(self, values: Values, traced: Sequence[str]) -> _Base:
        own = self._own(values)
        if (key := _key(own, [name for name in traced if name in own])) not in self._bases:
            if (plain := _key(own, ())) not in self._bases:
                subject, self._latest = self.recipe.make_subject(values), plain
                objective = Objective(subject) if isinstance(subject, Problem) else None
                self._bases[plain] = _Base(subject, objective)
            self._bases[key] = self._bases[plain]
        return self._bases[key]

    def _own(self, values: Values) -> Values:
        return {name: values[name] for name in self.recipe.taken(self.recipe.subject, list(values))}

    def _recall(self, values: Values) -> None:
        """Calls the subject's function for this cell again, if it was last called for another.

        It may write its values into an object that all cells share, such as a configuration.
        """
        if (key := _key(self._own(values), ())) != self._latest:
            with jax.ensure_compile_time_eval():
                self.recipe.make_subject(values)
            self._latest = key

    def _scoring(self, staged: Staged) -> Scoring:
        def is_alike(other: Any, ours: Any) -> bool:
            if callable(other) or callable(ours):
                return is_same(other, ours)
            return other is ours or self.data_digest(other) == self.data_digest(ours)

        source = staged.source
        for known in self._scorings:
            theirs = known.batches.source
            if known.needs_data == staged.scores_data and all(
                is_alike(getattr(theirs, name), getattr(source, name))
                for name in ("batch_size", "eval_batch_size", "data", "eval_data")
            ):
                return known
        self._scorings.append(Scoring(Batches(source, self._seed), self._seed, staged.scores_data))
        return self._scorings[-1]

    def data_digest(self, data: Any) -> str:
        names = [str(list(getattr(leaf, "columns", ()))) for leaf in jax.tree.leaves(data)]
        return self.digests([str(jax.tree.structure(data)), names, data])

    def _check_fixed(self, traced: Staged, plain: Staged, routine: Routine) -> None:
        """Neither the data nor the starting point may depend on a traced axis."""
        origin = traced.origin(self._seed)
        sources = [(getattr(s.source, n) for n in ("data", "eval_data")) for s in (traced, plain)]
        pairs = list(zip(*sources, strict=True))
        if (
            any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((origin, pairs)))
            or not all(is_same(one, other) for one, other in pairs if callable(one))
            or not Layout.of(origin).alike(routine.origins.layout)
        ):
            raise ValueError("The data or the starting point depends on a traced axis.")


@contextlib.contextmanager
def naming(values: Values) -> Iterator[None]:
    """Adds the cell to the message of an error from a user's function."""
    try:
        yield
    except Exception as error:
        if values:
            where = f"This was in the grid's cell { {k: label(v) for k, v in values.items()} }."
            if len(error.args) == 1 and str(error) == error.args[0]:
                error.args = (f"{error} {where}",)
            else:
                error.add_note(where)
        raise


def _key(values: Values, traced: Sequence[str]) -> Hashable:
    return frozenset(
        (name, None if name in traced else (type(value), identity(value)))
        for name, value in values.items()
    )
