"""A family's programs as the kernel runs them: cut down to what is recorded, and rewritten."""

from typing import Any

import jax
import numpy as np

from optax_momentum._cells.families import Family
from optax_momentum._cells.variants import Variant
from optax_momentum._engine import kernel
from optax_momentum._programs import rewrites
from optax_momentum._programs.arrays import PyTree
from optax_momentum._programs.cache import remembered
from optax_momentum._programs.merge import Merged
from optax_momentum._programs.program import Program, Var


class Steps:
    """Prepares a family's step and scores for each shape of batch.

    Args:
        recorded: Whether curves are kept. If not, what only they need is not computed.
        rewritten: Whether to rewrite programs for the CPU.
        convolutions: As in a `Plan`.

    Attributes:
        curves: The shapes of what a step records.
        row: The shapes of one run.
        sharing: How widely each leaf of the state is shared within a tile.
    """

    def __init__(self, family: Family, recorded: bool, rewritten: bool, convolutions: str) -> None:
        self.family, first = family, family.first
        self.rewritten = rewritten
        self.options = (recorded, self.rewritten, convolutions)
        self.curves = first.routine.curves if recorded else {}
        ended = jax.ShapeDtypeStruct((), np.int32)
        self.row = kernel.Rows(ended, first.routine.state, averaged(first) if recorded else {})
        self.sharing: tuple[int, ...] = ()
        self.step(first.scoring.batches.first)

    def step(self, batch: PyTree) -> tuple[Merged, Program]:
        begin, merged = self.family.begin(), self.family.step(batch)
        batched = self.family.first.staged.source.batched

        def prepare() -> tuple[tuple[int, ...], Program]:
            step = merged.program.only(lambda out: (out[0], {n: out[1][n] for n in self.curves}))
            # What one shape of batch makes differ between runs stays so for the others.
            sharing = kernel.sharing(begin.program, step, batched, self.sharing)
            return sharing, self._rewrite(step)

        key = ("step", begin.key, merged.key, batched, self.options, self.sharing)
        self.sharing, step = remembered(key, prepare)
        remembered((*key[:-1], self.sharing), lambda: (self.sharing, step))
        return merged, step

    def score(self, batch: PyTree) -> tuple[Merged, Program]:
        merged = self.family.score(batch)
        key = ("score", merged.key, self.options)
        return merged, remembered(key, lambda: self._rewrite(merged.program.only(dict)))

    def _rewrite(self, program: Program) -> Program:
        products = {"product": True, "native": False}.get(self.options[-1])
        if self.rewritten:
            return rewrites.for_one_run(program, products)
        return rewrites.with_products(program) if products else program


def averaged(variant: Variant) -> dict[str, Any]:
    """The shapes of the curves whose points are means over the steps since the point before."""
    curves = variant.routine.curves if variant.noisy else {}
    return {name: x for name, x in curves.items() if name.startswith(("history", "train_"))}


def varying(program: Program, sharing: tuple[int, ...]) -> set[Var]:
    """The values of a step or of the scores that differ between the cells of a lane."""
    state = [level == kernel.FOR_A_RUN for level in sharing]
    return program.reach(False, True, True, state, False, False)
