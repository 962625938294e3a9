"""The kernel's functions, compiled for one job, plan and set of devices."""

import collections
import functools
import hashlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from optax_momentum._engine import kernel
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.job import Job
from optax_momentum._engine.plan import Settled
from optax_momentum._engine.workers import Submit
from optax_momentum._programs.program import Traced
from optax_momentum._training.leaves import Arrays, shapes, signature
from optax_momentum._training.problem import PyTree

_INT, _SEED = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.uint32)

# LLVM's level 3 takes twice as long to compile these programs, and they run no faster for it.
_CPU_OPTIONS = {"xla_backend_optimization_level": 2}
# This spares a tiny model's loop a copy of each scalar at each step. Later versions do so unasked.
_SCALAR_OPTIONS = (
    {"xla_cpu_copy_insertion_use_region_analysis": True} if jax.__version_info__ < (0, 11) else {}
)

_MOST_CACHED = 64
_cache: collections.OrderedDict[Any, jax.stages.Compiled] = collections.OrderedDict()


class Programs:
    """Lowers in the caller's thread, under its settings, and compiles in the background.

    Each program is called as `program(rows, whole)`; see `Devices.on_each`.
    """

    def __init__(self, job: Job, plan: Settled, devices: Devices, submit: Submit) -> None:
        self.job, self.plan, self.devices, self._submit = job, plan, devices, submit
        self.width = plan.tile * devices.count
        self._options = {}
        if devices.platform == "cpu":
            self._options = _CPU_OPTIONS | (_SCALAR_OPTIONS if plan.scalars else {})
        self._made: dict[Any, Future[jax.stages.Compiled]] = {}

    def gradient(self, rows: PyTree) -> Traced:
        batch = self.job.batches.batch_like(rows)
        return self.job.objective.gradient(batch, self.plan.convolutions == "product")

    def start(self, group: int) -> "Future[jax.stages.Compiled]":
        job, optimizer = self.job, self.job.optimizers[group]
        row = kernel.row_shapes(job, optimizer)
        whole = (
            optimizer.init.consts,
            job.objective.point,
            row.opt_state if job.request.start else None,
        )
        function = functools.partial(kernel.start, job, optimizer)
        return self._compile(("start", group), function, (row.hyper, row.age), whole)

    def advance(self, group: int, rows: PyTree) -> "Future[jax.stages.Compiled]":
        key = ("advance", group, signature(rows))
        return self._made.get(key) or self._compile(
            key, *self.advance_spec(group, rows), donate=True
        )

    def advance_spec(self, group: int, rows: PyTree) -> tuple[Callable[..., Any], PyTree, PyTree]:
        """The function that advances a tile, the shapes of one row, and its other arguments."""
        job, optimizer, gradient = self.job, self.job.optimizers[group], self.gradient(rows)
        shared = kernel.Shared(
            gradient.consts,
            optimizer.update.consts,
            job.objective.point.fixed,
            job.batches.data,
            _SEED,
            jax.ShapeDtypeStruct((job.capacity + 2,), np.int32),
        )
        return (
            functools.partial(
                kernel.advance,
                job,
                gradient,
                optimizer,
                self.plan.loop == "scan",
                self.plan.scalars,
            ),
            kernel.row_shapes(job, optimizer),
            (shared, rows, jax.ShapeDtypeStruct((len(kernel.Span._fields),), np.int32)),
        )

    def score(self, batch: PyTree) -> "Future[jax.stages.Compiled]":
        scores, point = self.job.objective.scores(batch), self.job.objective.point
        return self._compile(
            ("score", signature(batch)),
            functools.partial(kernel.score, scores, self.plan.score_tile),
            (point.params, point.state),
            (scores.consts, point.fixed, batch, _SEED, _INT),
        )

    def score_consts(self, batch: PyTree) -> Arrays:
        return self.devices.share_once(self.job.objective.scores(batch).consts)

    def _compile(
        self,
        name: Any,
        function: Callable[..., Any],
        row: PyTree,
        whole: PyTree,
        donate: bool = False,
    ) -> "Future[jax.stages.Compiled]":
        if name not in self._made:
            devices = self.devices
            lowered = jax.jit(
                devices.on_each(function),
                out_shardings=devices.rows,
                donate_argnums=0 if donate else (),
                keep_unused=True,  # Or one text could stand for programs that read other arguments.
            ).lower(shapes(row, (self.width,), devices.rows), shapes(whole, (), devices.whole))
            self._made[name] = self._submit(_executable, lowered, devices, self._options)
        return self._made[name]


def _executable(
    lowered: jax.stages.Lowered, devices: Devices, options: dict[str, Any]
) -> jax.stages.Compiled:
    """Compiles `lowered`, unless the very same program has been compiled before."""
    text = lowered.as_text()
    key = (
        hashlib.sha256(text.encode()).digest(),
        lowered.in_tree,
        lowered.out_tree,
        *devices.all,
        *options,
    )
    compiled = _cache.pop(key, None) or lowered.compile(dict(options))
    if "callback" not in text:  # The text does not say which Python function a callback calls.
        _cache[key] = compiled
    while len(_cache) > _MOST_CACHED:
        _cache.popitem(last=False)
    return compiled
