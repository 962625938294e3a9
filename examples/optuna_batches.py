"""Optuna chooses the cells, and each batch trains at once. It needs `pip install optuna`."""

import numpy as np
import optuna

import optax_momentum as om

rng = np.random.default_rng(0)
x = (rng.normal(size=(512, 10)) * np.geomspace(0.1, 1, 10)).astype(np.float32)
y = x.sum(axis=1) + rng.normal(0, 0.1, 512).astype(np.float32)
problem = om.Problem(
    lambda w, batch: ((batch[0] @ w - batch[1]) ** 2).mean(),
    params=np.zeros(10, np.float32),
    data=(x[:384], y[:384]),
    batch_size=32,
    eval_data=(x[384:], y[384:]),
)


def suggest(trial):
    return {
        "learning_rate": trial.suggest_float("learning_rate", 1e-3, 10, log=True),
        "momentum": 1 - trial.suggest_float("1 - momentum", 0.01, 1, log=True),
    }


optuna.logging.set_verbosity(optuna.logging.WARNING)
# The constant liar keeps the trials of one batch apart.
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True))
results = []
for _ in range(5):
    trials = [study.ask() for _ in range(8)]
    # Batches of one size share one compiled program.
    results.append(om.sweep(problem, [suggest(trial) for trial in trials], steps=200))
    # A run that diverged has no loss. As infinity, it teaches the sampler to stay away.
    losses = results[-1].dataset["loss"].fillna(np.inf).values
    for trial, loss in zip(trials, losses, strict=True):
        study.tell(trial, loss)

print(f"Optuna's best of {len(study.trials)} trials: loss {study.best_value:.3f}")
print(om.concat(results))
