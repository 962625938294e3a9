"""The stages of `tune`, each made of a few small sheets."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from optax_momentum._engine.table import COMPLETE, DIVERGED
from optax_momentum._search.pattern import Search, as_cell
from optax_momentum._search.ranking import badness
from optax_momentum._search.sheet import DEFAULT_POINTS, Sheet
from optax_momentum._training.curvature import Surface
from optax_momentum._training.problem import Problem

Runner = Callable[..., Sheet]
"""Adds cells to the population, and runs them for `steps` on `seeds`."""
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
    run: Runner, guess: float, steps: int, seed: int, allowance: float
) -> tuple[list[Sheet], float]:
    """Short runs of plain SGD, moved along until the best is not at an end, and its rate."""
    length = max(1, min(steps // 10, int(allowance / 2 / len(_PROBES))))
    powers, done = math.log10(guess) + _PROBES, []
    # With very few steps, even the shortest probes must be thinned to fit.
    stride = math.ceil(len(powers) * length / allowance)
    powers = powers[stride // 2 :: stride]
    for _ in range(max(1, min(4, int(allowance / length / len(powers))))):
        done.append(run([as_cell(np.array([p, 0])) for p in powers], steps=length, seeds=[seed]))
        rates = np.concatenate([sheet.cells.column("learning_rate") for sheet in done])
        # The loss, since a metric such as accuracy may not have moved yet.
        column = int(done[0].goal.metric != "loss" and "loss" in done[0].table.scores)
        losses = np.concatenate([s.standings(np.arange(s.cells.size))[:, column] for s in done])
        # Rates too small to move the loss tie, and so do rates that all diverge.
        tied = rates[losses == losses.min()]
        rate = float(tied.max() if np.isfinite(losses.min()) else tied.min())
        if rates.min() < rate < rates.max():
            break
        powers = powers + (_PROBE_SPAN if rate == rates.max() else -_PROBE_SPAN)
    return done, rate


def explore(run: Runner, search: Search, steadied: bool, steps: int, seed: int) -> list[Sheet]:
    """Runs the points that `search` asks for at full length, and tells it how they did."""
    tail = steadied * max(1, round(min(steps, DEFAULT_POINTS) * _TAIL_SHARE))
    rounds = []
    while len(points := search.ask()):
        rounds.append(run(map(as_cell, points), steps=steps, seeds=[seed], scored=tail))
        search.tell(points, _steadied(rounds[-1], tail))
    return rounds


def back_off(
    run: Runner, cells: list[Cell], steps: int, seeds: np.ndarray, allowance: int
) -> tuple[list[Sheet], list[Cell]]:
    """Runs `cells`, and then, while `allowance` lasts, any that diverged at half its rate.

    A rate that is stable from one starting point need not be from the next. Returns every run, and
    the cells as they end up.
    """
    done: list[Sheet] = []
    settled: list[Cell] = []
    while len(done) <= _MOST_HALVINGS and (tried := cells[: allowance // (steps * len(seeds))]):
        done.append(run(tried, steps=steps, seeds=seeds))
        table, runs = done[-1].table, done[-1].runs
        allowance -= int(table.step[runs].sum())
        diverged = list(itertools.compress(tried, (table.status[runs] == DIVERGED).any(axis=1)))
        settled += [cell for cell in cells if cell not in diverged]
        cells = [cell for cell in map(_halved, diverged) if cell not in settled]
    return done, settled + cells


def _halved(cell: Cell) -> Cell:
    return cell | {"learning_rate": float(f"{cell['learning_rate'] / 2:.3g}")}


def _steadied(sheet: Sheet, tail: int) -> np.ndarray:
    """Each trial's badness, averaged over its final score and the `tail` before it.

    Much of a final score's luck is in the last few batches, and scoring costs no training steps.
    """
    (metric, mode), table, runs = sheet.goal, sheet.table, sheet.runs
    scores, count = table.scores[metric][runs], len(sheet.timeline.points)
    if tail:
        scores = np.hstack(
            [scores, table.curves[f"eval_{metric}"][runs[:, 0], count - tail : count]]
        )
    return badness(scores, table.status[runs] == COMPLETE, mode)
