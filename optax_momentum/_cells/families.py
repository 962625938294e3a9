"""Cells, grouped into families whose runs can share a tile."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_momentum._cells.grid import Cells, is_numeric, plain
from optax_momentum._cells.recipe import OPTIMIZER, Recipe, Values
from optax_momentum._cells.variants import Tracer, Variant, naming
from optax_momentum._programs.arrays import Arrays, Digests, PyTree, shapes, signature
from optax_momentum._programs.merge import Merged, kind, merge
from optax_momentum._programs.program import Program
from optax_momentum._rule import sgd_momentum

_RATES = ("learning_rate", "momentum", "dampening")  # These are floats, even if written as 0 and 1.


class Own(NamedTuple):
    """The arguments in which a family's members differ, each with a leading axis of members."""

    constants: Arrays
    axes: dict[str, np.ndarray]


class Family:
    """Variants with the same data and origins, whose programs differ only in their constants.

    A *member* is one cell. Merged programs take `(shared, *own, ...)`.

    Attributes:
        first: Stands for all the variants, in what they have in common.
    """

    def __init__(self, first: Variant, digests: Digests) -> None:
        self.first, self.variants, self._digests = first, [first], digests
        self._variant = np.zeros(0, np.int32)
        self._axes = {name: np.zeros(0, jnp.result_type(float)) for name in first.routine.axes}
        self._merged: dict[Hashable, Merged] = {}

    def add(self, variant: Variant, count: int, axes: dict[str, np.ndarray]) -> np.ndarray:
        """Adds `count` members with these values on the traced axes, and returns their numbers."""
        if variant not in self.variants:
            self.variants.append(variant)
            self._merged.clear()
        for name, column in self._axes.items():
            self._axes[name] = np.concatenate([column, axes[name].astype(column.dtype)])
        members = len(self._variant) + np.arange(count)
        added = np.full(count, self.variants.index(variant), np.int32)
        self._variant = np.append(self._variant, added)
        return members

    def variant_of(self, members: np.ndarray) -> np.ndarray:
        """Indices into `variants`."""
        return np.asarray(self._variant[members])

    def own(self, merged: Merged, members: np.ndarray) -> Own:
        constants = [column[self._variant[members]] for column in merged.own]
        return Own(constants, {name: column[members] for name, column in self._axes.items()})

    def begin(self) -> Merged:
        return self._merge("begin", lambda variant: variant.routine.begin)

    def step(self, batch: PyTree) -> Merged:
        return self._merge(("step", signature(shapes(batch))), lambda v: v.routine.step(batch))

    def score(self, batch: PyTree) -> Merged:
        return self._merge(("score", signature(shapes(batch))), lambda v: v.routine.score(batch))

    def _merge(self, name: Hashable, program: Callable[[Variant], Program]) -> Merged:
        if name not in self._merged:
            programs = list(map(program, self.variants))
            self._merged[name] = merge(programs, [kind(p, self._digests) for p in programs])
        return self._merged[name]


class Placed(NamedTuple):
    """Cells of one variant.

    Attributes:
        cells: Those that run, by their numbers in the grid.
        members: Their numbers in the family.
        twins: Cells that differ from one of those only in axes that no function of theirs takes.
        twin_of: For each of those, an index into `cells`.
    """

    variant: Variant
    family: Family
    cells: np.ndarray
    members: np.ndarray
    twins: np.ndarray
    twin_of: np.ndarray


class Catalogue:
    """One call's families. Placing cells traces them, so their errors come before any training."""

    def __init__(self, recipe: Recipe, seeds: Sequence[int]) -> None:
        self.recipe, self.seeds = recipe, seeds
        self.tracer = Tracer(recipe, seeds[-1])  # Runs begin with the last seed.
        self.optimized = True
        self._families: dict[Hashable, Family] = {}
        self._plain: set[str] = set()  # The axes of floats that have proved not to be traceable.
        self._verified: set[Hashable] = set()

    def place(self, cells: Cells) -> list[Placed]:
        recipe, converts = self.recipe, self.recipe.converts(cells)
        names = cells.argument_names(converts)
        axis_of = dict(zip(names, cells.axes, strict=True))

        def values(cell: int, taken: Sequence[str] = names) -> Values:
            return {name: plain(cells.argument(name, cell)) for name in taken}

        recipe.check_names(names, None)
        with naming(values(0)):
            self.optimized = self.tracer.is_optimized(values(0))
        recipe.check_names(names, self.optimized)
        floats = [
            name
            for name, axis in zip(names, cells.axes.values(), strict=True)
            if axis.dtype.kind == "f" or (name in _RATES and is_numeric(axis))
        ]
        placed = []
        for rivals in cells.classes([OPTIMIZER] * recipe.rivals, np.arange(cells.size)):
            taken = self.tracer.taken(values(rivals[0]), self.optimized)
            queue = [rivals]
            while queue:
                traced = [name for name in taken if name in floats and name not in self._plain]
                fixed = [axis_of[name] for name in taken if name not in traced]
                if converts and "learning_rate" not in traced and "momentum" in traced:
                    fixed.append("momentum")  # η follows from it.
                group, *rest = cells.classes(fixed, queue.pop())
                queue += rest[::-1]
                columns = {name: cells.argument(name, group) for name in traced}
                ends = {
                    int(f(column)) for column in columns.values() for f in (np.argmin, np.argmax)
                }
                samples = [values(group[end], taken) for end in sorted(ends or {0})]
                if (variant := self._variant(samples, traced)) is None:
                    queue.append(group)
                    continue
                runs: Any = slice(None)
                twin_of = np.zeros(0, int)
                if len(taken) < len(names):
                    table = np.stack([*columns.values(), np.zeros(len(group))], axis=1)
                    _, runs, twin_of = np.unique(table, True, True, axis=0)
                family = self._family(variant)
                members = family.add(
                    variant, len(group[runs]), {n: c[runs] for n, c in columns.items()}
                )
                twins = group[: len(twin_of)]
                placed.append(Placed(variant, family, group[runs], members, twins, twin_of))
        return placed

    def _variant(self, samples: list[Values], traced: list[str]) -> Variant | None:
        """The variant of some cells, given those at the ends of each traced axis.

        If an axis cannot be traced, this notes it and returns `None`.
        """
        with naming(samples[0]):
            if self.tracer.is_optimized(samples[0]) != self.optimized:
                raise TypeError("The cells must all give a Problem, or all a Training.")
            steps = self.tracer.length(samples[0])
        for values in samples * self.optimized:  # An optimizer cannot check a traced value.
            with naming(values):
                self.recipe.make_optimizer(values, steps)
        if traced and (variant := self._traced(samples, traced)):
            return variant
        for values in samples:
            with naming(values):
                variant = self.tracer.variant(values, ())
        if not traced:
            return variant
        failing = [name for name in traced if len(traced) > 1 and not self._traced(samples, [name])]
        self._plain.update(failing or traced)
        return None

    def _traced(self, samples: list[Values], traced: list[str]) -> Variant | None:
        recipe, tracer = self.recipe, self.tracer
        try:
            variant = tracer.variant(samples[0], traced)
            ours = self.optimized and recipe.factory(samples[0]) is sgd_momentum
            if ours and "dampening" not in traced and not recipe.taken(recipe.subject, traced):
                return variant
            if variant.ignores_an_axis:  # It may have been passed over for not being a float.
                return None
            if (known := kind(variant.step, tracer.digests)) not in self._verified:
                fixed = {name: x for name, x in samples[0].items() if name not in traced}
                if not all(tracer.agrees(variant, {**values, **fixed}) for values in samples):
                    return None
                self._verified.add(known)
        except Exception:  # Whatever it is, it is raised again if plain values meet it too.
            return None
        return variant

    def _family(self, variant: Variant) -> Family:
        digests, origins = self.tracer.digests, variant.routine.origins
        programs = (variant.routine.begin, variant.step, variant.score)
        with naming(variant.values):
            key: Any = (
                *map(functools.partial(kind, digests=digests), programs),
                *map(origins.digest, self.seeds),
                *(variant.scoring, variant.steps, variant.watched, variant.noisy),
            )
        return self._families.setdefault(key, Family(variant, digests))
