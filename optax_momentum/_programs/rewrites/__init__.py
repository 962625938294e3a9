"""Faster forms of a training step on CPU that give the same values, to rounding.

All of them come after `grad`, so nothing that they make is differentiated.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from optax_momentum._programs.arrays import PyTree
from optax_momentum._programs.program import Equation, Program, trace
from optax_momentum._programs.rewrites import convolution, indexing, layout, logarithm, pooling
from optax_momentum._programs.rewrites.splice import Replacement, splice

COMPILER_OPTIONS = {
    # Before JAX 0.12, XLA drops barriers before it fuses loops.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_prefer_vector_width": 512,
}


def for_one_run(program: Program, products: bool | None) -> Program:
    """Replaces the equations that XLA is slow at, in one run's step or scores.

    Args:
        program: What to rewrite. The result has the same inputs and outputs.
        products: Whether convolutions become matrix products, or `None` to choose for each.
    """
    passes: list[Callable[[Equation], Replacement | None]] = [
        functools.partial(convolution.choose, products),
        indexing.choose,
        logarithm.choose,
        pooling.choose,
    ]

    def choose(equation: Equation) -> Replacement | None:
        return next(filter(None, (one(equation) for one in passes)), None)

    return splice(program, choose)


def with_products(program: Program) -> Program:
    """Makes every convolution a matrix product and changes nothing else, as for an accelerator."""
    return splice(program, functools.partial(convolution.choose, True))


def for_a_tile(function: Callable[..., Any], *args: PyTree) -> PyTree:
    """Calls `function` inside a trace, with each array's axes in the order that suits the CPU.

    It should hold the whole loop over steps, so that the state is transposed only at its ends.
    """
    program = trace(function, *args)
    return program.unflatten(layout.replay(program, jax.tree.leaves(args)))
