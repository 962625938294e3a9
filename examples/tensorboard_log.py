"""Logs a sweep's curves while it runs. Watch them with `tensorboard --logdir logs`."""

import numpy as np
from tensorboardX import SummaryWriter

import optax_momentum as om

x = np.random.default_rng(0).normal(size=(256, 8))
problem = om.Problem(
    lambda w, batch: ((batch[0] @ w - batch[1]) ** 2).mean(),
    np.zeros(8),
    data=(x, x.sum(axis=1)),
    batch_size=16,
)
logged = set()


def log(result):
    """Writes the points that are new. Those that a run has not reached yet are NaN."""
    for (rate, momentum, step), loss in result.dataset["history"].to_series().dropna().items():
        if (point := (f"loss/rate_{rate}_momentum_{momentum}", step)) not in logged:
            writer.add_scalar(point[0], loss, step)
            logged.add(point)
    writer.flush()


grid = {"learning_rate": [0.001, 0.01], "momentum": [0, 0.9]}
with SummaryWriter("logs") as writer:
    result = om.sweep(problem, grid, steps=500, history=50, callback=log)
    log(result)  # For the points since the last call.
print(f"Logged {len(logged)} points to logs/")
