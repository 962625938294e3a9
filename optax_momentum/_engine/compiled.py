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

_INT, _SEED = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.uint32)
_POINT_BYTES = 2**18  # For the points that one call passes, which it must clear first.

# LLVM's level 3 takes twice as long to compile these programs, and they run no faster for it. XLA
# leaves half of a 512-bit register unused unless it is told, and narrower CPUs ignore the width.
_CPU_OPTIONS = {"xla_backend_optimization_level": 2, "xla_cpu_prefer_vector_width": 512}
# Most of what a quick plan saves is from XLA's older way to emit loops, which later versions lack.
_HAS_OLDER_LOOPS = jax.__version_info__ < (0, 11)
_QUICK_OPTIONS = {"xla_backend_optimization_level": 1} | (
    {"xla_cpu_use_fusion_emitters": False} if _HAS_OLDER_LOOPS else {}
)
# This spares a tiny model's loop a copy of each scalar at each step. Later versions do so unasked.
_SCALAR_OPTIONS = (
    {"xla_cpu_copy_insertion_use_region_analysis": True} if jax.__version_info__ < (0, 11) else {}
)


class Ready(NamedTuple):
    """A compiled program, and the bytes that it needs on each device beyond its arguments."""

    run: jax.stages.Compiled
    scratch: float


class Call(NamedTuple):
    """A program that may still be compiling, and the constants that it takes."""

    ready: Future[Ready]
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
        self._calls: dict[Hashable, Call] = {}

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
        if (known := (merged.program, signature(rows), self.steps.sharing)) in self._calls:
            return self._calls[known]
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
        whole = [merged.shared, batches.data, kernel.Span((_INT,) * 4, table, table)]
        local = [shapes(self.steps.row, (self.width,)), self._local(merged, rows)]
        function = functools.partial(kernel.advance, step, form)
        call = self._compile(merged, form, function, local, whole, plan.tile * plan.seeds)
        return self._calls.setdefault(known, call)

    def span_steps(self, rows: PyTree) -> int:
        """The most steps in one call."""
        batches = self.family.first.scoring.batches
        if self.plan.chunk or self.plan.loop == "host":
            return self.plan.chunk or 1
        return batches.capacity(batches.batch_like(rows), 1)

    def score(self, batch: PyTree) -> Call:
        (merged, program), at_once = self.steps.score(batch), self.plan.score_tile
        if (known := merged.program) not in self._calls:
            function = functools.partial(kernel.score, program, at_once)
            local = [shapes(self.steps.row.state, (self.width,)), self._local(merged, None)]
            whole = [merged.shared, batch, _INT]
            self._calls[known] = self._compile(merged, at_once, function, local, whole, at_once)
        return self._calls[known]

    def _local(self, merged: Merged, given: PyTree) -> kernel.Local:
        own = shapes(merged.program.inputs[1:3], (self.width,))
        return kernel.Local(kernel.Own(*own), *shapes((_SEED, given), (self.lanes,)))

    def _compile(
        self,
        merged: Merged,
        static: Hashable,
        function: functools.partial[Any],
        local: list[PyTree],
        whole: list[PyTree],
        at_once: int = 0,
    ) -> Call:
        """A program is reused only where its equations, its constants and its shapes are equal.

        Args:
            function: One of the kernel's, with the program that it runs as its first argument.
            local, whole: Its arguments that are spread over the devices, and those that are not.
            at_once: How many runs it computes at once, if it is worth laying out for them.
        """
        devices, plan, trains = self.devices, self.plan, function.func is kernel.advance
        args = (*shapes(local, (), devices.rows), *shapes(whole, (), devices.whole))

        def start() -> Future[Ready]:
            is_cpu = devices.platform == "cpu"
            laid_out = is_cpu and rewrites.is_large(function.args[0], at_once)
            options = _cpu_options(plan, devices.cores, laid_out) if is_cpu else {}
            older = plan.quick and _HAS_OLDER_LOOPS
            tiled = functools.partial(rewrites.for_a_tile, function, older_loops=older)
            on_each = devices.on_each(tiled if laid_out else function, len(local), len(whole))
            jitted = jax.jit(on_each, out_shardings=devices.rows, donate_argnums=(0,) * trains)
            return self._submit(_make_ready, jitted.trace(*args).lower(), options)

        how = (self.steps.options, plan.quick, plan.scalars, plan.split, *devices.all, settings())
        return Call(
            remembered((function.func, merged.key, static, signature(args), how), start), merged
        )


def _cpu_options(plan: Plan, cores: int, laid_out: bool) -> dict[str, Any]:
    options: dict[str, Any] = _CPU_OPTIONS | {"xla_cpu_parallel_codegen_split_count": cores}
    options |= _SCALAR_OPTIONS if plan.scalars else {}
    options |= _QUICK_OPTIONS if plan.quick else {}
    skipped = [] if plan.split else ["cpu-parallel-task-assigner"]
    skipped += rewrites.HARMFUL_PASSES if laid_out else []
    return options | ({"xla_disable_hlo_passes": ",".join(skipped)} if skipped else {})


def _make_ready(lowered: jax.stages.Lowered, options: dict[str, Any]) -> Ready:
    compiled = lowered.compile(options)
    if (sizes := compiled.memory_analysis()) is None:  # Not all devices say.
        return Ready(compiled, 0)
    fresh = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Ready(compiled, float(sizes.temp_size_in_bytes + fresh))
