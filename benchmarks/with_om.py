"""A case as a user of `optax_momentum` runs it."""

import numpy as np
from case import Case

import optax_momentum as om


def sweep(case: Case) -> om.Result:
    return om.sweep(
        case.problem(case),
        case.grid,
        steps=case.steps,
        seeds=case.seeds,
        history=None if case.history else 0,
        eval_history=case.eval_history,
        **case.options,
    )


def scores(case: Case) -> np.ndarray:
    """The final scores by cell and seed, from one `om.sweep` or an `om.train` for each cell."""
    if not case.train:
        metric = case.options.get("metric", "loss")
        return sweep(case).dataset[metric].values.reshape(case.size, -1)
    problem = case.problem(case)
    runs = (
        om.train(problem, om.sgd_momentum(**cell), steps=case.steps, history=0, **case.options)
        for cell in case.grid
    )
    return np.array([[run.loss] for run in runs])
