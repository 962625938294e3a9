"""What the driver is asked to do: the request as plain data, and the request traced."""

import dataclasses
from typing import Literal

import jax
import numpy as np
import psutil

from optax_momentum._cells.grid import RESERVED, Cells
from optax_momentum._results.run import Run, model_of
from optax_momentum._rule import sgd_momentum
from optax_momentum._search.pruning import Pruning
from optax_momentum._training.batches import Batches
from optax_momentum._training.leaves import Arrays, count_bytes, shapes, signature
from optax_momentum._training.objective import Objective, Point, starting_model
from optax_momentum._training.optimizer import Factory, Optimizer
from optax_momentum._training.problem import Problem

Mode = Literal["min", "max"]

DEFAULT_POINTS = 100
_HISTORY_BYTES = 64 * 10**6
_TABLE_BYTES = 100  # For each run: its status, counts and indices, and copies on the way out.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """The checked arguments of `sweep` or `train`.

    `solo` is for `train`: its one run is stopped and kept at the very step where it diverges.
    """

    problem: Problem
    cells: Cells
    optimizer: Factory
    steps: int
    seeds: tuple[int, ...]
    history: int | None
    eval_history: bool | int
    metric: str = "loss"
    mode: Mode = "min"
    keep: Literal["best", "all"] = "best"
    pruning: Pruning | None = None
    solo: bool = False
    start: Run | None = None
    path: bool = False
    zigzag: bool = False

    @property
    def default_optimizer(self) -> bool:
        return self.optimizer is sgd_momentum

    @property
    def runs(self) -> int:
        return self.cells.size * len(self.seeds)


class Job:
    """A request with every user's function traced, so that its errors come before any training.

    Attributes:
        first_step, last_step: The step counts at which runs begin and end.
        points: The steps at which curves are recorded.
        first_scored: The index of the first point at which runs are scored too.
        capacity: The length of a curve's buffer. It does not follow `steps`, so that programs can
            be reused.
        observed: What a step adds to each curve.
        fixed: For each seed that has begun, the arrays among its parameters that are not trained.
    """

    def __init__(self, request: Request) -> None:
        _check_room(request, _TABLE_BYTES, {})
        self.request, problem, start = request, request.problem, request.start
        if (
            callable(problem.data)
            and problem.eval_data is None
            and (request.eval_history or request.pruning)
        ):
            raise ValueError(
                "With a stream as data, eval_history and prune need the problem's eval_data. "
                "Otherwise each score would read the whole stream again."
            )
        self.first_step = start.step if start else 0
        self.last_step = self.first_step + request.steps
        seed = request.seeds[-1]  # The driver begins with the last.
        self.batches = Batches(problem, self.last_step, seed)
        self.objective = Objective(problem, *starting_model(problem, seed))
        self.batch = self.batches.batch_like(self.batches.rows)
        self.loss = self.objective.loss(self.batch)
        self.score_names = self._name_scores()
        loss = shapes(self.loss.outputs[0])
        self.groups = request.cells.groups(request.default_optimizer)
        self.optimizers = [
            Optimizer(request.optimizer, group.static, group.traced, self.objective, loss)
            for group in self.groups
        ]
        params, opt_state = self.objective.point.params, shapes(self.optimizers[0].init.outputs)
        self.observed = {"loss": loss}
        if request.zigzag:
            self.observed["cosine"] = jax.ShapeDtypeStruct((), np.float32)
        if request.path:
            self.observed |= {f"path{i}": x for i, x in enumerate([*params, *opt_state])}
        self._choose_points()
        self.fixed: dict[int, Arrays] = {}
        self._resumed = self._resume(start) if start else None

    def start(self, seed: int) -> tuple[Point, Arrays | None]:
        """Where `seed`'s runs begin, and the optimizer's state if it is not a fresh one."""
        point, opt_state = self._resumed or (self.objective.start(seed), None)
        self.fixed[seed] = point.fixed
        return point, opt_state

    def _name_scores(self) -> list[str]:
        request = self.request
        others = [n for n in self.objective.scores(self.batches.eval_batch).outputs if n != "loss"]
        curves = [f"eval_{name}" for name in ["loss", *others] if request.eval_history]
        for name in [*others, *curves]:
            if name in (*RESERVED, *request.cells.axes) or (name in others and name in curves):
                raise ValueError(
                    f"The result would use the name {name!r} twice. Rename the axis or the score "
                    "from evaluate."
                )
        if request.metric not in ["loss", *others]:
            raise ValueError(
                f"metric is {request.metric!r}, but the scores are {['loss', *others]}. "
                "Choose one of those, or return it from the problem's evaluate."
            )
        return ["loss", *others]

    def _choose_points(self) -> None:
        request, history = self.request, self.request.history
        point_bytes = count_bytes(self.observed) + bool(request.eval_history) * 8 * len(
            self.score_names
        )
        if history is None:
            history = min(DEFAULT_POINTS, _HISTORY_BYTES // (request.runs * point_bytes))
        if not history:
            if request.eval_history or request.path or request.zigzag:
                raise ValueError(
                    "eval_history, path and zigzag are recorded at the history's points, and there "
                    "are none. Pass a history of at least 1."
                )
            self.observed = {}
        self.capacity = min(history, max(request.steps, DEFAULT_POINTS))
        count = min(history, request.steps)
        model = count_bytes(self.objective.point) + max(
            count_bytes(optimizer.init.outputs) for optimizer in self.optimizers
        )
        _check_room(
            request,
            _TABLE_BYTES + 16 * len(self.score_names),
            {
                "lower history": count * point_bytes,
                "leave out keep='all'": model * (request.keep == "all" and not request.solo),
            },
        )
        backwards = np.linspace(self.last_step - 1, self.first_step, count)
        self.points = np.round(backwards[::-1]).astype(np.int32)
        scored = count if request.eval_history is True else request.eval_history
        self.first_scored = max(0, count - scored)

    def _resume(self, run: Run) -> tuple[Point, Arrays]:
        model, objective, optimizer = model_of(run), self.objective, self.optimizers[0]
        for name, tree, layout, fix in (
            ("params", model.params, objective.params, "problem"),
            ("state", model.state, objective.state, "problem"),
            ("opt_state", model.opt_state, optimizer.layout, "kind of optimizer"),
        ):
            if jax.tree.structure(tree) != layout.tree:
                raise ValueError(
                    f"start.{name} has the tree {jax.tree.structure(tree)}, but this call needs "
                    f"{layout.tree}. Carry on with the {fix} that the run was trained with."
                )
        point = objective.flatten(model.params, model.state)._replace(params=model.masters)
        opt_state = optimizer.layout.split(model.opt_state)[1]
        if signature((point, opt_state)) != signature((objective.point, optimizer.init.outputs)):
            raise ValueError(
                "start's arrays have other shapes or dtypes than this problem's. Carry on with the "
                "problem and the optimizer that the run was trained with."
            )
        return point, opt_state


def format_bytes(count: float) -> str:
    power = min(5, int(np.log10(max(count, 1)) // 3))
    return f"{count / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"


def _check_room(request: Request, table_bytes: int, extras: dict[str, int]) -> None:
    size, free = (
        request.runs * (table_bytes + sum(extras.values())),
        psutil.virtual_memory().available,
    )
    if size > free:
        fixes = [
            f"{fix} ({format_bytes(request.runs * each)})" for fix, each in extras.items() if each
        ]
        raise MemoryError(
            f"The result of {request.runs:,} runs would take {format_bytes(size)}, but only "
            f"{format_bytes(free)} is free. To shrink it, "
            f"{', or '.join([*fixes, 'use fewer cells or seeds'])}."
        )
