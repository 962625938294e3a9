"""A sweep that tests interrupt. As a script, it runs it with a checkpoint after every segment."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import optax_momentum as om

X = np.linspace(-1, 1, 40, dtype=np.float32).reshape(20, 2)


def loss(w, batch, state):
    key, use = jax.random.split(state)
    return jnp.mean((batch @ w - 1 - batch[:, 0] + 0.1 * jax.random.normal(use)) ** 2), key


def sweep(problem=(), **options):
    given = {"loss": loss, "params": (np.ones(2), jax.random.key(0)), "data": X, "batch_size": 4}
    arguments = {
        "grid": {"learning_rate": [0.001, 0.01, 0.1, 1e5], "momentum": [0, 0.5, 0.9]},
        "steps": 48,
        "seeds": 2,
        "history": 4,
        "eval_history": True,
        "prune": True,
        "checkpoint_every": 0.001,
        "plan": om.Plan(tile=2, wave=8),
    }
    return om.sweep(om.Problem(**given | dict(problem), stateful=True), **arguments | options)


if __name__ == "__main__":
    sweep(checkpoint=sys.argv[1], steps=400)
