"""Picking one entry of each short row, and its gradient, as a comparison and a select.

That is how a loss reads the logit of each label. A gather or a scatter moves one element at a time,
fuses with nothing, and fixes the order of its operand's axes.
"""

import functools

import jax.numpy as jnp
from jax import lax

from optax_momentum._programs.arrays import Array
from optax_momentum._programs.program import Equation
from optax_momentum._programs.rewrites.splice import Replacement

_LONGEST_ROW = 128  # The select reads the whole row, which costs more than a gather beyond this.


def choose(equation: Equation) -> Replacement | None:
    if equation.name not in ("gather", "scatter-add"):
        return None
    (operand, indices, *_), params = (var.aval for var in equation.invars), equation.params
    window, dropped, indexed, batch, index_batch = params["dimension_numbers"]
    picked = (equation.outvars if equation.name == "gather" else equation.invars)[-1].aval
    if not (
        len(indexed) == 1
        and tuple(dropped) == tuple(indexed)
        and jnp.issubdtype(operand.dtype, jnp.floating)
        and 0 < operand.shape[axis := indexed[0]] <= min(_LONGEST_ROW, jnp.iinfo(indices.dtype).max)
        and 0 < picked.size * operand.shape[axis] == operand.size
    ):
        return None
    # Where each axis of the indices, and of what is picked, lies in the operand.
    places = dict(zip(index_batch, batch, strict=True))
    of_indices = [places.get(a) for a in range(indices.ndim)]
    whole, rest = iter(a for a in range(operand.ndim) if a not in (axis, *batch)), iter(of_indices)
    of_picked = [next(whole if a in window else rest) for a in range(picked.ndim)]
    for sizes, own in ((indices.shape, of_indices), (picked.shape, of_picked)):
        if sizes != tuple(1 if a is None else operand.shape[a] for a in own):
            return None
    drops = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if equation.name == "scatter-add":
        clips = params["mode"] == lax.GatherScatterMode.CLIP
        return functools.partial(_scatter, axis, of_indices, of_picked, clips)
    fill = params["fill_value"] if drops else None
    return functools.partial(_gather, axis, of_indices, of_picked, picked.shape, fill)


def _spread(array: Array, places: list[int | None], shape: tuple[int, ...]) -> Array:
    """Broadcasts `array` to `shape`, with each axis in its place. Those without are of size one."""
    kept = [place for place in places if place is not None]
    array = lax.squeeze(array, [axis for axis, place in enumerate(places) if place is None])
    array = lax.transpose(array, [kept.index(place) for place in sorted(kept)])
    return lax.broadcast_in_dim(array, shape, sorted(kept))


def _hits(shape: tuple[int, ...], axis: int, indices: Array, places: list, clips: bool) -> Array:
    indices = jnp.clip(indices, 0, shape[axis] - 1) if clips else indices
    return _spread(indices, places, shape) == lax.broadcasted_iota(indices.dtype, shape, axis)


def _gather(
    axis: int,
    of_indices: list[int | None],
    of_picked: list[int | None],
    shape: tuple[int, ...],
    fill: float | None,
    operand: Array,
    indices: Array,
) -> Array:
    hits = _hits(operand.shape, axis, indices, of_indices, fill is None)
    picked = lax.reduce_sum(lax.select(hits, operand, lax.full_like(operand, 0)), [axis])
    if fill is not None:
        inside = (indices >= 0) & (indices < operand.shape[axis])
        others = [None if a is None else a - (a > axis) for a in of_indices]
        picked = lax.select(
            _spread(inside, others, picked.shape), picked, lax.full_like(picked, fill)
        )
    kept = [a - (a > axis) for a in of_picked if a is not None]
    kept += [a for a in range(picked.ndim) if a not in kept]
    return lax.reshape(lax.transpose(picked, kept), shape)


def _scatter(
    axis: int,
    of_indices: list[int | None],
    of_picked: list[int | None],
    clips: bool,
    operand: Array,
    indices: Array,
    updates: Array,
) -> Array:
    hits = _hits(operand.shape, axis, indices, of_indices, clips)
    return lax.select(hits, operand + _spread(updates, of_picked, operand.shape), operand)
