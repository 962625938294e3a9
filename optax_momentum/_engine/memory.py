"""Narrows a plan until what its compiled programs need fits the memory budget."""

import math
from typing import Any

from optax_momentum._engine import kernel
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.job import Job, format_bytes
from optax_momentum._engine.plan import Plan, Settled, divisor, propose
from optax_momentum._engine.programs import Programs
from optax_momentum._engine.workers import Submit
from optax_momentum._training.leaves import count_bytes

# In host memory, a wave is copied while it is repacked or saved, and Orbax may copy it again.
_HOST_COPIES = 3
# Larger waves gain nothing, unless they spare a pass over a stream or a replay after pruning.
_AMPLE_WAVE_BYTES = 2**28


def default_budget(job: Job, devices: Devices) -> float:
    """The bytes that each device may use."""
    if devices.platform == "cpu":
        return max(1e9, 125e6 * devices.cores) / devices.per_process
    inputs = (job.batches.data, job.batches.eval_batch, job.loss.consts, job.objective.point)
    return 0.8 * (devices.free_bytes() - count_bytes(inputs))


def fit(job: Job, devices: Devices, wanted: Plan, memory: float | None, submit: Submit) -> Programs:
    """The programs of the best plan that fits.

    One run at a time is the least there can be. If that is over a budget that the user set, the
    sweep is refused; if it is over the default, it goes ahead.
    """
    cpu = devices.platform == "cpu"
    budget = default_budget(job, devices) if memory is None else memory
    if cpu and memory is not None:
        budget /= devices.per_process
    budget -= 2 * count_bytes(job.batches.rows)
    row = max(count_bytes(kernel.row_shapes(job, optimizer)) for optimizer in job.optimizers)
    row *= _HOST_COPIES if cpu else 1
    plan = propose(job, devices, wanted)
    if not wanted.tile and plan.tile * plan.threads * row > budget:
        plan = narrow(plan, budget / (plan.tile * plan.threads * row))
    while True:
        programs = Programs(job, plan, devices, submit)
        # The small programs go first, so that they compile while the large one is being lowered.
        for group in range(len(job.groups)):
            programs.start(group)
        score = programs.score(job.batches.eval_batch)
        advances = [programs.advance(group, job.batches.rows) for group in range(len(job.groups))]
        training = max(_scratch(advance.result()) for advance in advances)
        scoring = _scratch(score.result())
        scratch = max(training, scoring)
        share = budget / (plan.threads * (scratch + plan.tile * row))
        if share >= 1:
            break
        if scoring > training and plan.score_tile > 1 and not wanted.score_tile:
            plan = plan._replace(score_tile=divisor(plan.tile, plan.score_tile * min(share, 0.5)))
        elif plan.tile > 1 and not wanted.tile:
            plan = narrow(plan, share)
        elif plan.threads > 1 and not wanted.threads:
            plan = plan._replace(threads=max(1, int(plan.threads * share)))
        elif memory is None:
            break
        else:
            fix = "eval_batch_size" if scoring > training else "batch_size"
            raise MemoryError(
                f"memory is {format_bytes(memory)}, but {plan.threads} tile(s) of {plan.tile} need "
                f"{format_bytes(plan.threads * (scratch + plan.tile * row))} on each device"
                f"{', mostly for scoring' if scoring > plan.tile * row + training else ''}. "
                f"Raise memory, or set a smaller {fix}."
            )
    rounds = max(1, int((budget - plan.threads * scratch) // (plan.tile * plan.threads * row)))
    if cpu and not (wanted.wave or job.request.pruning or callable(job.request.problem.data)):
        rounds = min(rounds, max(4, _AMPLE_WAVE_BYTES // (plan.tile * plan.threads * row)))
    room = rounds * plan.threads * programs.width
    programs.plan = plan._replace(wave=min(plan.wave, room))
    return programs


def narrow(plan: Settled, share: float) -> Settled:
    """`plan` with a tile of at most `share` of its width, that cuts the old one evenly."""
    widest = max(1, math.floor(plan.tile * min(share, 0.9)))
    tile = math.ceil(plan.tile / math.ceil(plan.tile / widest))
    return plan._replace(tile=tile, score_tile=divisor(tile, plan.score_tile))


def _scratch(compiled: Any) -> int:
    """The bytes that one call needs on each device, beyond its arguments."""
    stats = compiled.memory_analysis()
    return int(stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes)
