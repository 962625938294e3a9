"""Each kind of training written twice: as a recipe with `optax.sgd`, and for `optax_momentum`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from case import Case, Cell, Recipe
from models import forward
from workloads import Workload

import optax_momentum as om


def _sgd(cell: Cell) -> optax.GradientTransformation:
    return optax.sgd(cell["learning_rate"], cell["momentum"])


def _move(tx: optax.GradientTransformation, grads: Any, params: Any, opt_state: Any) -> Any:
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def _descent(
    loss: Callable[[Cell, Any, Any], jax.Array],
    optimizer: Callable[[Cell], optax.GradientTransformation] = _sgd,
) -> Recipe:
    def step(cell: Cell, state: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss, 1)(cell, state[0], batch)
        return _move(optimizer(cell), grads, *state), value

    return Recipe(
        init=lambda cell, params: (params, optimizer(cell).init(params)),
        step=step,
        score=lambda cell, state, batch: loss(cell, state[0], batch),
    )


def plain(work: Workload, **changes: Any) -> Case:
    """The workload's loss on its grid, with `changes` to any field of the case."""

    def loss(_: Cell, params: Any, batch: Any) -> jax.Array:
        return work.loss(params) if batch is None else work.loss(params, batch)

    def problem(case: Case) -> om.Problem:
        start = "init" if callable(case.params) else "params"
        return om.Problem(work.loss, **{start: case.params}, **case.sources)

    case = Case(
        recipe=_descent(loss),
        problem=problem,
        params=work.params,
        grid=work.grid,
        steps=work.steps,
        data=work.data,
        batch_size=work.batch_size,
        eval_data=work.eval_data,
    )
    return dataclasses.replace(case, **changes)


def batch_norm(work: Workload) -> Case:
    """For a loss that carries running statistics, and is scored with them."""

    def evaluate(params: Any, batch: Any, state: Any) -> dict[str, jax.Array]:
        return {"loss": work.loss(params, batch, state, train=False)[0]}

    def init(cell: Cell, start: Any) -> Any:
        params, stats = start
        return (params, _sgd(cell).init(params)), stats

    def step(cell: Cell, state: Any, batch: Any) -> Any:
        (params, opt_state), stats = state
        (loss, stats), grads = jax.value_and_grad(work.loss, has_aux=True)(params, batch, stats)
        return (_move(_sgd(cell), grads, params, opt_state), stats), loss

    def score(_: Cell, state: Any, batch: Any) -> jax.Array:
        (params, _), stats = state
        return evaluate(params, batch, stats)["loss"]

    def problem(case: Case) -> om.Problem:
        return om.Problem(work.loss, case.params, evaluate=evaluate, stateful=True, **case.sources)

    return plain(work, recipe=Recipe(init, step, score), problem=problem)


def warmups(work: Workload, lengths: list[int]) -> Case:
    """The grid by warm-up lengths, each followed by a cosine decay."""

    def optimizer(learning_rate: float, momentum: float, warmup: int, steps: int) -> Any:
        schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, warmup, steps)
        return om.sgd_momentum(schedule, momentum, convention="pytorch")  # As `optax.sgd` is.

    def by_hand(cell: Cell) -> optax.GradientTransformation:
        def schedule(count: jax.Array) -> jax.Array:  # Optax's own cannot be traced.
            step, warmup = count.astype(jnp.float32), cell["warmup"]
            decay = (1 + jnp.cos(jnp.pi * (step - warmup) / (work.steps - warmup))) / 2
            return cell["learning_rate"] * jnp.where(step < warmup, step / warmup, decay)

        return optax.sgd(schedule, cell["momentum"])

    return plain(
        work,
        recipe=_descent(lambda _, params, batch: work.loss(params, batch), by_hand),
        grid=work.grid | {"warmup": lengths},
        options={"optimizer": optimizer},
    )


def regularized(work: Workload, cells: list[Cell]) -> Case:
    """An MLP whose loss takes `smoothing`, and whose optimizer takes `weight_decay`."""

    def loss(smoothing: float, params: Any, batch: Any) -> jax.Array:
        logits = forward(params, batch[0])
        labels = optax.smooth_labels(jax.nn.one_hot(batch[1], logits.shape[-1]), smoothing)
        return optax.softmax_cross_entropy(logits, labels).mean()

    def problem(case: Case) -> Callable[[float], om.Problem]:
        return lambda smoothing: om.Problem(
            functools.partial(loss, smoothing), case.params, **case.sources
        )

    def optimizer(learning_rate: float, momentum: float, weight_decay: float) -> Any:
        decay = optax.add_decayed_weights(weight_decay)
        return optax.chain(decay, om.sgd_momentum(learning_rate, momentum))

    recipe = _descent(
        lambda cell, params, batch: loss(cell["smoothing"], params, batch),
        lambda cell: optax.chain(optax.add_decayed_weights(cell["weight_decay"]), _sgd(cell)),
    )
    return plain(work, recipe=recipe, problem=problem, grid=cells, options={"optimizer": optimizer})


def adversarial(work: Workload) -> Case:
    """A GAN, whose critic moves and then its generator. `work.loss` is the critic's.

    The generator's noise is a column of the data, so that every contender can be given the same.
    """

    def init(tx: optax.GradientTransformation, params: Any) -> Any:
        return tuple((player, tx.init(player)) for player in params)

    def fooling(generator: Any, critic: Any, noise: jax.Array) -> jax.Array:
        return jax.nn.softplus(-forward(critic, forward(generator, noise))).mean()

    def step(tx: optax.GradientTransformation, state: Any, batch: Any) -> Any:
        generator, critic = state
        loss, grads = jax.value_and_grad(work.loss)(critic[0], generator[0], batch)
        critic = _move(tx, grads, *critic)
        generator = _move(tx, jax.grad(fooling)(generator[0], critic[0], batch[1]), *generator)
        return (generator, critic), loss

    def distance(state: Any, batch: Any) -> jax.Array:
        ((generator, _), _), (real, noise) = state, batch
        return jnp.abs(forward(generator, noise).mean(0) - real.mean(0)).mean()

    def problem(case: Case) -> Callable[[float, float], Any]:
        def game(learning_rate: float, momentum: float) -> Any:
            tx = om.sgd_momentum(learning_rate, momentum)

            def play(state: Any, batch: Any, key: jax.Array) -> Any:
                state, loss = step(tx, state, batch)
                return state, {"loss": loss}

            return om.Training(
                lambda key: init(tx, case.params),
                play,
                evaluate=lambda state, batch, key: {"distance": distance(state, batch)},
                **case.sources,
            )

        return game

    recipe = Recipe(
        init=lambda cell, params: init(_sgd(cell), params),
        step=lambda cell, state, batch: step(_sgd(cell), state, batch),
        score=lambda _, state, batch: distance(state, batch),
    )
    options = {"metric": "distance", "mode": "min"}
    return plain(work, recipe=recipe, problem=problem, options=options)


def seeded(work: Workload, seeds: int) -> Case:
    """An MLP with its own starting weights and batches on each seed."""

    def init(key: jax.Array) -> Any:
        keys = jax.random.split(key, len(work.params))
        return [
            (jax.random.normal(key, w.shape) * len(w) ** -0.5, jnp.zeros(b.shape))
            for key, (w, b) in zip(keys, work.params, strict=True)
        ]

    return plain(work, params=init, seeds=seeds)


def calls(work: Workload, rates: Any) -> Case:
    """One run at each rate, one after another."""
    cells = [{"learning_rate": float(rate), "momentum": 0.9} for rate in np.ravel(rates)]
    return plain(work, grid=cells, train=True)
