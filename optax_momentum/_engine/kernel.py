"""The pure functions that begin, advance and score one tile of runs.

A tile's rows form *lanes*, and the runs of a lane are cells on one seed. They share its batches and
keys, which are computed once for them all.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_momentum._cells.families import Own
from optax_momentum._programs.arrays import Array, Arrays, PyTree
from optax_momentum._programs.program import Program
from optax_momentum._programs.rewrites import scalars
from optax_momentum._training.batches import pick
from optax_momentum._training.routine import SCORING, TRAINING, key_for

# A leaf that is not finite nearly always stays so. Reading them all costs a network up to a tenth
# of a step, so it is done only this often, or once a chunk.
CHECK_PERIOD = 32
_VECTOR = 16  # The floats in the widest of a CPU's registers.
_STRIP = 1536  # The rows of a tiny model, of about six floats each, that its first cache holds.

FOR_ALL, FOR_A_LANE, FOR_A_RUN = range(3)
"""How widely a value is shared within a tile."""


class Rows(NamedTuple):
    """Runs at one step.

    Attributes:
        ended: The step at which each was found to have diverged, or 0. A run that has ended
            computes on, in its own row, until it is packed away.
        sums: What each averaged curve has gathered towards its next point.
    """

    ended: Array
    state: Arrays
    sums: dict[str, Array]


class Local(NamedTuple):
    """What a device reads for its own tile: `own` for each row, and the rest for each lane."""

    own: Own
    seeds: Array
    given: PyTree = None  # The origin, or a block's rows.


class Span(NamedTuple):
    """The steps of one call. They are arguments, so that one program serves all segments.

    Attributes:
        bounds: The first step, the step to stop at, the block's first, and the wave's target.
        slots: For each step and one more, which of the call's points it counts towards.
        windows: For each step, how many count towards that point.
    """

    bounds: tuple[Array, ...]
    slots: Array
    windows: Array


class Report(NamedTuple):
    """What a call tells the host. `curves` has a column for each point that it passed."""

    ended: Array
    curves: dict[str, Array]


class Form(NamedTuple):
    """All that shapes the compiled loop, but for the step itself.

    Attributes:
        sharing, watched: For each leaf of the state, how widely it is shared, and whether it
            shows divergence.
        points: The most that one call can pass.
    """

    lanes: int
    cells: int
    loop: str
    chunk: int
    scalars: bool
    sharing: tuple[int, ...]
    watched: tuple[bool, ...]
    points: int


def sharing(begin: Program, step: Program, batched: bool, least: Any = None) -> tuple[int, ...]:
    """How widely each leaf of the state is shared. A step count needs no copy for each run."""

    def settle(by_seed: bool, level: int) -> list[bool]:
        flags = begin.spread(False, True, True, by_seed)
        flags = [
            f or known >= level for f, known in zip(flags, least or [0] * len(flags), strict=True)
        ]
        while True:
            after = step.spread(False, True, True, flags, by_seed and batched, by_seed)[0]
            if (grown := list(map(max, flags, after))) == flags:
                return flags
            flags = grown

    return tuple(map(sum, zip(settle(True, FOR_A_LANE), settle(False, FOR_A_RUN), strict=True)))


def begin(program: Program, cells: int, sums: PyTree, local: Local, shared: Arrays) -> Rows:
    def one(own: Own, origin: Arrays, _: Array) -> Arrays:
        return list(program(shared, *own, origin))

    width = len(local.seeds) * cells
    origins = jax.tree.map(lambda x: jnp.repeat(x, cells, 0), local.given)
    ended = jnp.zeros(width, jnp.int32)
    state = jax.vmap(one)(local.own, origins, ended)
    return Rows(ended, state, jax.tree.map(lambda x: jnp.zeros(width, x.dtype), sums))


def advance(
    step: Program, form: Form, rows: Rows, local: Local, shared: Arrays, data: PyTree, span: Span
) -> tuple[Rows, Report]:
    """Takes the steps of a span."""
    if form.scalars and form.lanes == 1 < form.cells:
        return _in_strips(step, form, rows, local, shared, data, span)
    return _advance(step, form, rows, local, shared, data, span)


def _in_strips(step: Program, form: Form, rows: Rows, local: Local, *whole: Any) -> Any:
    """Takes a few rows at a time through the span, so that they stay in a CPU's first cache.

    A strip is whole vectors, since any further rows get instructions that round differently.
    """
    count = -(-form.cells // _STRIP)
    width = -(-form.cells // (count * _VECTOR)) * _VECTOR

    def cut(x: Array) -> Array:
        padded = jnp.concatenate([x, x[:1].repeat(count * width - form.cells, 0)])
        return padded.reshape(count, width, *x.shape[1:])

    def one(strip: tuple[Rows, Own]) -> tuple[Rows, Report]:
        narrow = form._replace(cells=width)
        return _advance(step, narrow, strip[0], local._replace(own=strip[1]), *whole)

    out = jax.lax.map(one, jax.tree.map(cut, (rows, local.own)))
    return jax.tree.map(lambda x: x.reshape(count * width, *x.shape[2:])[: form.cells], out)


def _advance(
    step: Program, form: Form, rows: Rows, local: Local, shared: Arrays, data: PyTree, span: Span
) -> tuple[Rows, Report]:
    start, stop, block_start, target = span.bounds
    period, width = form.chunk or CHECK_PERIOD, form.lanes * form.cells
    own = jax.tree.map(functools.partial(_enter, form, FOR_A_RUN), local.own)
    seeds, block = jax.tree.map(lambda x: x if form.lanes > 1 else x[0], (local.seeds, local.given))
    take_step = _for_tile(step, form, shared, data)

    def one_step(count: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        index = (count - block_start).astype(jnp.uint32)
        state, values = take_step(carry[0], own, seeds, block, count, index)
        slot, window = (_at(table, count - start) for table in (span.slots, span.windows))
        curves = {}
        for name, curve in carry[1].items():
            value = scalars.join(values[name]).reshape(curve.shape[1:])
            if name in rows.sums:
                value = _at(curve, slot) + value / window.astype(value.dtype)
            if form.chunk:
                value = jnp.where(count < stop, value, _at(curve, slot))
            curves[name] = jax.lax.dynamic_update_index_in_dim(curve, value, slot, 0)
        if form.chunk:  # The tail of a chunk is computed, and thrown away.
            state = jax.tree.map(functools.partial(jnp.where, count < stop), state, carry[0])
        return state, curves

    def stretch(loop: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        """Runs up to the next check for divergence."""
        count, ended, carry = loop
        check = count - jax.lax.rem(count, np.int32(period)) + period
        end = jnp.minimum(stop, check)
        if form.chunk:
            steps = count + jnp.arange(form.chunk, dtype=jnp.int32)
            carry = jax.lax.scan(lambda c, count: (one_step(count, c), None), carry, steps)[0]
        elif form.loop == "scan":
            carry = jax.lax.fori_loop(count, end, one_step, carry)
        else:
            carry = one_step(count, carry)
        due = (ended == 0) & ((end == check) | (end == target))
        return end, jnp.where(due & ~_finite(form, carry[0]), end, ended), carry

    curves = {
        name: jnp.zeros((form.points + 1, width, *x.shape), x.dtype)
        for name, x in step.outputs[1].items()
    }
    curves |= {name: curves[name].at[0].set(x) for name, x in rows.sums.items()}
    state = list(map(functools.partial(_enter, form), form.sharing, rows.state))
    loop = (start, rows.ended, (state, curves))
    if form.chunk or form.loop == "host":
        loop = stretch(loop)
    else:
        loop = jax.lax.while_loop(lambda x: (x[0] < stop) & (x[1] == 0).any(), stretch, loop)
    _, ended, (state, curves) = loop
    sums = {name: _at(curves[name], _at(span.slots, stop - start)) for name in rows.sums}
    state = list(map(functools.partial(_leave, form), form.sharing, state))
    report = Report(ended, {name: jnp.moveaxis(x[:-1], 0, 1) for name, x in curves.items()})
    return Rows(ended, state, sums), report


def score(
    program: Program, at_once: int, state: Arrays, local: Local, shared: Arrays, *whole: PyTree
) -> dict[str, jax.Array]:
    """Scores a tile on one batch, `at_once` rows at a time."""
    (batch, count), width = whole, len(state[0])

    def one(row: PyTree) -> dict[str, jax.Array]:
        own, state, seed = row
        key = _key(program, local.seeds[0] if seed is None else seed, SCORING, count)
        return dict(program(shared, *own, state, batch, key))

    lanes = len(local.seeds)
    rows = (local.own, state, jnp.repeat(local.seeds, width // lanes) if lanes > 1 else None)
    if width == 1:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], one(jax.tree.map(lambda x: x[0], rows)))
    if at_once == width:
        return jax.vmap(one)(rows)
    return jax.lax.map(one, rows, batch_size=at_once if at_once > 1 else None)


def _for_tile(step: Program, form: Form, shared: Arrays, data: PyTree) -> Callable[..., Any]:
    """One step of every run in a tile. Without `vmap`, a program is simpler and compiles sooner."""
    call = scalars.call if form.scalars else Program.__call__

    def mapped(function: Callable[..., Any], size: int, level: int, *axes: Any) -> Any:
        state = [0 if leaf >= level else None for leaf in form.sharing]
        if size == 1:
            return function
        return jax.vmap(function, (state, *axes), (state, 0), axis_size=size)

    def lane(
        state: Arrays, own: Own, seed: Array, block: PyTree, count: Array, index: Array
    ) -> Any:
        batch, key = pick(data, block, index), _key(step, seed, TRAINING, count)

        def run(state: Arrays, own: Own) -> Any:
            return tuple(call(step, shared, *own, state, batch, key))

        return mapped(run, form.cells, FOR_A_RUN, 0)(state, own)

    return mapped(lane, form.lanes, FOR_A_LANE, 0, 0, 0, None, None)


def _key(program: Program, seed: Array, purpose: int, count: Array) -> Array:
    """The key is a program's last argument. One that is not read is not worth compiling."""
    key = program.body.invars[-1]
    read = any(key in equation.reads for equation in program.body.equations)
    return key_for(seed, purpose, count) if read else 0


def _axes(form: Form, level: int) -> tuple[bool, bool]:
    """Whether a value has an axis of lanes, and one of cells, inside the loop."""
    return level >= FOR_A_LANE and form.lanes > 1, level == FOR_A_RUN and form.cells > 1


def _enter(form: Form, level: int, leaf: jax.Array) -> Any:
    axes = _axes(form, level)
    leaf = leaf.reshape(form.lanes, form.cells, *leaf.shape[1:])
    leaf = leaf[tuple(slice(None) if has else 0 for has in axes)]
    return scalars.split(leaf, sum(axes)) if form.scalars else leaf


def _leave(form: Form, level: int, value: Any) -> jax.Array:
    axes = _axes(form, level)
    leaf = jnp.expand_dims(scalars.join(value), [i for i, has in enumerate(axes) if not has])
    leaf = jnp.broadcast_to(leaf, (form.lanes, form.cells, *leaf.shape[2:]))
    return leaf.reshape(form.lanes * form.cells, *leaf.shape[2:])


def _finite(form: Form, state: PyTree) -> jax.Array:
    finite = jnp.ones(form.lanes * form.cells, bool)
    for level, watched, value in zip(form.sharing, form.watched, state, strict=True):
        for leaf in jax.tree.leaves(value) * watched:
            inner = tuple(range(sum(_axes(form, level)), leaf.ndim))
            # Zero unless an element is not finite. XLA sums floats far faster than it joins flags.
            finite &= _leave(form, level, (leaf * 0).sum(inner) == 0)
    return finite


def _at(array: Array, index: Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
