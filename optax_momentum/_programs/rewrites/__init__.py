"""Faster forms of a training step on CPU that give the same values, to rounding."""

from collections.abc import Callable
from typing import Any

from optax_momentum._programs.program import Program, Var


def for_one_run(program: Program, varying: set[Var], products: bool | None) -> Program:
    """Rewrites one run's step or scores, after `grad` and before `vmap`.

    Args:
        program: What to rewrite. The result has the same inputs and outputs.
        varying: Its values that differ between the cells of a tile.
        products: Whether convolutions become matrix products, or `None` to choose for each.
    """
    return program


def for_a_tile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rewrites a function of a whole tile, after `vmap`. It is called inside a trace."""
    return function
