"""`train`: one optimizer on one problem."""

from typing import Any

import jax
import numpy as np
import optax

from optax_momentum._cells.grid import Cells
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.driver import drive
from optax_momentum._engine.job import Job, Request
from optax_momentum._engine.plan import Plan
from optax_momentum._engine.table import STATUSES, Table
from optax_momentum._entry.arguments import check_eval_history, check_plan
from optax_momentum._entry.collect import KeptModels, final_scores
from optax_momentum._results.run import Path, Run
from optax_momentum._rule import MomentumState
from optax_momentum._training.optimizer import check_transformation
from optax_momentum._training.problem import Problem, check_problem, check_seed, whole_number


def train(
    problem: Problem,
    tx: optax.GradientTransformation,
    *,
    steps: int,
    seed: int | None = None,
    start: Run | None = None,
    history: int | None = None,
    eval_history: bool | int = False,
    path: bool = False,
    zigzag: bool = False,
    device: Any = None,
    plan: Plan | None = None,
    progress: bool | None = None,
) -> Run:
    """Trains `problem` with one optimizer, on one device.

    A run that diverges does not raise. It stops there, with the status `"diverged"`.

    Args:
        problem: What to train.
        tx: Any Optax transformation, such as `om.sgd_momentum(0.1)`.
        steps: How many steps to take, beyond any of `start`.
        seed: The seed of `init`, the batches and the keys. By default it is `start`'s, or 0.
        start: A run to carry on from, with its parameters, state, velocity, step and batch order.
        history: The most points to keep of each curve. By default, one a step.
        eval_history: Whether to score the run at each of those points too, or at how many of the
            last.
        path: Whether to keep the parameters and velocity at each of them.
        zigzag: Whether to measure how often successive gradients point against each other.
        device: The device to run on. By default it is JAX's default.
        plan: Overrides for how to run.
        progress: Whether to show a bar. By default, in terminals and notebooks only.

    Example:
        >>> problem = om.Problem(lambda theta: theta**2, 10.0)
        >>> run = train(problem, om.sgd_momentum(0.1, momentum=0.9), steps=3)
        >>> print(f"{run.params:.2f}")
        0.62
    """
    check_problem(problem)
    check_transformation("tx", tx)
    if start is not None and not isinstance(start, Run):
        raise TypeError(
            f"start must be a run from om.train or result.best, but is a {type(start).__name__}."
        )
    if start and start.status != "complete":
        raise ValueError(
            f"start is a run that was stopped as {start.status}. Choose a complete one."
        )
    steps = whole_number("steps", steps, 1)
    seed = (start.seed if start else 0) if seed is None else check_seed("seed", seed)
    plan = check_plan(plan)
    device = device or jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    devices = Devices([device])
    job = Job(
        Request(
            problem=problem,
            cells=Cells({}),
            optimizer=lambda: tx,
            steps=steps,
            seeds=(seed,),
            history=steps if history is None else whole_number("history", history, 0),
            eval_history=check_eval_history(eval_history),
            keep="all",
            solo=True,
            start=start,
            path=bool(path),
            zigzag=bool(zigzag),
        )
    )
    table = drive(job, devices, plan=plan, progress=progress).table
    return Run(
        status=STATUSES[table.status.item()],
        step=table.steps_run.item(),
        seed=seed,
        scores={name: score.item() for name, score in final_scores(table).items()},
        history=table.curves["loss"][0, 0] if table.curves else np.zeros(0),
        history_steps=job.points,
        eval_history={name: curve[0, 0] for name, curve in table.eval_curves.items()},
        path=_path(job, table) if path else None,
        gradient_cosines=table.curves["cosine"][0, 0] if zigzag else None,
        untrained=tuple(job.objective.params.integers),
        _model=KeptModels(job, table)(0, 0),
    )


def _path(job: Job, table: Table) -> Path:
    last, step = table.kept[0].rows, table.steps_run.item()
    taken = job.points < step
    arrays = [
        np.concatenate([table.curves[f"path{index}"][0, 0, taken], final])
        for index, final in enumerate([*last.params, *last.opt_state])
    ]
    params, opt_state = arrays[: len(last.params)], arrays[len(last.params) :]

    def is_ours(node: Any) -> bool:
        return isinstance(node, MomentumState)

    nodes = jax.tree.leaves(job.optimizers[0].layout.join([], opt_state), is_leaf=is_ours)
    velocities = [jax.device_get(node.velocity) for node in nodes if is_ours(node)]
    return Path(
        np.append(job.points[taken], np.int32(step)),
        job.objective.params.trainable(params),
        velocities[0] if len(velocities) == 1 else None,
    )
