"""The pure functions that start, advance and score one tile of runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_momentum._engine.job import Job
from optax_momentum._programs.program import Traced
from optax_momentum._programs.rewrites import scalars
from optax_momentum._training.batches import pick
from optax_momentum._training.leaves import Arrays, shapes
from optax_momentum._training.objective import Point
from optax_momentum._training.optimizer import Optimizer
from optax_momentum._training.problem import PyTree

# The loss is checked at every step. Parameters that are not finite stay so, and nearly always show
# in the loss. Reading them all costs a network up to a tenth of a step, so a sweep of one does it
# only this often.
CHECK_PERIOD = 32


class Tile(NamedTuple):
    """Runs at one step, as rows.

    `age` counts a run's steps, and the run is alive while that equals the tile's step. A run that
    is found dead right after its last step holds `~age`; padding holds −1.
    """

    hyper: Arrays
    age: Any
    params: Arrays
    state: Arrays
    opt_state: Arrays
    last_grads: Arrays
    recent: dict[str, Any]  # What each curve has gathered towards its next point.
    curves: dict[str, Any]


class Shared(NamedTuple):
    """What all the runs of a wave read and never change."""

    gradient_consts: Arrays
    update_consts: Arrays
    fixed: Arrays
    data: PyTree
    seed: Any
    points: Any  # The step before the first, then each curve's points.


class Span(NamedTuple):
    """The steps of one call. They are arguments, so that one program serves all segments."""

    block_start: Any
    start: Any
    stop: Any
    slot: Any  # The first point at or after `start`.
    last_step: Any


def row_shapes(job: Job, optimizer: Optimizer) -> Tile:
    """The shapes of one row."""
    point = job.objective.point
    return Tile(
        hyper=shapes(optimizer.init.inputs[0]),
        age=jax.ShapeDtypeStruct((), jnp.int32),
        params=point.params,
        state=point.state,
        opt_state=shapes(optimizer.init.outputs),
        last_grads=point.params if job.request.zigzag else [],
        recent=job.observed,
        curves=shapes(job.observed, (job.capacity,)),
    )


def start(job: Job, optimizer: Optimizer, rows: PyTree, whole: PyTree) -> Tile:
    consts, point, opt_state = whole

    def one(hyper: Arrays, age: jax.Array) -> Tile:
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), row_shapes(job, optimizer))
        return blank._replace(
            hyper=hyper,
            age=age,
            params=point.params,
            state=point.state,
            opt_state=optimizer.init(consts, hyper, point.params)
            if opt_state is None
            else opt_state,
        )

    return jax.vmap(one)(*rows)


def varying(job: Job, gradient: Traced, optimizer: Optimizer) -> Tile:
    """Which leaves can differ between cells.

    The others, such as step counts and dropout keys, are computed once for a whole tile.
    """
    flags = _fill(row_shapes(job, optimizer)._replace(curves={}), True)
    opt_state = optimizer.init.spread(flags.hyper, _fill(flags.params, False))[1]
    flags = flags._replace(state=_fill(flags.state, False), opt_state=opt_state)
    while True:
        state = gradient.spread(*gradient_flags(gradient, flags.state))[1][2]
        opt_state = optimizer.update.spread(*update_flags(flags))[1][1]
        grown = jax.tree.map(max, flags, flags._replace(state=state, opt_state=opt_state))
        if grown == flags:
            return flags
        flags = grown


def gradient_flags(gradient: Traced, state: list[bool]) -> tuple[PyTree, ...]:
    point, *rest = _fill(gradient.inputs, False)
    return Point(_fill(point.params, True), state, point.fixed), *rest


def update_flags(flags: Tile) -> tuple[PyTree, ...]:
    return flags.hyper, flags.params, flags.opt_state, flags.params, True


def advance(
    job: Job,
    gradient: Traced,
    optimizer: Optimizer,
    scan: bool,
    as_scalars: bool,
    tile: Tile,
    whole: PyTree,
) -> Tile:
    """Takes the steps of a span, or without `scan` just the first of them."""
    shared, rows, span = whole[0], whole[1], Span(*whole[2])
    width, always_check = len(tile.age), as_scalars or job.request.solo
    flags = jax.tree.map(lambda flag: flag and width > 1, varying(job, gradient, optimizer))
    axes = jax.tree.map(lambda flag: 0 if flag else None, flags)
    call = scalars.call if as_scalars else Traced.__call__
    differentiate = functools.partial(call, gradient, shared.gradient_consts)
    update = functools.partial(call, optimizer.update, shared.update_consts)

    def enter(flag: bool, leaf: jax.Array) -> Any:
        leaf = leaf if flag else leaf[0]
        return scalars.split(leaf, flag) if as_scalars else leaf

    def leave(flag: bool, value: Any) -> jax.Array:
        leaf = scalars.join(value)
        return leaf if flag else jnp.broadcast_to(leaf, (width, *leaf.shape))

    def step(window: jax.Array, count: jax.Array, runs: Tile) -> Tile:
        batch = pick(shared.data, rows, (count - span.block_start).astype(jnp.uint32))
        one = functools.partial(
            _step, job, differentiate, update, always_check, shared, batch, count, window
        )
        return jax.vmap(one, (axes,), axes)(runs) if width > 1 else one(runs)

    def stretch(carry: tuple[Any, Any, Tile, Any]) -> tuple[Any, Any, Tile, Any]:
        """Runs up to the next point of the curves or check of the parameters."""
        count, slot, runs, curves = carry
        point = shared.points[slot + 1]
        body = functools.partial(step, point - shared.points[slot])
        if scan:
            end = jnp.minimum(span.stop, point + 1)
            end = (
                end
                if always_check
                else jnp.minimum(end, (count // CHECK_PERIOD + 1) * CHECK_PERIOD)
            )
            runs = jax.lax.fori_loop(count, end, body, runs)
        else:
            end, runs = count + 1, body(count, runs)
        age = jax.lax.cond(
            (end % CHECK_PERIOD == 0) | (end == span.last_step),
            lambda: jnp.where((runs.age == end) & ~_params_finite(runs), ~end, runs.age),
            lambda: runs.age,
        )
        curves = {
            name: jax.lax.dynamic_update_index_in_dim(
                curve, runs.recent[name].reshape(width, *curve.shape[2:]), slot, 1
            )
            for name, curve in curves.items()
        }
        passed = end > point
        recent = {name: jnp.where(passed, jnp.zeros_like(x), x) for name, x in runs.recent.items()}
        return end, slot + passed.astype(jnp.int32), runs._replace(age=age, recent=recent), curves

    runs = jax.tree.map(enter, flags, tile._replace(curves={}))
    carry = (span.start, span.slot, runs, tile.curves)
    if scan and (tile.curves or not always_check):
        carry = jax.lax.while_loop(
            lambda c: (c[0] < span.stop) & jnp.any(c[2].age == c[0]), stretch, carry
        )
    else:  # One stretch is the whole span.
        carry = stretch(carry)
    return jax.tree.map(leave, flags, carry[2])._replace(curves=carry[3])


def score(scores: Traced, at_once: int, rows: PyTree, whole: PyTree) -> dict[str, jax.Array]:
    """Scores a tile on one batch, `at_once` rows at a time."""
    consts, fixed, *rest = whole

    def one(row: PyTree) -> dict[str, jax.Array]:
        return scores(consts, Point(row[0], row[1], fixed), *rest)

    width = len(rows[0][0])
    if width == 1:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], one(jax.tree.map(lambda x: x[0], rows)))
    if at_once == width:
        return jax.vmap(one)(rows)
    return jax.lax.map(one, rows, batch_size=at_once if at_once > 1 else None)


def _step(
    job: Job,
    differentiate: Callable[..., Any],
    update: Callable[..., Any],
    check_params: bool,
    shared: Shared,
    batch: PyTree,
    count: jax.Array,
    window: jax.Array,
    run: Tile,
) -> Tile:
    """One step of one run. A dead run computes on, in its own row, until it is packed away."""
    point = Point(run.params, run.state, shared.fixed)
    loss, grads, state = differentiate(point, batch, shared.seed, count)
    params, opt_state = update(run.hyper, run.params, run.opt_state, grads, loss)
    recent = {}
    if job.observed:
        mean = run.recent["loss"] + loss / window.astype(run.recent["loss"].dtype)
        recent["loss"] = mean if job.request.problem.noisy else jnp.asarray(loss, mean.dtype)
    if job.request.zigzag:
        recent["cosine"] = _cosine(grads, run.last_grads)
    if job.request.path:
        recent |= {f"path{i}": x for i, x in enumerate([*run.params, *run.opt_state])}
    alive = (run.age == count) & jnp.isfinite(loss)
    alive &= _params_finite(run) if check_params else True
    new = run._replace(
        age=run.age + alive.astype(jnp.int32),
        params=params,
        state=state,
        opt_state=opt_state,
        last_grads=grads if job.request.zigzag else [],
        recent=recent,
    )
    return jax.tree.map(functools.partial(jnp.where, alive), new, run) if job.request.solo else new


def _params_finite(runs: Tile) -> jax.Array:
    leaves = jax.tree.leaves(runs.params)
    finite = [jnp.isfinite(x).all(tuple(range(runs.age.ndim, x.ndim))) for x in leaves]
    return functools.reduce(jnp.logical_and, finite)


def _cosine(a: Arrays, b: Arrays) -> jax.Array:
    def dot(left: Arrays, right: Arrays) -> Any:
        pairs = zip(left, right, strict=True)
        return sum(jnp.vdot(x, y).real.astype(jnp.float32) for x, y in pairs)

    return dot(a, b) / (jnp.sqrt(dot(a, a)) * jnp.sqrt(dot(b, b)))


def _fill(tree: PyTree, flag: bool) -> PyTree:
    return jax.tree.map(lambda _: flag, tree)
