"""The stages of `tune`, each made of a few small sweeps."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from optax_momentum._engine.job import DEFAULT_POINTS
from optax_momentum._results.concat import concat
from optax_momentum._results.dataset import Trials
from optax_momentum._results.result import Result
from optax_momentum._search.pattern import Search, as_cell
from optax_momentum._search.ranking import badness
from optax_momentum._training.curvature import Surface
from optax_momentum._training.problem import Problem

Sweep = Callable[..., Result]  # `sweep`, with the problem and the user's options filled in.
Cell = dict[str, float]

_PROBE_SPAN = 4  # In powers of ten, around the first guess.
_PROBES = np.arange(-_PROBE_SPAN / 2, _PROBE_SPAN / 2, 0.5)
_TAIL_SHARE = 0.12
_MOST_HALVINGS = 16


def first_guess(problem: Problem, seed: int) -> float:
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


def probe(
    run: Sweep, guess: float, steps: int, seed: int, allowance: float
) -> tuple[Result, float]:
    """Short runs of plain SGD, moved along until the best is not at an end, and its rate."""
    length = max(1, min(steps // 10, int(allowance / 2 / len(_PROBES))))
    powers, done = math.log10(guess) + _PROBES, []
    # With very few steps, even the shortest probes must be thinned to fit.
    stride = math.ceil(len(powers) * length / allowance)
    powers = powers[stride // 2 :: stride]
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


def explore(run: Sweep, search: Search, problem: Problem, steps: int, seed: int) -> Result:
    """Runs the points that `search` asks for at full length, and tells it how they did."""
    # A stream that stands in for eval_data would be read again for every score.
    rereads = callable(problem.data) and problem.eval_data is None
    tail = max(1, round(min(steps, DEFAULT_POINTS) * _TAIL_SHARE))
    tail *= problem.noisy and not rereads
    rounds = []
    while len(points := search.ask()):
        rounds.append(run(map(as_cell, points), steps=steps, seeds=[seed], eval_history=tail))
        search.tell(points, _steadied(rounds[-1]._trials, tail))
    return concat(rounds)


def back_off(
    run: Sweep, cells: list[Cell], steps: int, seeds: np.ndarray, allowance: int
) -> tuple[Result, list[Cell]]:
    """Runs `cells`, and then, while `allowance` lasts, any that diverged at half its rate.

    A rate that is stable from one starting point need not be from the next. Returns every run, and
    the cells as they end up.
    """
    done: list[Result] = []
    settled: list[Cell] = []
    while len(done) <= _MOST_HALVINGS and (tried := cells[: allowance // (steps * len(seeds))]):
        done.append(run(tried, steps=steps, seeds=seeds))
        allowance -= done[-1].steps_spent
        diverged = list(itertools.compress(tried, done[-1]._trials.any_seed("diverged")))
        settled += [cell for cell in cells if cell not in diverged]
        cells = [cell for cell in map(_halved, diverged) if cell not in settled]
    return concat(done), settled + cells


def _halved(cell: Cell) -> Cell:
    return cell | {"learning_rate": float(f"{cell['learning_rate'] / 2:.3g}")}


def _steadied(trials: Trials, tail: int) -> np.ndarray:
    """Each trial's badness, averaged over its final score and the `tail` before it.

    Much of a final score's luck is in the last few batches, and scoring costs no training steps.
    """
    metric, complete = trials.facts.metric, trials["status"] == "complete"
    scores = trials[metric]
    if tail:
        scores = np.hstack([scores, trials[f"eval_{metric}"][:, 0, -tail:]])
    return badness(scores, complete, trials.facts.mode)
