"""The four ways to sweep `optax.sgd` by hand: vmap or a loop over cells, scan or a loop over steps.

Each compiles once, takes the learning rate, the momentum and the data as arguments, donates its
state, and scores every cell on the first 256 examples.
"""

import itertools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import Workload

FORMS = ("vmap + scan", "vmap + steps", "loop + scan", "loop + steps")


def batch_order(size: int, work: Workload, seed: int = 0) -> np.ndarray:
    """Each step's rows among `size` examples, from a fresh shuffle each epoch."""
    assert work.batch_size is not None
    rng, needed = np.random.default_rng(seed), work.steps * work.batch_size
    epochs = [rng.permutation(size) for _ in range(-(-needed // size))]
    return np.concatenate(epochs)[:needed].reshape(work.steps, -1).astype(np.int32)


def sweep(work: Workload, form: str, patience: float) -> tuple[float, bool]:
    """Returns the seconds taken, and whether they are scaled up from a part of the work.

    The loops stop after `patience` seconds. Their first pass compiles, and is not scaled.
    """
    began = time.perf_counter()
    wide, scanned = form.startswith("vmap"), form.endswith("scan")
    rates, momenta = (np.float32(x).ravel() for x in np.meshgrid(*work.grid.values()))
    order = batch_order(len(work.data[0]), work) if work.data and work.batch_size else None
    params, data, eval_data = jax.device_put((work.params, work.data, work.eval_data))

    def loss(params: Any, batch: Any) -> jax.Array:
        return work.loss(params) if batch is None else work.loss(params, batch)

    def init(rate: Any, momentum: Any, params: Any) -> Any:
        return params, optax.sgd(rate, momentum).init(params)

    def step(state: Any, rate: Any, momentum: Any, data: Any, rows: Any) -> Any:
        params, opt_state = state
        batch = data if rows is None else jax.tree.map(lambda x: x[rows], data)
        updates, opt_state = optax.sgd(rate, momentum).update(
            jax.grad(loss)(params, batch), opt_state
        )
        return optax.apply_updates(params, updates), opt_state

    def scan(state: Any, rate: Any, momentum: Any, data: Any, order: Any) -> Any:
        return jax.lax.scan(
            lambda state, rows: (step(state, rate, momentum, data, rows), None),
            state,
            order,
            work.steps,
        )[0]

    def jit(f: Any, axes: tuple[int | None, ...], **options: Any) -> Any:
        return jax.jit(jax.vmap(f, axes) if wide else f, **options)

    start = jit(init, (0, 0, None))
    train = jit(scan if scanned else step, (0, 0, 0, None, None), donate_argnums=0)
    score = jit(loss, (0, None))
    cells = [(rates, momenta)] if wide else zip(rates, momenta, strict=True)
    passes = [order] if scanned else [None] * work.steps if order is None else list(order)
    total = (1 if wide else rates.size) * len(passes)
    done, scores, first = itertools.count(1), [], 0.0
    for cell in cells:
        rate, momentum = map(jnp.asarray, cell)
        state = start(rate, momentum, params)
        for rows in passes:
            state = train(state, rate, momentum, data, rows)
            count = next(done)
            if count == 1:
                jax.block_until_ready(state)
                first = time.perf_counter()
            elif count < total and time.perf_counter() - began > patience:
                jax.block_until_ready(state)
                rest = (time.perf_counter() - first) * (total - 1) / (count - 1)
                return first - began + rest, True
        scores.append(score(state[0], eval_data))
    jax.device_get(scores)
    return time.perf_counter() - began, False
