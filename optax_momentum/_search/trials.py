"""Batches of trials, each paused part of the way so that the hopeless ones can be stopped."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from optax_momentum._engine.table import COMPLETE, DIVERGED, PENDING
from optax_momentum._search import proposals
from optax_momentum._search.ledger import TRIALS, Ledger
from optax_momentum._search.ranking import places, standing
from optax_momentum._search.sheet import share_of
from optax_momentum._search.surrogate import tamed

_RUNG_SHARE, _LEAST_RUNG = 0.25, 10
_GRACE = 3  # In memories: momentum takes a few to get up to speed and stop swinging.
_LEADERS = 3


def explore(
    ledger: Ledger, rate: float, seeds: Sequence[int], reserve: int, noisy: bool, pausable: bool
) -> None:
    """Runs batches until only `reserve` steps are left, or there is nothing new to try."""
    terrain, steps = ledger.terrain, ledger.steps
    rung = math.ceil(_RUNG_SHARE * steps)
    rung *= pausable and rung >= _LEAST_RUNG
    while True:
        if TRIALS in ledger.sheets:
            if rung:
                _stop_hopeless(ledger, rung)
            ledger.advance(TRIALS)
        tried, left = ledger.points[TRIALS], ledger.left
        # Paused runs that do not fit in memory are replayed, and a final must still be possible.
        affordable = min((left - reserve) // steps, (left - 2 * steps) // (steps + rung))
        affordable = max(affordable // len(seeds), 0 if len(tried) else 1)
        count = min(affordable, ledger.batch * (1 if len(tried) else 2))
        if count < 1:
            return
        rng = np.random.default_rng([seeds[0], len(tried)])
        if len(tried) and completed(ledger).any():
            points = proposals.following(terrain, tried, judged(ledger, noisy), count, noisy, rng)
        else:
            lowest = rate
            if len(tried) and terrain.rate is not None:
                lowest = tried[:, terrain.rate].min() - 1
            points = proposals.opening(terrain, lowest, count, noisy, rng)
        ledger.add(TRIALS, points, seeds)
        if len(ledger.points[TRIALS]) == len(tried):
            return


def completed(ledger: Ledger) -> np.ndarray:
    sheet = ledger.sheets[TRIALS]
    return np.asarray((sheet.table.status[sheet.runs] == COMPLETE).all(axis=1))


def judged(ledger: Ledger, noisy: bool) -> np.ndarray:
    """Each trial's badness. One that was stopped is as bad as any that was ahead of it then."""
    standings, sheet = _steadied(ledger), ledger.sheets[TRIALS]
    done, diverged = completed(ledger), (sheet.table.status[sheet.runs] == DIVERGED).any(axis=1)
    plain = ledger.terrain.plain(ledger.points[TRIALS])
    rivals = done & (~plain | plain.all())
    for early in map(places, ledger.rungs.values()):
        for cell in np.flatnonzero(~done & ~diverged):
            if (ahead := standings[rivals & (early <= early[cell])]).size:
                standings[cell] = ahead[places(ahead).argmax()]
    return tamed(standings, noisy)


def _steadied(ledger: Ledger) -> np.ndarray:
    """The trials' standings by their last few scores.

    Much of a final score's luck is in the last few batches, and scoring takes no training steps.
    """
    sheet = ledger.sheets[TRIALS]
    table, runs, timeline = sheet.table, sheet.runs, sheet.timeline
    scores = {name: table.scores[name][runs] for name in table.scores}
    if timeline.scored:
        tail = slice(max(0, len(timeline.points) - timeline.scored), len(timeline.points))
        scores = {n: table.curves[f"eval_{n}"][runs, tail].reshape(len(runs), -1) for n in scores}
    return standing(scores, table.status[runs] == COMPLETE, *sheet.goal)


def _stop_hopeless(ledger: Ledger, rung: int) -> None:
    """Stops trials that are in the worse half at the rung, and behind where the leaders were."""
    sheet, points = ledger.sheets[TRIALS], ledger.points[TRIALS]
    table, runs = sheet.table, sheet.runs
    ledger.advance(TRIALS, functools.partial(share_of, step=rung, steps=ledger.steps))
    early = np.full((len(points), 2), np.inf)
    known = ledger.rungs.get(rung, early[:0])
    early[: len(known)] = np.where(np.isnan(known), np.inf, known)
    paused = ((table.status[runs] == PENDING) & (table.scored[runs] == table.step[runs])).all(1)
    early[paused] = sheet.standings(np.flatnonzero(paused), PENDING)
    ledger.rungs[rung] = early
    place, done = places(early), np.flatnonzero(completed(ledger))
    leaders = done[np.argsort(places(_steadied(ledger)[done]))[:_LEADERS]]
    hopeless = paused & (place >= len(place) / 2) & (place > place[leaders].max(initial=0))
    hopeless &= _GRACE * 10 ** ledger.terrain.memories(points) <= rung
    hopeless &= np.isfinite(early[:, 0])  # The rest are about to be found to have diverged.
    # The baseline must have had its chance, and momentum must have a finalist.
    if not (plain := ledger.terrain.plain(points)).all():
        hopeless &= ~plain & (place > place[~plain].min())
    lost = (table.status[runs] == DIVERGED).any(axis=1)
    ledger.population.stop(runs[hopeless | lost].ravel())
