"""All that a sweep has done so far, as plain arrays."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from optax_momentum._engine.job import Job
from optax_momentum._engine.kernel import Tile

STATUSES = ("complete", "diverged", "pruned")
COMPLETE, DIVERGED, PRUNED, RUNNING = range(4)


class Stack(NamedTuple):
    """Runs of one group and seed, at one step, on the host."""

    group: int
    seed: int  # An index into the request's seeds.
    step: int
    cells: np.ndarray
    rows: Tile

    def take(self, rows: np.ndarray | slice) -> "Stack":
        return self._replace(
            cells=self.cells[rows], rows=jax.tree.map(lambda x: x[rows], self.rows)
        )


@dataclasses.dataclass(eq=False)
class Table:
    """One entry for each cell and seed.

    Attributes:
        steps_run: The step at which each run ended or was last scored.
        scores: Each run's latest scores.
        curves: What was observed in training, at the job's points.
        eval_curves: The scores at those points.
        parked: Runs that are under way, but not in a wave. Any others start again from step 0.
        kept: Finished runs whose parameters are wanted.
        rung: How many rungs of pruning are done.
        spent: The training steps taken by all runs, replays included.
    """

    status: np.ndarray
    steps_run: np.ndarray
    scores: dict[str, np.ndarray]
    curves: dict[str, np.ndarray]
    eval_curves: dict[str, np.ndarray]
    parked: list[Stack] = dataclasses.field(default_factory=list)
    kept: list[Stack] = dataclasses.field(default_factory=list)
    rung: int = 0
    spent: int = 0

    @classmethod
    def blank(cls, job: Job) -> "Table":
        shape = (job.request.cells.size, len(job.request.seeds))
        curve = (*shape, len(job.points))
        return cls(
            status=np.full(shape, RUNNING, np.int8),
            steps_run=np.full(shape, job.first_step, np.int32),
            scores={name: np.full(shape, np.nan) for name in job.score_names},
            curves={n: np.zeros((*curve, *x.shape), x.dtype) for n, x in job.observed.items()},
            eval_curves={
                n: np.full(curve, np.nan) for n in job.score_names if job.request.eval_history
            },
        )
