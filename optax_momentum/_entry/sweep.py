"""`sweep`: every cell of a grid on one problem."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from optax_momentum._cells.grid import read_grid
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.driver import drive
from optax_momentum._engine.job import Job, Mode, Request
from optax_momentum._engine.plan import Plan
from optax_momentum._entry.arguments import (
    check_amount,
    check_eval_history,
    check_mode,
    check_plan,
    read_seeds,
)
from optax_momentum._entry.collect import to_result
from optax_momentum._results.result import Result
from optax_momentum._rule import sgd_momentum
from optax_momentum._search.pruning import Pruning
from optax_momentum._store.checkpoint import Checkpoint
from optax_momentum._training.optimizer import Factory
from optax_momentum._training.problem import Problem, check_problem, whole_number


def sweep(
    problem: Problem,
    grid: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    steps: int,
    optimizer: Factory = sgd_momentum,
    seeds: int | Iterable[int] | None = None,
    history: int | None = None,
    eval_history: bool | int = False,
    metric: str = "loss",
    mode: Mode | None = None,
    keep: Literal["best", "all"] = "best",
    prune: bool | Pruning = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60,
    devices: Any = None,
    memory: float | None = None,
    plan: Plan | None = None,
    progress: bool | None = None,
) -> Result:
    """Trains `problem` with `optimizer(**cell)` for every cell of `grid`.

    On one seed, all cells start from the same parameters and see the same batches and keys. A run
    that diverges is a result, not an error.

    Args:
        problem: What to train.
        grid: A dict of axes, whose product is the cells; or a list of dicts, one a cell.
        steps: The length of each run.
        optimizer: A function from a cell's values to any Optax transformation.
        seeds: A count or a list, which adds a `seed` dimension. By default the seed is 0.
        history: The most points to keep of each training curve. By default it is 100, or as many
            as fit in 64 MB.
        eval_history: Whether to score every run at each of those points too, or at how many of
            the last.
        metric: The score that picks the winner: `"loss"`, or a name from the problem's `evaluate`.
        mode: Whether the `"min"` or the `"max"` wins. Any metric but the loss needs it.
        keep: Whose parameters to keep: the `"best"` run's, or `"all"` for `result.run`.
        prune: Whether, or how, to stop unpromising cells early.
        checkpoint: A folder from which the same call carries on after it was stopped.
        checkpoint_every: The seconds between checkpoints.
        devices: Some of `jax.devices()`. By default it is all of them.
        memory: The budget in bytes, beyond the data and the result. By default it is 1 GB on CPU
            (more from nine cores up), and most of what is free on each accelerator.
        plan: Overrides for how to run.
        progress: Whether to show a bar. By default, in terminals and notebooks only.

    Example:
        >>> problem = om.Problem(lambda theta: theta**2 / 2, 1.0)
        >>> result = sweep(problem, {"learning_rate": [0.1, 10], "momentum": 0.9}, steps=200)
        >>> result.best.hyperparams
        {'learning_rate': 0.1, 'momentum': 0.9}
    """
    check_problem(problem)
    if keep not in ("best", "all"):
        raise ValueError(f"keep must be 'best' or 'all', but is {keep!r}.")
    if not isinstance(prune, bool | Pruning):
        raise TypeError(f"prune must be True, False or an om.Pruning, but is {prune!r}.")
    if memory is not None:
        check_amount("memory", memory, "bytes, such as 2e9")
    check_amount("checkpoint_every", checkpoint_every, "seconds")
    request = Request(
        problem=problem,
        cells=read_grid(grid, optimizer),
        optimizer=optimizer,
        steps=whole_number("steps", steps, 1),
        seeds=read_seeds(seeds),
        history=None if history is None else whole_number("history", history, 0),
        eval_history=check_eval_history(eval_history),
        metric=metric,
        mode=check_mode(metric, mode),
        keep=keep,
        pruning=Pruning() if prune is True else prune or None,
    )
    plan, where = check_plan(plan), Devices(devices)
    store = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_every)
    job = Job(request)
    outcome = drive(job, where, plan=plan, memory=memory, checkpoint=store, progress=progress)
    return to_result(job, outcome, seeded=seeds is not None)
