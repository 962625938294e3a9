"""From the driver's plain arrays to what users get."""

import dataclasses
import importlib

import jax
import numpy as np

from optax_momentum._cells.grid import label
from optax_momentum._engine.driver import Outcome
from optax_momentum._engine.job import Job
from optax_momentum._engine.table import COMPLETE, STATUSES, Table
from optax_momentum._results.dataset import Facts, build_dataset
from optax_momentum._results.result import Result
from optax_momentum._results.run import Model

_LIBRARIES = ("optax_momentum", "jax", "jaxlib", "optax", "numpy", "xarray")


class KeptModels:
    """Builds a kept run's trees on demand, without holding on to the problem's data."""

    def __init__(self, job: Job, table: Table) -> None:
        self._stacks = table.kept
        self._params, self._state = job.objective.params, job.objective.state
        self._opt_states = [optimizer.layout for optimizer in job.optimizers]
        self._fixed = [job.fixed.get(seed, []) for seed in job.request.seeds]

    def __call__(self, cell: int, seed: int) -> Model | None:
        for stack in self._stacks:
            if stack.seed == seed and (found := np.flatnonzero(stack.cells == cell)).size:
                rows = stack.take(found).rows
                params, state, opt_state = (
                    [x[0, ...] for x in arrays]
                    for arrays in (rows.params, rows.state, rows.opt_state)
                )
                return Model(
                    self._params.join(params, self._fixed[seed]),
                    self._state.join([], state),
                    self._opt_states[stack.group].join([], opt_state),
                    params,
                )
        return None


def final_scores(table: Table) -> dict[str, np.ndarray]:
    return {name: np.where(table.status == COMPLETE, x, np.nan) for name, x in table.scores.items()}


def _bad_data(name: str, data: object) -> list[str]:
    found = []
    for path, leaf in jax.tree.leaves_with_path(data):
        if getattr(getattr(leaf, "dtype", None), "kind", "") == "f":
            values = np.asarray(leaf)
            for at in np.argwhere(~np.isfinite(values))[:1]:
                where = f"{name}{jax.tree_util.keystr(path)}"
                found.append(f"{where} is {values[tuple(at)]} in row {at[0]}")
    return found


def to_result(job: Job, outcome: Outcome, seeded: bool) -> Result:
    request, problem, table = job.request, job.request.problem, outcome.table
    variables = {
        **final_scores(table),
        "status": np.array(STATUSES)[table.status],
        "steps_run": table.steps_run,
        "start_score": np.tile(outcome.start_scores, (request.cells.size, 1)),
        **({"last_score": table.scores[request.metric]} if request.pruning else {}),
        **({"history": table.curves["loss"]} if table.curves else {}),
        **{f"eval_{name}": curve for name, curve in table.eval_curves.items()},
    }
    held_out = problem.eval_data is not None
    facts = Facts(
        axes=list(request.cells.axes),
        scores=job.score_names,
        metric=request.metric,
        mode=request.mode,
        steps=request.steps,
        scored_on="no" if problem.data is None else "validation" if held_out else "training",
        noisy=bool(problem.noisy),
        optimizer=label(request.optimizer),
        default_optimizer=request.default_optimizer,
        untrained=job.objective.params.integers,
        steps_spent=table.spent,
        plan=dataclasses.asdict(outcome.plan),
        device=outcome.hardware,
        versions={name: importlib.import_module(name).__version__ for name in _LIBRARIES},
        notes=outcome.notes,
        bad_data=_bad_data("data", problem.data) + _bad_data("eval_data", problem.eval_data),
    )
    seeds = request.seeds if seeded else None
    dataset = build_dataset(request.cells, seeds, job.points, variables, facts)
    return Result(dataset, KeptModels(job, table))
