"""Pooling and its gradient, for all windows at once. XLA's own loops take one at a time."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_momentum._programs.arrays import Array
from optax_momentum._programs.program import Equation
from optax_momentum._programs.rewrites import windows
from optax_momentum._programs.rewrites.splice import Replacement
from optax_momentum._programs.rewrites.windows import Slide, Table

_MOST_TAPS = 16  # Each tap is a slice to compile.

# How each joins two taps, and what lies beyond the edges.
_POOLS = {
    "reduce_window_max": (lax.max, -np.inf),
    "reduce_window_min": (lax.min, np.inf),
    "reduce_window_sum": (lax.add, 0),
}


def choose(equation: Equation) -> Replacement | None:
    if equation.name not in (*_POOLS, "select_and_scatter_add"):
        return None
    params, forward = equation.params, equation.name in _POOLS
    whole = equation.invars[-1].aval
    pooled = (equation.outvars if forward else equation.invars)[0].aval
    taps, ones = params["window_dimensions"], [1] * whole.ndim
    if not (
        1 < math.prod(taps) <= _MOST_TAPS
        and jnp.issubdtype(whole.dtype, jnp.floating)
        and whole.size * pooled.size
    ):
        return None
    slides = map(
        Slide,
        whole.shape,
        taps,
        pooled.shape,
        params["window_strides"],
        [low for low, _ in params["padding"]],
        params.get("window_dilation", ones),
        params.get("base_dilation", ones),
    )
    moving = {
        axis: slide
        for axis, slide in enumerate(slides)
        if not np.array_equal(slide.positions, [range(slide.size)])
    }
    order = [*(axis for axis in range(whole.ndim) if axis not in moving), *moving]

    def replace(*operands: Array) -> Array:
        arrays, slides = [lax.transpose(x, order) for x in operands], list(moving.values())
        if forward:
            join, outside = _POOLS[equation.name]
            result = functools.reduce(join, windows.slice_taps(arrays[0], slides, outside))
        else:
            result = _route(slides, params["select_prim"], *arrays)
        return lax.transpose(result, np.argsort(order).tolist())

    return replace


def _route(slides: list[Slide], keeps: Any, gradient: Array, operand: Array) -> Array:
    """Gives each window's gradient to its winner, found as XLA does, so that the first tie wins."""
    best, *others = windows.slice_taps(operand, slides, -np.inf if keeps is lax.ge_p else np.inf)
    winner = jnp.zeros(best.shape, np.int32)
    for index, tap in enumerate(others, 1):
        kept = keeps.bind(best, tap)
        best = lax.select(kept, best, tap)
        winner = lax.select(kept, winner, lax.full_like(winner, index))

    def share(tap: Table, *window: Table) -> Array:
        mine = jnp.broadcast_to(len(others) - tap.astype(np.int32), operand.shape)
        theirs = windows.read(gradient, window)
        return lax.select(windows.read(winner, window) == mine, theirs, lax.full_like(theirs, 0))

    return windows.total(share(*tap) for tap in windows.live_taps([s.transpose() for s in slides]))
