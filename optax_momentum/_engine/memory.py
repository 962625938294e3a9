"""Narrows a plan until what its compiled programs need fits the memory budget."""

import dataclasses
import pathlib

import psutil

from optax_momentum._checks import format_bytes
from optax_momentum._engine.compiled import Call, Compiled
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.plan import Plan, divisor, evenly
from optax_momentum._engine.steps import Steps
from optax_momentum._engine.workers import Submit
from optax_momentum._programs.arrays import count_bytes
from optax_momentum._programs.work import count_work

# In host memory, a wave is copied while it is repacked, and again while it is saved.
_HOST_COPIES = 3
_CGROUP = pathlib.Path("/sys/fs/cgroup/memory.max")


def host_bytes() -> int:
    """The memory that this process can still have. psutil does not know a container's limit."""
    free, limit = int(psutil.virtual_memory().available), _CGROUP.exists() and _CGROUP.read_text()
    if limit and limit.strip().isdigit():
        return min(free, int(limit) - int(psutil.Process().memory_info().rss))
    return free


def budget(devices: Devices, memory: float | None) -> float:
    """The bytes that each device may use, beyond the data that is already on it."""
    if devices.platform == "cpu":
        return (max(1e9, 125e6 * devices.cores) if memory is None else memory) / devices.per_process
    return 0.8 * devices.free_bytes() if memory is None else memory


def start(
    steps: Steps, plan: Plan, wanted: Plan, devices: Devices, room: float, submit: Submit
) -> Compiled:
    """Starts to compile `plan`, narrowed as far as shapes alone show that it must be.

    An accelerator's compiler allocates what it tunes, so it must not be shown a program too large.
    """
    first = steps.family.first
    each, scoring = _row_bytes(steps, devices), 0.0
    if plan.chunk:
        each += count_work(steps.step(first.scoring.batches.first)[1].body).each / 4
        scoring = count_work(steps.score(first.scoring.first)[1].body).each
    if not wanted.tile and (need := plan.tile * plan.seeds * plan.threads * each) > room:
        plan = narrow(plan, room / need)
    if scoring and not wanted.score_tile:
        plan = dataclasses.replace(plan, score_tile=divisor(plan.score_tile, room / 2 / scoring))
    compiled = Compiled(steps, plan, devices, submit)
    _calls(compiled)
    return compiled


def fit(
    compiled: Compiled, wanted: Plan, room: float, strict: bool, submit: Submit
) -> tuple[Compiled, int]:
    """The best plan that fits, compiled, and how many runs can then be held.

    One run at a time is the least there can be. If that is over a `strict` budget, or over all the
    memory that there is, the sweep is refused.
    """
    steps, devices = compiled.steps, compiled.devices
    batches, row = steps.family.first.scoring.batches, _row_bytes(steps, devices)
    block = 2 * count_bytes(batches.rows_like(batches.first, compiled.plan.chunk))
    while True:
        plan = compiled.plan
        scoring, training = (call.ready.result().scratch for call in _calls(compiled))
        tile = plan.seeds * (plan.tile * row + block)
        need = plan.threads * (max(training, scoring) + tile)
        if (share := room / need) >= 1:
            break
        if scoring > training and plan.score_tile > 1 and not wanted.score_tile:
            at_once = divisor(plan.tile * plan.seeds, plan.score_tile * min(share, 0.5))
            plan = dataclasses.replace(plan, score_tile=at_once)
        elif plan.tile * plan.seeds > 1 and not wanted.tile:
            plan = narrow(plan, share)
        elif plan.threads > 1 and not wanted.threads:
            plan = dataclasses.replace(plan, threads=max(1, int(plan.threads * share)))
        else:
            free = host_bytes() if devices.platform == "cpu" else room / 0.8
            if need <= free and not strict:
                break
            limit = f"memory is {format_bytes(room)}"
            raise MemoryError(
                f"{limit if strict else f'Only {format_bytes(free)} is free'}, but {plan.threads} "
                f"tile(s) of {plan.tile} need {format_bytes(need)} on each "
                f"device{', mostly for scoring' * (scoring > tile + training)}. "
                f"{'Raise memory, or set' if strict else 'Set'} a smaller "
                f"{'eval_batch_size' if scoring > training else 'batch_size'}."
            )
        compiled = Compiled(steps, plan, devices, submit)
    rounds = max(1, int((room - plan.threads * max(training, scoring)) // (plan.threads * tile)))
    return compiled, rounds * plan.threads * compiled.width


def narrow(plan: Plan, share: float) -> Plan:
    """`plan` with at most `share` of the runs in a tile, that cuts the old tile evenly."""
    widest = max(1, int(plan.tile * plan.seeds * min(share, 0.9)))
    tile, seeds = evenly(plan.tile, widest), evenly(plan.seeds, widest // plan.tile)
    at_once = divisor(tile * seeds, plan.score_tile)
    return dataclasses.replace(plan, tile=tile, seeds=seeds, score_tile=at_once)


def _row_bytes(steps: Steps, devices: Devices) -> float:
    # Across processes, a leaf reaches every host by way of a copy of it on each device.
    spare = max(map(count_bytes, steps.row.state)) * devices.count * devices.distributed
    return count_bytes(steps.row) * (1 if devices.chunked else _HOST_COPIES) + spare


def _calls(compiled: Compiled) -> tuple[Call, Call]:
    """The small programs go first, so that they compile while the large one is being lowered."""
    scoring = compiled.family.first.scoring
    compiled.begin()
    rows = scoring.batches.rows_like(scoring.batches.first, compiled.plan.chunk)
    return compiled.score(scoring.first), compiled.advance(rows)
