"""`tune`: a good learning rate and momentum with no grid, from a few small sweeps."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optax_momentum._entry.arguments import Mode, check_mode
from optax_momentum._entry.sweep import sweep
from optax_momentum._many_runs.cells import read_grid
from optax_momentum._many_runs.search import Search, as_cell
from optax_momentum._many_runs.table import badness
from optax_momentum._one_run.curvature import Surface
from optax_momentum._one_run.optimizer import Factory
from optax_momentum._one_run.problem import Problem, check_problem, check_seed, whole_number
from optax_momentum._results.concat import concat
from optax_momentum._results.dataset import Trials
from optax_momentum._results.result import Result
from optax_momentum._results.tuning import Tuning
from optax_momentum._rule import sgd_momentum

_LEAST_BUDGET = 10
_PROBE_SPAN = 4  # In powers of ten, around the first guess.
_PROBES = np.arange(-_PROBE_SPAN / 2, _PROBE_SPAN / 2, 0.5)
_PROBE_SHARE, _FINAL_SHARE = 0.1, 0.47  # Of the budget.
_TAIL = 12  # Of a run's 100 points.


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
    read_grid({"learning_rate": 0.1, "momentum": 0.9}, optimizer)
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
    probes, rate = _probe(
        run, _first_guess(problem, seed), steps, seed, _PROBE_SHARE * budget * steps
    )
    # With the probes' tile, every later sweep reuses their compiled programs.
    plan = dataclasses.replace(probes.plan, threads=None, wave=None)
    run = functools.partial(run, steps=steps, plan=plan)

    lucky = problem.noisy or problem.init is not None or problem.stateful
    # Finalists differ by less than their luck does, so more seeds do more good than more places.
    places = max(2, round(math.sqrt(_FINAL_SHARE * budget / 1.75))) if lucky else 2
    seeds = int(_FINAL_SHARE * budget / places) if lucky else 1
    search = Search(
        rate, steps, budget - math.ceil(probes.steps_spent / steps) - places * seeds, lucky
    )
    # A stream that stands in for eval_data would be read again for every score.
    tail = _TAIL * (problem.noisy and not (callable(problem.data) and problem.eval_data is None))
    rounds = []
    while len(points := search.ask()):
        rounds.append(run(map(as_cell, points), seeds=[seed], eval_history=tail))
        search.tell(points, _steadied(rounds[-1]._trials))
    fresh = (seed + 1 + np.random.default_rng(seed).choice(2**31, seeds, replace=False)) % 2**32
    finalists = run(map(as_cell, search.finalists(places)), seeds=fresh)
    return Tuning(probes, concat(rounds), finalists, budget * steps)


def _steadied(trials: Trials) -> np.ndarray:
    """Each trial's badness, averaged over its last few scores where it has them.

    Much of a final score's luck is in the last few batches, and scoring costs no training steps.
    """
    metric, complete = trials.facts.metric, trials["status"] == "complete"
    scores = trials[metric]
    if f"eval_{metric}" in trials.dataset:
        count = max(1, round(len(trials.points) * _TAIL / 100))
        scores = np.hstack([scores, trials[f"eval_{metric}"][:, 0, -count:]])
    return badness(scores, complete, trials.facts.mode)


def _first_guess(problem: Problem, seed: int) -> float:
    """A learning rate of about the right size, whatever the scale of the loss."""
    surface = Surface(problem, seed, batches=4)
    slope = float(np.linalg.norm(surface.slope))
    if slope == 0:
        raise ValueError(
            "The loss is flat at the starting point: its gradient is 0, so no learning rate would "
            "move it. Start elsewhere, or check that the loss depends on params."
        )
    try:
        curvature = surface.curvature(tolerance=0.01)
    except FloatingPointError:
        curvature = 0
    # Where the loss hardly curves upwards, a step of the parameters' own size is the only scale.
    by_size = (float(np.linalg.norm(surface.position)) or 1) / slope
    return 1 / curvature if curvature * by_size > 1e-6 else by_size / 10


def _probe(
    run: Callable[..., Result], guess: float, steps: int, seed: int, allowance: float
) -> tuple[Result, float]:
    """Short runs of plain SGD, moved along until the best is not at an end, and its rate."""
    length = max(1, min(steps // 10, int(allowance / 2 / len(_PROBES))))
    powers, done = math.log10(guess) + _PROBES, []
    # With very few steps, even the shortest probes must be thinned to fit.
    powers = powers[:: math.ceil(len(powers) * length / allowance)]
    for _ in range(max(1, min(4, int(allowance / length / len(powers))))):
        done.append(run([as_cell(np.array([p, 0])) for p in powers], steps=length, seeds=[seed]))
        probes = concat(done)
        rates = probes.dataset["learning_rate"].values
        # The loss, since a metric such as accuracy may not have moved yet.
        losses = np.nan_to_num(probes.dataset["loss"].values[:, 0], nan=np.inf, posinf=np.inf)
        # Rates too small to move the loss tie, and so do rates that all diverge.
        tied = rates[losses == losses.min()]
        rate = float(tied.max() if np.isfinite(losses.min()) else tied.min())
        if rates.min() < rate < rates.max():
            break
        powers = powers + (_PROBE_SPAN if rate == rates.max() else -_PROBE_SPAN)
    return probes, rate
