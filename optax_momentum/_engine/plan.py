"""How to run a sweep, chosen from its traced program and the hardware, and never from timings."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from optax_momentum._checks import whole_number
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.steps import Steps, varying
from optax_momentum._programs.arrays import count_bytes
from optax_momentum._programs.program import Program, walk
from optax_momentum._programs.rewrites import scalars
from optax_momentum._programs.work import Work, count_scattered, count_work

_OPEN: Any = None

# Work is counted in bytes moved. The CPU's figures were fitted on the benchmark's workloads.
_PER_OPERATION = 1500  # The cost of launching any operation.
_AMPLE, _ENOUGH = 20, 5  # A tile's own work, as a multiple of the work that each tile repeats.
_LEAST_STEP = 2**21  # A tile's work in one step, for the host's cost of each call to be light.
_SCORING_BYTES = 2**25
_LEAST_SCALAR_TILE = 512  # Below this, the extra operations cost more than they save.
# Compiling quickly takes a sixth of the time for each equation, but does not share out equal ones.
# Its time for one equation is what the slower code loses over so much work.
_QUICKER, _PER_COMPILED = 6, 8 * 10**8
_PER_SCATTERED = 2 * 10**5  # That code launches several operations for each row that it scatters.
_CONVOLUTION = "conv_general_dilated"  # Under `vmap` it has groups, and then no fast kernel on CPU.
# An accelerator moves about 10 MB in the few microseconds that a launch takes.
_PER_LAUNCH = 10**7
_CHUNK, _CHUNK_BYTES = 32, 5 * 10**11  # The latter is about a quarter of a second.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How a sweep runs. `result.plan` has every field; give `sweep` only those you want to set.

    Attributes:
        tile: How many cells are computed at once on each device.
        seeds: On how many seeds at once.
        chunk: How many steps each compiled call takes, in a loop of fixed length that never waits
            for the host. With 0, a call takes any number of steps, and stops once all diverge.
        loop: Without chunks, `"scan"` takes many steps a call, and `"host"` one.
        convolutions: `"product"` computes them as matrix products, `"native"` leaves that to XLA,
            and `"auto"` chooses for each.
        scalars: Whether a tiny model's arrays are computed one element at a time.
        quick: Whether to compile for a CPU sooner, to slower code. Up to JAX 0.10, that halves
            the time.
        split: Whether XLA may split one loop over a CPU's cores. That only gets in the way where
            each core has tiles of its own.
        score_tile: How many runs of a tile are scored at once. It divides their number.
        threads: How many tiles are in flight at once.
        wave: The most runs that are held in memory at once.

    `threads` and `wave` never change a result. The others change its rounding.

    Examples:
        >>> problem = om.Problem(lambda theta: theta**2, 1.0)
        >>> grid = {"learning_rate": [0.1, 0.2]}
        >>> om.sweep(problem, grid, steps=10, plan=om.Plan(chunk=5)).plan.chunk
        5
    """

    tile: int = _OPEN
    seeds: int = _OPEN
    chunk: int = _OPEN
    loop: Literal["scan", "host"] = _OPEN
    convolutions: Literal["auto", "product", "native"] = _OPEN
    scalars: bool = _OPEN
    quick: bool = _OPEN
    split: bool = _OPEN
    score_tile: int = _OPEN
    threads: int = _OPEN
    wave: int = _OPEN

    def __post_init__(self) -> None:
        for name in ("tile", "seeds", "chunk", "score_tile", "threads", "wave"):
            if (value := getattr(self, name)) is not None:
                number = whole_number(f"Plan's {name}", value, int(name != "chunk"))
                object.__setattr__(self, name, number)
        for name, allowed in (
            ("loop", ("scan", "host")),
            ("convolutions", ("auto", "product", "native")),
            *((name, (True, False)) for name in ("scalars", "quick", "split")),
        ):
            if (value := getattr(self, name)) not in (None, *allowed):
                raise ValueError(f"Plan's {name} must be one of {allowed}, but is {value!r}.")
        if self.chunk and self.loop == "host":
            raise ValueError("Plan's loop='host' takes one step a call. Leave out chunk or loop.")


def wants_chunks(plan: Plan) -> bool | None:
    """`None` if it leaves that to the platform."""
    return False if plan.loop == "host" else None if plan.chunk is None else bool(plan.chunk)


def filled(plan: Plan, other: Plan) -> Plan:
    """`plan`, with what it leaves open taken from `other`."""
    given = {name: value for name, value in vars(plan).items() if value is not None}
    return dataclasses.replace(other, **given)


class Demand(NamedTuple):
    """What a family is to run: cells on seeds for so many steps, stopping every `stride`."""

    cells: int
    seeds: int
    steps: int
    stride: int


def propose(steps: Steps, demand: Demand, devices: Devices, wanted: Plan) -> Plan:
    """The fastest plan that agrees with `wanted`, if memory is no object."""
    first, chunked = steps.family.first, devices.chunked
    batches = first.scoring.batches
    step = steps.step(batches.first)[1]
    work = count_work(step.body, varying(step, steps.sharing))
    if batches.source.batched:
        work = work._replace(shared=work.shared + 2 * count_bytes(batches.first))
    # The runs of a wave read one stream, and so are on one seed.
    streamed = batches.streamed or first.scoring.streamed
    seeds = 1 if streamed else demand.seeds
    cells = math.ceil(demand.cells / math.ceil(devices.count / seeds))
    seeds = math.ceil(seeds / devices.count)
    cores = max(1, devices.cores // devices.per_process)
    threads = 1 if chunked else wanted.threads or cores
    if chunked:
        tile, lanes = _fill_device(work, cells, seeds)
    elif step.uses(_CONVOLUTION):
        tile, lanes = 1, 1
    else:
        tile, lanes = _fit_cache(work, cells, seeds, threads)
    if wanted.wave:
        tile = min(tile, max(1, wanted.wave // devices.count))
        lanes = min(lanes, max(1, wanted.wave // devices.count // tile))
    # A tile that is given fixes the rounding, whatever the number of cells, seeds and steps.
    is_free = not (chunked or wanted.tile)
    lanes = 1 if streamed else wanted.seeds or (1 if wanted.tile else lanes)
    tile = wanted.tile or tile
    scores = steps.score(first.scoring.first)[1]
    fitting = (
        1 if scores.uses(_CONVOLUTION) else _SCORING_BYTES // max(1, count_work(scores.body).each)
    )
    at_once = tile * lanes if chunked else fitting
    tiles = math.ceil(cells / tile) * math.ceil(seeds / lanes)
    most = max(1, min(_CHUNK, int(_CHUNK_BYTES // (work.shared + tile * lanes * work.each + 1))))
    slowed = work.each + work.shared / tile + _PER_SCATTERED * count_scattered(step.body)
    is_short = demand.cells * demand.seeds * demand.steps * slowed < _quick_saving(step)
    return Plan(
        tile=tile,
        seeds=lanes,
        # Of equal lengths that make up a stride, so that little of a tail is thrown away.
        chunk=wanted.chunk or chunked * math.ceil(demand.stride / math.ceil(demand.stride / most)),
        loop=wanted.loop or "scan",
        convolutions=wanted.convolutions or "auto",
        scalars=_as_scalars(steps, wanted, not chunked and tile >= _LEAST_SCALAR_TILE),
        quick=is_short and is_free if wanted.quick is None else wanted.quick,
        split=tiles < cores and is_free if wanted.split is None else wanted.split,
        score_tile=divisor(tile * lanes, wanted.score_tile or at_once),
        threads=threads if wanted.threads else min(threads, tiles),
        wave=wanted.wave or demand.cells * demand.seeds,
    )


def divisor(number: int, most: float) -> int:
    """The largest divisor of `number` up to `most`, or 1."""
    return next((d for d in range(min(number, int(most)), 1, -1) if number % d == 0), 1)


def evenly(count: int, most: float, multiple: int = 1) -> int:
    """The size of equal parts of `count`, of about `most` each and a multiple in number."""
    return math.ceil(count / (math.ceil(count / max(1, most) / multiple) * multiple))


def _quick_saving(step: Program) -> float:
    """The most work for which it pays to compile quickly."""
    kinds = [(e.name, *(getattr(v.aval, "shape", ()) for v in e.invars)) for e in walk(step.body)]
    return _PER_COMPILED * (_QUICKER * len(set(kinds)) - len(kinds))


def _fit_cache(work: Work, cells: int, seeds: int, threads: int) -> tuple[int, int]:
    """The narrowest tile that makes light of what each tile repeats, so that it stays in cache."""
    if work.shared > work.each * cells:  # A frozen backbone, say. XLA's threads can share that out.
        return cells, 1
    launches = work.operations * _PER_OPERATION
    even = (work.shared + launches) / max(1, work.each)
    # Several tiles for each thread let diverged runs be packed away, if they are not too narrow.
    ample = max(_AMPLE * even, _LEAST_STEP / max(1, work.each))
    tile = min(ample, max(_ENOUGH * even, cells * seeds / (4 * threads)))
    if tile < 3:  # Without `vmap`, the program is simpler and compiles sooner.
        return 1, 1
    if tile < 2 * cells or seeds == 1:
        return evenly(cells, 2 ** round(math.log2(tile)), threads if seeds == 1 else 1), 1
    return cells, evenly(seeds, tile // cells, threads)


def _fill_device(work: Work, cells: int, seeds: int) -> tuple[int, int]:
    """One tile, unless that would fill the device several times over.

    Then up to eight, which cost little more, and let diverged and pruned runs be packed away.
    """
    full = _ENOUGH * (work.shared + work.operations * _PER_LAUNCH) / max(1, work.each)
    width = max(full, cells * seeds / 8)
    return (evenly(cells, width), 1) if width < cells else (cells, evenly(seeds, width // cells))


def _as_scalars(steps: Steps, wanted: Plan, worthwhile: bool) -> bool:
    first = steps.family.first
    watched = [
        x.size for x, is_watched in zip(steps.row.state, first.watched, strict=True) if is_watched
    ]
    possible = first.staged.source.data is None and scalars.suits(steps.step(None)[1])
    if wanted.scalars and not possible:
        raise ValueError(
            "Plan's scalars=True is only for sweeps of plain arithmetic on a few numbers, with no "
            "data. Leave it out."
        )
    if wanted.scalars is None:
        return possible and worthwhile and max(watched, default=0) > 1 and sum(watched) <= 4
    return wanted.scalars
