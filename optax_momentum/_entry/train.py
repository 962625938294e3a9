"""`train`: one run, as a population of one."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from optax_momentum._cells.families import Catalogue
from optax_momentum._cells.grid import Cells
from optax_momentum._cells.recipe import Recipe, Subject
from optax_momentum._cells.variants import Variant
from optax_momentum._checks import check_seed, check_transformation, whole_number
from optax_momentum._engine.devices import Devices, without_mesh
from optax_momentum._engine.plan import Plan, wants_chunks
from optax_momentum._engine.population import Population
from optax_momentum._engine.table import COMPLETE, STATUSES, Held
from optax_momentum._entry.arguments import check_eval_history, check_plan, read_length
from optax_momentum._entry.collect import check_names
from optax_momentum._entry.keeping import kinds, to_rows, to_stacks
from optax_momentum._entry.watch import Watch
from optax_momentum._results.model import Model
from optax_momentum._results.run import Path, Run, Unsaved, by_kind, model_of
from optax_momentum._search.sheet import Goal, Sheet, Timeline, spaced
from optax_momentum._training import recorders
from optax_momentum._training.descent import nodes_of
from optax_momentum._training.leaves import Layout
from optax_momentum._training.problem import Problem
from optax_momentum._training.training import Staged, Training

_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)


@without_mesh()
def train(
    problem: Subject,
    tx: optax.GradientTransformation | None = None,
    *,
    steps: int | None = None,
    epochs: float | None = None,
    seed: int | None = None,
    start: Run | None = None,
    history: int | None = None,
    eval_history: bool | int = False,
    path: bool = False,
    zigzag: bool = False,
    callback: Callable[[Run], object] | None = None,
    device: Any = None,
    plan: Plan | None = None,
    progress: bool | None = None,
) -> Run:
    """Trains a problem with one optimizer, or runs a `Training`, on one device.

    A run that diverges does not raise. It stops soon after, with the status `"diverged"`.

    Args:
        problem: What to train.
        tx: For a problem, any Optax transformation, such as `om.sgd_momentum(0.1)`.
        steps: How many steps to take, beyond any of `start`.
        epochs: How many passes over the data, in the place of `steps`.
        seed: The seed of `init`, the batches and the keys. By default it is `start`'s, or 0.
        start: A run to carry on from, with its parameters, state, velocity, step and batch order.
        history: The most points to keep of each curve. By default, one a step.
        eval_history: Whether to score the run at each of those points too, or at how many of the
            last.
        path: Whether to keep the parameters and velocity at each of them.
        zigzag: Whether to measure how often successive gradients point against each other.
        callback: Called between segments with the run so far. A true return ends the call.
        device: The device to run on. By default it is JAX's default.
        plan: Overrides for how to run.
        progress: Whether to show a bar. By default, in terminals and notebooks only.

    Examples:
        >>> problem = om.Problem(lambda theta: theta**2, 10.0)
        >>> run = om.train(problem, om.sgd_momentum(0.1, momentum=0.9), steps=3)
        >>> print(f"{run.params:.2f}")
        0.62
    """
    _check(problem, tx, start, zigzag)
    seed = (start.seed if start else 0) if seed is None else check_seed("seed", seed)
    plan = check_plan(plan)
    watch = Watch(callback, progress)
    eval_history = check_eval_history(eval_history)
    device = device or jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]

    def wrap(staged: Staged) -> Staged:
        staged = recorders.with_cosines(staged) if zigzag else staged
        return recorders.with_path(staged) if path else staged

    recipe = Recipe(problem, None if tx is None else lambda: tx, *read_length(steps, epochs), wrap)
    first = start.step if start else 0
    last = first + recipe.length(problem)
    points = spaced(first, last, last if history is None else whole_number("history", history, 0))
    if not len(points) and (eval_history or path or zigzag):
        raise ValueError(
            "eval_history, path and zigzag are recorded at the history's points, and there are "
            "none. Pass a history of at least 1."
        )
    placed = Catalogue(recipe, [seed]).place(Cells({}))
    variant = placed[0].variant
    check_names(variant, [], None, bool(eval_history), False)
    metric = "loss" if "loss" in variant.score.outputs else None
    timeline = Timeline(
        points, len(points) if eval_history is True else eval_history, False, first, last
    )
    with Population(
        Devices([device], wants_chunks(plan)), plan, None, metric, len(points)
    ) as population:
        sheet = Sheet(population, Cells({}), placed, [seed], timeline, Goal("loss", "min"))
        if start:
            rows = to_rows(variant, _carried(model_of(start), variant), bool(len(points)))
            population.held.append(Held(sheet.order, first, rows))

        def work() -> None:
            sheet.prepare()
            population.advance(sheet.order, keep=lambda finished: finished)

        def so_far(_: bool) -> Run:
            run = _as_run(sheet, population.snapshot(), tx)
            return dataclasses.replace(run, path=_path(sheet, run)) if path and run._model else run

        run: Run = watch.run(population, work, so_far)
        return run


def _check(problem: Any, tx: Any, start: Any, zigzag: bool) -> None:
    if isinstance(problem, Problem):
        check_transformation("tx", tx)
    elif not isinstance(problem, Training):
        raise TypeError(
            f"problem must be an om.Problem or an om.Training, but is a {type(problem).__name__}. "
            "Build one with om.Problem(loss, params)."
        )
    elif tx is not None or zigzag:
        raise TypeError("A Training makes its own gradients and updates. Leave out tx and zigzag.")
    if not isinstance(start, Run | None):
        raise TypeError(
            f"start must be a run from om.train or result.best, but is a {type(start).__name__}."
        )
    if start and start.status not in ("complete", "pending"):
        raise ValueError(
            f"start is a run that was stopped as {start.status}. Choose a complete one."
        )


def _carried(model: Model, variant: Variant) -> dict[Any, np.ndarray]:
    """The state to carry on with: the run's, but with the settings of the optimizer given now.

    A setting is a leaf of the optimizer's state that neither the parameters nor a step decide, or
    one of those that `optax.inject_hyperparams` holds.
    """
    routine, layout = variant.routine, variant.routine.layout
    if model.kinds != kinds(layout):
        names = (
            [n.replace("_Unscaled", "MomentumState('pytorch')") for n in x]
            for x in (model.kinds, kinds(layout))
        )
        raise ValueError(
            "start.opt_state holds {}, but this call needs {}. Carry on with the kind of optimizer "
            "and the convention that the run was trained with, or begin a new run from "
            "start.params.".format(*names)
        )
    step, leaves, fresh = variant.step.body, {}, []
    paths = layout.tree.unflatten(types.SimpleNamespace(path=slot.path) for slot in layout.slots)
    held = [node.hyperparams for node in nodes_of(paths, _INJECTED)]
    injected = {leaf.path for leaf in jax.tree.leaves(held)}
    from_origin = routine.begin.spread(False, True)
    for index, (slot, like) in enumerate(zip(layout.arrays, routine.state, strict=True)):
        leaf, unmoved = model.leaves.get(slot.path), step.outvars[index] is step.invars[index]
        if slot.path[0] == "opt_state":
            setting = slot.path in injected or (unmoved and not from_origin[index])
        else:  # A training's own step may change them on purpose.
            setting = slot.path in injected and unmoved
        if slot.path[0] in ("gradient", "last_step") or setting:
            fresh.append(index)
        elif leaf is None or (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
            raise ValueError(
                f"start has other shapes or dtypes than this call, at {slot.name}. Carry on with "
                "the problem and the optimizer that the run was trained with."
            )
        leaves[slot.path] = leaf
    ours = ("params" if "params" in {path[0] for path in leaves} else "masters", "state")
    if extra := [path for path in model.leaves if path[0] in ours and path not in leaves]:
        raise ValueError(
            f"start has the leaf {'/'.join(map(str, extra[0]))}, and this problem has not."
        )
    values = routine.begin.only(lambda state: [state[i] for i in fresh])(
        {}, routine.origins(routine.origins.first_seed)
    )
    leaves |= {layout.arrays[i].path: x for i, x in zip(fresh, values, strict=True)}
    return {path: np.asarray(leaf)[None] for path, leaf in leaves.items()}


def _as_run(sheet: Sheet, states: list[Held], tx: Any) -> Run:
    table, stacks = sheet.table, to_stacks(sheet, states)
    curves = {n: x[0].copy() for n, x in table.curves.items()}
    complete = table.status[0] == COMPLETE
    names = sorted(table.scores, key=lambda name: name != "loss")
    return Run(
        status=STATUSES[table.status[0]],
        step=int(table.step[0]),
        seed=sheet.seeds[0],
        scores={name: float(table.scores[name][0] if complete else np.nan) for name in names},
        history_steps=sheet.timeline.points,
        **by_kind(curves),
        gradient_cosines=curves.get("cosine"),
        untrained=tuple(sheet.variants[0].staged.untrained()),
        _model=Model(stacks[0], 0) if stacks else None,
        _optimizer=Unsaved(None if tx is None else lambda: tx),
    )


def _path(sheet: Sheet, run: Run) -> Path:
    parts = {name: model_of(run).part(name) for name in ("params", "state", "opt_state")}
    layout = Layout.of(
        last := recorders.position({n: x for n, x in parts.items() if x is not None})
    )
    taken = run.history_steps < run.step
    arrays = [
        np.concatenate([sheet.table.curves[f"path{index}"][0, taken], final[None]])
        for index, final in enumerate(layout.split(last))
    ]
    place = layout.join(arrays)
    return Path(
        np.append(run.history_steps[taken], np.int32(run.step)),
        *jax.device_get((place["params"], place["velocity"])),
    )
