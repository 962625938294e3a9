"""`tune`: a good learning rate and momentum with no grid, from a few small sweeps."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import jax
import numpy as np

from optax_momentum._cells.grid import read_grid
from optax_momentum._engine.job import Mode
from optax_momentum._entry.arguments import check_mode
from optax_momentum._entry.stages import back_off, explore, first_guess, probe
from optax_momentum._entry.sweep import sweep
from optax_momentum._results.tuning import Tuning
from optax_momentum._rule import sgd_momentum
from optax_momentum._search.pattern import Search, as_cell
from optax_momentum._training.leaves import is_key
from optax_momentum._training.optimizer import Factory
from optax_momentum._training.problem import Problem, check_problem, check_seed, whole_number

_LEAST_BUDGET = 10
_PROBE_SHARE, _FINAL_SHARE = 0.1, 0.47  # Of the budget.


def tune(
    problem: Problem,
    *,
    steps: int,
    budget: int = 60,
    seed: int = 0,
    optimizer: Factory = sgd_momentum,
    metric: str = "loss",
    mode: Mode | None = None,
    devices: Any = None,
    memory: float | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Finds a good `learning_rate` and `momentum` for `problem`, with no grid to guess.

    It finds a range from the curvature and short probes, searches it, and picks among the
    finalists on fresh seeds, so that a lucky run does not win. Plain SGD is always a finalist.

    Args:
        problem: What to train.
        steps: The length of a run.
        budget: The most to spend, in full-length runs. It is at least 10.
        seed: The seed of the search, from which the fresh ones are drawn.
        optimizer: A function of `learning_rate` and `momentum` that returns a transformation.
        metric: As for `sweep`, and so are `mode`, `devices`, `memory` and `progress`.
    """
    check_problem(problem)
    steps, seed = whole_number("steps", steps, 1), check_seed("seed", seed)
    budget, mode = whole_number("budget", budget, _LEAST_BUDGET), check_mode(metric, mode)
    _check_optimizer(optimizer)
    run = functools.partial(
        sweep,
        problem,
        optimizer=optimizer,
        metric=metric,
        mode=mode,
        devices=devices,
        memory=memory,
        progress=progress,
    )
    left = budget * steps
    probes, rate = probe(run, first_guess(problem, seed), steps, seed, _PROBE_SHARE * left)
    left -= probes.steps_spent
    # With the probes' tile, every later sweep reuses their compiled programs.
    run = functools.partial(run, plan=dataclasses.replace(probes.plan, threads=None, wave=None))

    lucky = _depends_on_seed(problem)
    # Finalists differ by less than their luck does, so more seeds do more good than more places.
    places = max(2, round(math.sqrt(_FINAL_SHARE * budget / 1.75))) if lucky else 2
    seeds = int(_FINAL_SHARE * budget / places) if lucky else 1
    short = max(min(steps // 5, 10), steps // 30) if lucky else 0
    search = Search(rate, steps, (left - places * seeds * (short + steps)) // steps, lucky)
    trials = explore(run, search, problem, steps, seed)
    left -= trials.steps_spent

    fresh = (seed + 1 + np.random.default_rng(seed).choice(2**31, seeds, replace=False)) % 2**32
    cells, checks = list(map(as_cell, search.finalists(places))), None
    if short:  # If finalists need lower rates, finding them may cost the final two of its seeds.
        allowance = left - places * max(2, seeds - 2) * steps
        checks, cells = back_off(run, cells, short, fresh, allowance)
        left -= checks.steps_spent
    finalists, _ = back_off(run, cells, steps, fresh[: left // (len(cells) * steps)], left)
    return Tuning(probes, trials, checks, finalists, budget * steps)


def _check_optimizer(optimizer: Factory) -> None:
    cell = {"learning_rate": 0.1, "momentum": 0.9}
    if callable(optimizer):
        try:
            inspect.signature(optimizer).bind(**cell)
        except TypeError as error:
            raise ValueError(
                f"tune calls optimizer(learning_rate=..., momentum=...), but: {error}. Wrap it in "
                "a function of just those two."
            ) from None
    read_grid(cell, optimizer)


def _depends_on_seed(problem: Problem) -> bool:
    has_keys = problem.stateful and any(map(is_key, jax.tree.leaves(problem.params)))
    return problem.noisy or problem.init is not None or has_keys
