"""Short runs that find the scale of the learning rate, and the seeds on which it is too high."""

from collections.abc import Callable, Sequence

import numpy as np

from optax_momentum._engine.table import COMPLETE, DIVERGED
from optax_momentum._search.ledger import CHECKS, PROBES, Ledger
from optax_momentum._search.ranking import badness
from optax_momentum._search.sheet import Sheet
from optax_momentum._training.curvature import Surface
from optax_momentum._training.data import Source
from optax_momentum._training.problem import Problem

_FIRST = np.arange(-4.0, 2.0)  # In powers of ten, as are all rates here.
_BEYOND = np.array([1.0, 2.0, 4.0, 6.0])
_FURTHEST, _FINEST = 24, 0.5
_PROBE_SHARE, _SEED_SHARE = 0.2, 0.1  # The most of the budget, for probes and to compare seeds.
_UNMOVED = 1e-5  # A loss that changes by this share of itself has only been rounded.


def probe(ledger: Ledger, seed: int, guess: Callable[[], float]) -> float:
    """The best effective rate for a short run. Probes move on until it is not at an end.

    If the first probes all end alike, they say nothing of the scale, and `guess` is asked for it.
    """
    terrain, length, rates = ledger.terrain, ledger.length(PROBES), _FIRST
    most = max(1, int(_PROBE_SHARE * ledger.budget) // length)
    if most < len(rates):
        rates = np.linspace(_FIRST[0], _FIRST[-1], most + 2)[1:-1]
    tried, lead = np.zeros(0, int), None
    while True:
        allowance = min(ledger.left, (most - len(ledger.points[PROBES])) * length)
        cells = ledger.add(PROBES, terrain.centre(rates), [seed], allowance)
        ledger.advance(PROBES)
        first, more = not tried.size, np.setdiff1d(cells, tried).size
        tried = np.union1d(tried, cells)
        known = ledger.points[PROBES][tried, terrain.rate]
        losses = _losses(ledger.sheets[PROBES], tried)
        alike = (losses == losses[0]).all()
        if alike and first and not _FIRST[0] <= (far := guess()) <= _FIRST[-1]:
            rates, lead = np.round(far) + np.array([0.0, -1, 1]), far
            continue
        if alike and lead is not None and not more:  # There is no budget to try the guess.
            return lead
        # Rates too small to move the loss tie, and so do rates that all fail.
        tied = known[losses == losses.min()]
        best = float(tied.max() if np.isfinite(losses.min()) else tied.min())
        below, above = known[known < best], known[known > best]
        if not more or abs(best) > _FURTHEST:
            return best
        if below.size and above.size:
            gaps = np.array([below.max(), above.min()]) - best
            rates = best + gaps[np.abs(gaps) > _FINEST] / 2
        else:
            rates = best + (-_BEYOND if above.size or losses.min() == np.inf else _BEYOND)


def guess_scale(source: Source, seed: int) -> float:
    """A rate's power of ten, from the curvature. It raises an error if no rate could ever help."""
    if not isinstance(source, Problem):
        return 0
    surface = Surface(source, seed, batches=4)
    if (slope := float(np.linalg.norm(surface.slope))) == 0:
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
    return float(np.log10(1 / curvature if curvature * by_size > 1e-6 else by_size / 10))


def compare_seeds(ledger: Ledger, rate: float, seeds: Sequence[int]) -> tuple[float, list[int]]:
    """Tries a third of `rate` on other seeds, and less until it does no harm on any.

    Returns the rate to search around, and the seed that needed the lowest, if any needed less.
    """
    hardest: list[int] = []
    probes = ledger.sheets[PROBES]
    if np.isinf(_losses(probes, np.arange(probes.cells.size))).all():
        return rate, hardest
    while rate > -_FURTHEST:
        used = len(ledger.points[CHECKS]) * len(seeds) * ledger.length(CHECKS)
        allowance = _SEED_SHARE * ledger.budget - used
        cells = ledger.add(CHECKS, ledger.terrain.centre([rate - _FINEST]), seeds, allowance)
        ledger.advance(CHECKS)
        if not cells.size or not (failed := _harmed(ledger.sheets[CHECKS], cells)[0]).any():
            break
        rate, hardest = rate - _FINEST, [seeds[failed.argmax()]]
    return rate, hardest


def _losses(sheet: Sheet, cells: np.ndarray) -> np.ndarray:
    """By the loss where there is one, since a metric such as accuracy may not have moved yet."""
    table, runs = sheet.table, sheet.runs[cells]
    name, mode = ("loss", "min") if "loss" in table.scores else sheet.goal
    mode = sheet.goal.mode if name == sheet.goal.metric else mode
    scores = table.scores[name][runs]
    if name == sheet.goal.metric:
        start = table.start[runs]
        scores = np.where(np.isclose(scores, start, rtol=_UNMOVED, atol=0), start, scores)
    return badness(scores, (table.status[runs] == COMPLETE) & ~_harmed(sheet, cells), mode)


def _harmed(sheet: Sheet, cells: np.ndarray) -> np.ndarray:
    """Over (cell, seed), the runs that diverged, or are known to have raised the loss."""
    table, runs = sheet.table, sheet.runs[cells]
    harmed = table.status[runs] == DIVERGED
    if sheet.goal == ("loss", "min"):
        start, end = table.start[runs], table.scores["loss"][runs]
        harmed |= (end > start) & ~np.isclose(end, start, rtol=_UNMOVED, atol=0)
    return np.asarray(harmed)
