"""How to run a sweep, chosen from its traced program and the hardware, and never from timings."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from optax_momentum._engine import kernel
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.job import Job
from optax_momentum._programs.program import inner_jaxprs, is_among
from optax_momentum._programs.rewrites import scalars
from optax_momentum._programs.rewrites.convolution import PRIMITIVE, convolutions
from optax_momentum._training.leaves import count_bytes
from optax_momentum._training.problem import whole_number

# Work is counted in bytes moved. Each of these was fitted on the benchmark's workloads.
_PER_OPERATION = 1500  # The cost of launching any operation.
_PER_MULTIPLY = 0.5  # The cost of a multiply-add in a matrix product.
_AMPLE, _ENOUGH = 20, 5  # A tile's own work, as a multiple of the work that each tile repeats.
_CACHE_BYTES = 2**21
_SCORING_BYTES = 2**25
_LEAST_SCALAR_TILE = 512  # Below this, the extra operations cost more than they save.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How a sweep runs. `result.plan` has every field; give `sweep` only those you want to set.

    Attributes:
        tile: How many cells are computed at once on each device.
        loop: `"scan"` takes many steps in a compiled loop, and `"host"` one a call.
        convolutions: `"product"` computes them as matrix products, and `"native"` leaves them be.
        scalars: Whether a tiny model's arrays are computed one element at a time.
        score_tile: How many cells of a tile are scored at once. It divides `tile`.
        threads: How many tiles are in flight at once.
        wave: The most runs that are held in memory at once.

    `threads` and `wave` never change a result. The others change its rounding.
    """

    tile: int | None = None
    loop: Literal["scan", "host"] | None = None
    convolutions: Literal["product", "native"] | None = None
    scalars: bool | None = None
    score_tile: int | None = None
    threads: int | None = None
    wave: int | None = None

    def __post_init__(self) -> None:
        for name in ("tile", "score_tile", "threads", "wave"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(f"Plan's {name}", value, 1))
        for name, allowed in (
            ("loop", ("scan", "host")),
            ("convolutions", ("product", "native")),
            ("scalars", (True, False)),
        ):
            if (value := getattr(self, name)) not in (None, *allowed):
                raise ValueError(f"Plan's {name} must be one of {allowed}, but is {value!r}.")


class Settled(NamedTuple):
    """A `Plan` with nothing left open."""

    tile: int
    loop: str
    convolutions: str
    scalars: bool
    score_tile: int
    threads: int
    wave: int


def propose(job: Job, devices: Devices, wanted: Plan) -> Settled:
    """The fastest plan that agrees with `wanted`, if memory is no object."""
    cpu = devices.platform == "cpu"
    replaceable = list(convolutions(job.loss.jaxpr))
    products = cpu and bool(replaceable) and all(replaceable)
    products = wanted.convolutions == "product" if wanted.convolutions else products
    native = bool(list(convolutions(job.objective.gradient(job.batch, products).jaxpr)))
    cells = math.ceil(max(len(group.cells) for group in job.groups) / devices.count)
    threads = wanted.threads or (max(1, devices.cores // devices.per_process) if cpu else 1)
    if wanted.tile:
        tile = wanted.tile
    elif not cpu:  # A pruned sweep needs several tiles, or repacking would save nothing.
        tile = math.ceil(cells / (8 if job.request.pruning else 1))
    elif native:  # Under `vmap`, they become grouped convolutions, which are slower.
        tile = 1
    else:
        tile = _cpu_tile(job, products, cells, threads)
    if wanted.wave and not wanted.tile:
        tile = min(tile, max(1, wanted.wave // devices.count))
    scoring = _count_work(job.objective.scores(job.batches.eval_batch), None).each
    at_once = 1 if cpu and replaceable else _SCORING_BYTES // max(1, scoring) if cpu else tile
    return Settled(
        tile=tile,
        loop=wanted.loop or ("host" if cpu and native else "scan"),
        convolutions="product" if products else "native",
        scalars=_as_scalars(job, wanted, cpu and tile >= _LEAST_SCALAR_TILE),
        score_tile=divisor(tile, wanted.score_tile or at_once),
        threads=wanted.threads or min(threads, math.ceil(cells / tile)),
        wave=wanted.wave or job.request.runs,
    )


def divisor(number: int, most: float) -> int:
    """The largest divisor of `number` up to `most`, or 1."""
    return next((d for d in range(min(number, int(most)), 1, -1) if number % d == 0), 1)


def _as_scalars(job: Job, wanted: Plan, worthwhile: bool) -> bool:
    request, params = job.request, job.objective.point.params
    possible = (
        request.problem.data is None
        and not request.solo
        and scalars.suits(job.objective.gradient(job.batch).jaxpr)
        and all(scalars.suits(optimizer.update.jaxpr) for optimizer in job.optimizers)
    )
    if wanted.scalars and not possible:
        raise ValueError(
            "Plan's scalars=True is only for sweeps of plain arithmetic on a few numbers, with no "
            "data. Leave it out."
        )
    if wanted.scalars is None:
        return (
            possible
            and worthwhile
            and max(x.size for x in params) > 1
            and sum(x.size for x in params) <= 4
        )
    return wanted.scalars


class _Work(NamedTuple):
    operations: float
    shared: float  # Done once for a tile, however wide.
    each: float  # Done for each cell.


def _cpu_tile(job: Job, products: bool, cells: int, threads: int) -> int:
    """The narrowest tile that makes light of what each tile repeats, so that it stays in cache."""
    gradient, optimizer = job.objective.gradient(job.batch, products), job.optimizers[0]
    flags = kernel.varying(job, gradient, optimizer)
    parts = (
        _count_work(gradient, kernel.gradient_flags(gradient, flags.state)),
        _count_work(optimizer.update, kernel.update_flags(flags)),
    )
    operations, shared, each = map(sum, zip(*parts, strict=True))
    if job.batches.rows is not None:
        shared += 2 * count_bytes(job.batch)
    if shared > each * cells:  # A frozen backbone, say. XLA's own threads can share that out.
        return cells
    even = (shared + operations * _PER_OPERATION) / max(1, each)
    # Several tiles for each thread let diverged runs be packed away, if they are not too narrow.
    tile = min(_AMPLE * even, max(_ENOUGH * even, cells / (4 * threads)))
    if tile < 3:  # Without `vmap`, the program is simpler and compiles sooner.
        return 1
    tiles = math.ceil(cells / 2 ** round(math.log2(tile)) / threads) * threads
    return math.ceil(cells / tiles)


def _count_work(traced: Any, flags: Any) -> _Work:
    """With `flags` for the inputs that differ between cells, or `None` if all do."""
    return _jaxpr_work(traced.jaxpr, None if flags is None else traced.spread(*flags)[0])


def _jaxpr_work(jaxpr: Any, varying: set[Any] | None) -> _Work:
    operations = shared = each = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        varies = varying is None or any(is_among(var, varying) for var in equation.invars)
        work = 0.0
        for inner in inner_jaxprs(equation):
            repeats, body = equation.params.get("length", 1), _jaxpr_work(inner, None)
            operations, work = operations + repeats * body.operations, work + repeats * body.each
        if not work:
            operations += 1
            work = count_bytes([v.aval for v in equation.outvars if hasattr(v.aval, "shape")])
        if name in ("dot_general", PRIMITIVE):
            work += _PER_MULTIPLY * _count_multiplies(equation)
            for var in equation.invars:
                if varying is None or is_among(var, varying):
                    work += count_bytes(var.aval)
                else:  # A shared matrix is repacked for each tile, slowly if it is out of cache.
                    size = count_bytes(var.aval)
                    shared += size * (4 if size > _CACHE_BYTES else 1)
        each, shared = (each + work, shared) if varies else (each, shared + work)
    return _Work(operations, shared, each)


def _count_multiplies(equation: Any) -> int:
    (left, right), out = (var.aval for var in equation.invars), equation.outvars[0].aval
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == PRIMITIVE:
        return int(out.size * right.size // max(1, right.shape[numbers.rhs_spec[0]]))
    return int(out.size * math.prod(left.shape[axis] for axis in numbers[0][0]))
