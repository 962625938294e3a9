"""`tune`'s search from start to end: probes, trials, checks and a final on fresh seeds.

Each step is decided from what the ledger holds, so a search that is given an earlier ledger goes
on as if it had never stopped.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from optax_momentum._engine.table import DIVERGED
from optax_momentum._search import probes, proposals, trials
from optax_momentum._search.ledger import CHECKS, FINALISTS, TRIALS, Ledger

_FINAL_SHARE = 0.3  # Of the budget.
_MOST_PLACES, _MOST_SEEDS, _CHECKED_SEEDS = 6, 8, 4
_MOST_HALVINGS = 16


class Final(NamedTuple):
    """How many cells the final has room for, on how many seeds."""

    places: int
    seeds: int

    @classmethod
    def within(cls, budget: int, lucky: bool) -> "Final":
        """Finalists differ by less than their luck does, so seeds do more good than places."""
        if not lucky:
            return cls(2, 1)
        places = min(_MOST_PLACES, max(2, int(math.sqrt(_FINAL_SHARE * budget))))
        return cls(places, min(_MOST_SEEDS, max(2, int(_FINAL_SHARE * budget / places))))

    def fresh_seeds(self, seed: int) -> list[int]:
        """Enough for the checks, and for a final after the trials have taken one."""
        offsets = np.random.default_rng(seed).choice(2**31, _MOST_SEEDS + 1, replace=False)
        needed = 1 if self.seeds == 1 else max(_CHECKED_SEEDS, self.seeds + 1)
        return [(seed + 1 + offset) % 2**32 for offset in offsets[:needed].tolist()]


def search(
    ledger: Ledger, seed: int, final: Final, noisy: bool, pausable: bool, guess: Callable[[], float]
) -> None:
    """Runs whatever the ledger lacks.

    Args:
        noisy: Whether a score is partly luck, even on one seed.
        pausable: Whether runs can be scored on the way.
        guess: A costly way to the power of ten of a good rate.
    """
    terrain = ledger.terrain
    sheets = ledger.sheets
    fresh = final.fresh_seeds(seed)
    lucky = final.seeds > 1
    checked, rate, seeds = fresh[:_CHECKED_SEEDS], 0.0, [seed]
    if terrain.rate is not None:
        rate = probes.probe(ledger, seed, guess)
        if lucky and TRIALS not in sheets:
            rate, hardest = probes.compare_seeds(ledger, rate, checked)
            seeds += hardest
    seeds = list(sheets[TRIALS].seeds) if TRIALS in sheets else seeds
    checking = lucky * final.places * len(checked) * ledger.length(CHECKS)
    reserve = final.places * final.seeds * ledger.steps
    trials.explore(ledger, rate, seeds, reserve + checking, noisy, pausable)

    badness, completed = trials.judged(ledger, noisy), trials.completed(ledger)
    points = proposals.finalists(
        terrain, ledger.points[TRIALS], badness, completed, final.places, noisy
    )
    if lucky:  # Finding lower rates for the finalists may cost the final all but two of its seeds.
        points = _back_off(ledger, CHECKS, points, checked, 2 * len(points) * ledger.steps)
    fresh = [other for other in fresh if other not in seeds]
    fresh = fresh[: max(1, min(final.seeds, ledger.left // (len(points) * ledger.steps)))]
    _back_off(
        ledger, FINALISTS, points, sheets[FINALISTS].seeds if FINALISTS in sheets else fresh, 0
    )


def _back_off(
    ledger: Ledger, stage: str, points: np.ndarray, seeds: Sequence[int], reserve: int
) -> np.ndarray:
    """Runs `points`, and any that diverge at half the rate, until only `reserve` steps are left.

    A rate that is stable from one starting point need not be from the next. Returns the points as
    they end up.
    """
    points, unsettled = points.copy(), list(range(len(points)))
    for _ in range(_MOST_HALVINGS):
        cells = {r: ledger.add(stage, points[[r]], seeds, ledger.left - reserve) for r in unsettled}
        ledger.advance(stage)
        if (sheet := ledger.sheets.get(stage)) is None or ledger.terrain.rate is None:
            break
        status = sheet.table.status[sheet.runs]
        unsettled = [row for row, cell in cells.items() if (status[cell] == DIVERGED).any()]
        points[unsettled, ledger.terrain.rate] -= math.log10(2)
        if not unsettled:
            break
    return points
