"""Runs a sheet to its end, and stops poor cells at each rung on the way."""

import functools

import numpy as np

from optax_momentum._cells.grid import default_of
from optax_momentum._cells.recipe import OPTIMIZER
from optax_momentum._engine.population import Keep
from optax_momentum._engine.table import DIVERGED, PENDING, PRUNED
from optax_momentum._search.pruning import Pruning
from optax_momentum._search.sheet import Sheet, share_of

Rungs = dict[int, np.ndarray]
"""For each rung's step, every cell's standing there, or NaN if it has not been scored there."""


def run_sheet(sheet: Sheet, keep: Keep, pruning: Pruning | None, rungs: Rungs) -> None:
    """`rungs` is filled in. A sweep that is carried on passes it back, and so decides alike."""
    population, table, cells = sheet.population, sheet.table, sheet.distinct
    shortest = min(course.last for course in sheet.courses)
    optimizers = sheet.cells.codes(OPTIMIZER, cells) if OPTIMIZER in sheet.cells.axes else None
    for index, step in enumerate(pruning.rungs(shortest) if pruning else []):
        assert pruning is not None
        runs, lengths = sheet.runs[cells], sheet.lengths[cells]
        population.stop(runs[(table.status[runs] == PRUNED).any(axis=1)].ravel())
        population.advance(
            sheet.order, keep, functools.partial(share_of, step=step, steps=shortest)
        )
        targets = np.ceil(step * lengths / shortest)
        standings = rungs.setdefault(step, np.full((sheet.cells.size, 2), np.nan))
        there = (table.status[runs] == PENDING) & (table.scored[runs] == targets[:, None])
        fresh = cells[there.all(axis=1) & np.isnan(standings[cells, 0])]
        standings[fresh] = sheet.standings(fresh, PENDING)
        judged = ~np.isnan(standings[cells, 0])
        losers = pruning.losers(
            index, targets, standings[cells], judged, _momenta(sheet, cells), optimizers
        )
        # A cell that has diverged on one seed cannot win, whatever the others do.
        lost = (table.status[runs] == DIVERGED) & (table.step[runs] <= targets[:, None])
        population.stop(np.append(runs[losers], runs[lost.any(axis=1)]))
    population.advance(sheet.order, keep)


def _momenta(sheet: Sheet, cells: np.ndarray) -> np.ndarray:
    """Each cell's γ, which is the default if its optimizer does not take the axis."""
    takes = np.array(["momentum" in variant.values for variant in sheet.variants])
    return np.where(takes[sheet.variant[cells]], sheet.cells.momenta(cells), default_of("momentum"))
