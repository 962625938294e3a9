"""The kernel's functions, compiled for one family, plan and set of devices."""

import functools
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_momentum._cells.families import Family
from optax_momentum._engine import kernel
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.plan import Plan
from optax_momentum._engine.steps import Steps
from optax_momentum._engine.workers import Submit, settings
from optax_momentum._programs import rewrites
from optax_momentum._programs.arrays import PyTree, count_bytes, shapes, signature
from optax_momentum._programs.cache import remembered
from optax_momentum._programs.merge import Merged
from optax_momentum._programs.program import Program

_INT, _SEED = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.uint32)
_POINT_BYTES = 2**18  # For the points that one call passes, which it must clear first.

# LLVM's level 3 takes twice as long to compile these programs, and they run no faster for it.
_CPU_OPTIONS = {"xla_backend_optimization_level": 2}
# XLA's older way to emit loops, which later versions lack.
_QUICK_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# This spares a tiny model's loop a copy of each scalar at each step. Later versions do so unasked.
_SCALAR_OPTIONS = (
    {"xla_cpu_copy_insertion_use_region_analysis": True} if jax.__version_info__ < (0, 11) else {}
)


class Call(NamedTuple):
    """A program that may still be compiling, and the constants that it takes."""

    compiled: "Future[jax.stages.Compiled]"
    merged: Merged


class Compiled:
    """Lowers in the caller's thread, under its settings, and compiles in the background.

    Attributes:
        lanes, width: Of the tiles of all devices together.
        room: The most steps in a block.
        points: The most points of the curves that one call can pass.
    """

    def __init__(self, steps: Steps, plan: Plan, devices: Devices, submit: Submit) -> None:
        self.steps, self.plan, self.devices, self._submit = steps, plan, devices, submit
        self.family: Family = steps.family
        self.lanes = plan.seeds * devices.count
        self.width = self.lanes * plan.tile
        fitting = _POINT_BYTES // max(1, plan.seeds * plan.tile * count_bytes(steps.curves))
        self.points = plan.chunk or (1 if plan.loop == "host" else min(1024, max(4, fitting)))
        self._options: dict[str, Any] = {}
        if devices.platform == "cpu":
            self._options = _CPU_OPTIONS | (_SCALAR_OPTIONS if plan.scalars else {})
            self._options |= _QUICK_OPTIONS if plan.quick else {}

    def begin(self) -> Call:
        merged, sums = self.family.begin(), self.steps.row.sums
        function = functools.partial(kernel.begin, merged.program, self.plan.tile, sums)
        local = self._local(merged, self.family.first.routine.origins.shapes)
        static = (self.plan.tile, signature(sums))
        return self._compile(merged, static, function, [local], [merged.shared])

    def advance(self, rows: PyTree) -> Call:
        """For a block with `rows` of these shapes."""
        plan, batches = self.plan, self.family.first.scoring.batches
        merged, step = self.steps.step(batches.batch_like(rows))
        form = kernel.Form(
            lanes=plan.seeds,
            cells=plan.tile,
            loop=plan.loop,
            chunk=plan.chunk,
            scalars=plan.scalars,
            sharing=self.steps.sharing,
            watched=self.family.first.watched,
            points=self.points,
        )
        table = shapes(_INT, (self.span_steps(rows) + 1,))
        whole = [merged.shared, batches.data, kernel.Span(shapes(_INT, (4,)), table, table)]
        local = [shapes(self.steps.row, (self.width,)), self._local(merged, rows)]
        function = functools.partial(kernel.advance, step, form)
        static, laid_out = (form, self.steps.options), self._lays_out(step, plan.tile * plan.seeds)
        return self._compile(merged, static, function, local, whole, laid_out, donate=True)

    def span_steps(self, rows: PyTree) -> int:
        """The most steps in one call."""
        batches = self.family.first.scoring.batches
        if self.plan.chunk or self.plan.loop == "host":
            return self.plan.chunk or 1
        return batches.capacity(batches.batch_like(rows), 1)

    def score(self, batch: PyTree) -> Call:
        merged, program = self.steps.score(batch)
        function = functools.partial(kernel.score, program, self.plan.score_tile)
        local = [shapes(self.steps.row.state, (self.width,)), self._local(merged, None)]
        static = (self.plan.score_tile, self.steps.options)
        whole, laid_out = (
            [merged.shared, batch, _INT],
            self._lays_out(program, self.plan.score_tile),
        )
        return self._compile(merged, static, function, local, whole, laid_out)

    def _lays_out(self, program: Program, runs: int) -> bool:
        return self.steps.rewritten and rewrites.is_large(program, runs)

    def _local(self, merged: Merged, given: PyTree) -> kernel.Local:
        own = shapes(merged.program.inputs[1:3], (self.width,))
        return kernel.Local(kernel.Own(*own), *shapes((_SEED, given), (self.lanes,)))

    def _compile(
        self,
        merged: Merged,
        static: Hashable,
        function: Any,
        local: list[PyTree],
        whole: list[PyTree],
        laid_out: bool = False,
        donate: bool = False,
    ) -> Call:
        """A program is reused only where its equations, its constants and its shapes are equal."""
        devices, options = self.devices, self._options
        if laid_out:
            options = options | rewrites.TILE_OPTIONS
        args = (*shapes(local, (), devices.rows), *shapes(whole, (), devices.whole))

        def start() -> "Future[jax.stages.Compiled]":
            tiled = functools.partial(rewrites.for_a_tile, function) if laid_out else function
            on_each = devices.on_each(tiled, len(local), len(whole))
            jitted = jax.jit(
                on_each, out_shardings=devices.rows, donate_argnums=0 if donate else ()
            )
            return self._submit(jitted.trace(*args).lower().compile, dict(options))

        key = (
            function.func,
            merged.key,
            static,
            signature(args),
            *devices.all,
            *options,
            settings(),
        )
        return Call(remembered(key, start), merged)
