"""The one loop behind `train`, `sweep` and `tune`.

Runs advance in waves that fit the memory budget. A wave moves in segments of steps, and between
segments come repacking, scoring and checkpoints. A clock picks only the length of a segment, which
changes no result.
"""

import dataclasses
import math
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from optax_momentum._engine.devices import Devices
from optax_momentum._engine.job import Job
from optax_momentum._engine.memory import fit
from optax_momentum._engine.plan import Plan
from optax_momentum._engine.programs import Programs
from optax_momentum._engine.table import (
    COMPLETE,
    DIVERGED,
    PRUNED,
    RUNNING,
    Stack,
    Table,
)
from optax_momentum._engine.wave import Wave
from optax_momentum._engine.workers import Submit, workers
from optax_momentum._search.ranking import standing, winner
from optax_momentum._store.checkpoint import Checkpoint
from optax_momentum._store.identity import check_processes_agree

_CALL_SECONDS = 0.4  # A compiled call cannot be interrupted, so this bounds the wait after Ctrl-C.


class Outcome(NamedTuple):
    table: Table
    plan: Plan
    hardware: str
    notes: list[str]
    start_scores: list[float]


def drive(
    job: Job,
    devices: Devices,
    *,
    plan: Plan | None = None,
    memory: float | None = None,
    checkpoint: Checkpoint | None = None,
    progress: bool | None = None,
) -> Outcome:
    """Runs every cell of `job` on every seed."""
    wanted = plan or Plan()
    if devices.distributed:
        check_processes_agree(job, devices)
    if checkpoint is None:
        return _run(job, devices, Table.blank(job), wanted, memory, None, progress, [])
    table, wanted, notes = checkpoint.open(job, devices, wanted)
    try:
        return _run(job, devices, table, wanted, memory, checkpoint, progress, notes)
    except Exception:
        checkpoint.release_if_empty()
        raise


def _run(
    job: Job,
    devices: Devices,
    table: Table,
    wanted: Plan,
    memory: float | None,
    checkpoint: Checkpoint | None,
    progress: bool | None,
    notes: list[str],
) -> Outcome:
    with workers(devices.cores) as compile_later, _bar(job, devices, progress) as bar:
        while True:
            programs = None
            try:
                programs = fit(job, devices, wanted, memory, compile_later)
                with workers(programs.plan.threads) as submit:
                    driver = _Driver(programs, submit, table, checkpoint, bar)
                    driver.run()
                    starts = [] if job.request.solo else driver.start_scores()
                return Outcome(table, Plan(**programs.plan._asdict()), str(devices), notes, starts)
            except jax.errors.JaxRuntimeError as error:
                # The table holds only what is finished or parked, so the lost wave just runs again.
                wanted = _after_failure(error, job, devices, wanted, programs)
                notes.append(
                    f"The device ran out of memory, so tiles were narrowed to {wanted.tile}."
                )


def _after_failure(
    error: Exception, job: Job, devices: Devices, wanted: Plan, programs: Programs | None
) -> Plan:
    """A plan that needs half the memory, if that could mend `error`."""
    tile = programs.plan.tile if programs else wanted.tile or job.request.cells.size
    # The other processes may not have failed, and there is no way to tell them.
    if "RESOURCE_EXHAUSTED" not in str(error) or tile == 1 or devices.distributed:
        raise error
    tile //= 2
    return dataclasses.replace(
        wanted, tile=tile, score_tile=None, threads=1, wave=tile * devices.count
    )


def _bar(job: Job, devices: Devices, progress: bool | None) -> Any:
    if progress is None:
        progress = devices.leader and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    return tqdm(
        total=job.request.runs * job.request.steps,
        unit=" steps",
        unit_scale=True,
        delay=1,
        leave=False,
        disable=not progress,
    )


class _Driver:
    def __init__(
        self,
        programs: Programs,
        submit: Submit,
        table: Table,
        checkpoint: Checkpoint | None,
        bar: Any,
    ) -> None:
        self.programs, self.submit, self.table = programs, submit, table
        self.checkpoint, self.bar = checkpoint, bar
        self.job, self.request, self.plan = programs.job, programs.job.request, programs.plan
        self.devices = programs.devices
        self.data = self.devices.share(self.job.batches.data)
        self.seconds_per_step = math.inf  # Of one tile, as last measured.

    def run(self) -> None:
        job, table, pruning = self.job, self.table, self.request.pruning
        targets = [*(pruning.rungs(job.last_step) if pruning else []), job.last_step]
        changed = bool((table.status == RUNNING).any())
        for target in targets[table.rung :]:
            self._recount()
            park = int(np.sum(table.status == RUNNING)) <= self.plan.wave
            # The first seed goes last: its parameters are kept, and by then the means are known.
            for seed in reversed(range(len(self.request.seeds))):
                for wave in self._waves(seed, target):
                    self._train(wave, target)
                    if len(wave):
                        self._finish(wave, park)
                    del wave  # Before the next one takes its place in memory.
                    self._save_if_due(None)
            if target < job.last_step:
                self._prune(target)
        if self.checkpoint and changed:
            self.checkpoint.save(table, self.plan)

    def start_scores(self) -> list[float]:
        """The metric of each seed's starting point."""
        scores = []
        for index, seed in enumerate(self.request.seeds):
            wave = Wave(self.programs, self.submit, self.data, 0, index)
            wave.fill(self.job.start(seed), self.job.groups[0].cells[:1])
            scores.append(float(self._score(wave)[self.request.metric][0]))
        return scores

    def _waves(self, seed: int, target: int) -> Iterator[Wave]:
        """Waves of the runs on `seed` that have yet to reach `target`, the parked ones first."""
        table, size, start = self.table, self.plan.wave, None
        waiting = (table.status[:, seed] == RUNNING) & (table.steps_run[:, seed] < target)
        if waiting.any():
            start = self.job.start(self.request.seeds[seed])

        def wave_of(group: int, runs: np.ndarray | Stack) -> Wave:
            assert start is not None
            wave = Wave(self.programs, self.submit, self.data, group, seed)
            wave.fill(start, runs)
            waiting[wave.cells] = False
            self.bar.update(int((wave.step - table.steps_run[wave.cells, seed].astype(int)).sum()))
            return wave

        def unpark(index: int) -> Wave:
            stack = table.parked.pop(index)
            if len(stack.cells) > size:
                table.parked.insert(index, stack.take(slice(size, None)))
            return wave_of(stack.group, stack.take(slice(size)))

        while ready := [
            i
            for i, stack in enumerate(table.parked)
            if stack.seed == seed and waiting[stack.cells[0]]
        ]:
            yield unpark(ready[0])
        for index, group in enumerate(self.job.groups):
            cells = group.cells[waiting[group.cells]]
            for first in range(0, len(cells), size):
                yield wave_of(index, cells[first : first + size])

    def _train(self, wave: Wave, target: int) -> None:
        job, table = self.job, self.table
        read = job.batches.reader(self.request.seeds[wave.seed], wave.step)
        points = job.points[job.first_scored :]
        while wave.step < target and len(wave):
            slot = int(np.searchsorted(points, wave.step))
            if slot < len(points) and points[slot] == wave.step:
                for name, values in self._score(wave).items():
                    table.eval_curves[name][wave.cells, wave.seed, job.first_scored + slot] = values
                slot += 1
            stop = min([target, *points[slot : slot + 1].tolist()])
            rounds = math.ceil(len(wave) / self.programs.width / self.plan.threads)
            length = self.devices.agree(min(stop - wave.step, self._pace(wave, rounds)))
            began, block = time.perf_counter(), read(length)
            dead, ends = wave.advance(block, self.bar.update)
            self.seconds_per_step = (time.perf_counter() - began) / block.steps / rounds
            table.spent += len(wave) * block.steps - int((wave.step - ends).sum(dtype=np.int64))
            if ends.size:
                table.status[self._record(wave, dead, ends), wave.seed] = DIVERGED
                if self.request.solo:
                    table.kept = [wave.stack()]
                self.bar.update(ends.size * (job.last_step - wave.step))
                wave.drop(dead)
            if wave.step < target:
                self._save_if_due(wave)

    def _pace(self, wave: Wave, rounds: int) -> int:
        """The length of the next segment.

        After the first few, it is at most the steps so far, so a run that diverges costs at most
        double its life.
        """
        seconds = _CALL_SECONDS
        if self.checkpoint:
            seconds = min(seconds, self.checkpoint.every / 2 / rounds)
        so_far = wave.step - self.job.first_step
        return max(1, min(max(16, so_far), int(seconds / self.seconds_per_step)))

    def _score(self, wave: Wave) -> dict[str, np.ndarray]:
        problem = self.request.problem
        if self.data is not None and problem.eval_data is None and not problem.eval_batch_size:
            return wave.score([self.data])  # Already on the devices.
        return wave.score(self.job.batches.scored(self.request.seeds[wave.seed]))

    def _record(self, wave: Wave, which: np.ndarray, steps_run: np.ndarray) -> np.ndarray:
        """Writes down the steps and curves of the runs that `which` picks. Returns their cells."""
        table, points, cells = self.table, self.job.points, wave.cells[which]
        for name, curve in wave.curves(which).items():
            curve = curve[:, : len(points)]
            if name in ("loss", "cosine"):
                curve[points >= steps_run[:, None]] = np.nan
            table.curves[name][cells, wave.seed] = curve
        table.steps_run[cells, wave.seed] = steps_run
        return cells

    def _finish(self, wave: Wave, park: bool) -> None:
        """Scores a wave that has reached its target, and sets aside what is wanted of it."""
        table, request, cells = self.table, self.request, wave.cells
        scores = self._score(wave)
        for name, values in scores.items():
            table.scores[name][cells, wave.seed] = values
        if wave.step < self.job.last_step:
            table.parked += [wave.stack()] if park else []
        else:
            complete = np.isfinite(scores["loss"])
            if request.keep == "all":
                table.kept.append(wave.stack(complete | request.solo))
            elif wave.seed == 0:
                self._keep_if_best(wave, complete)
        self._record(wave, np.ones(len(cells), bool), np.full(len(cells), wave.step))
        if wave.step == self.job.last_step:
            table.status[cells, wave.seed] = np.where(complete, COMPLETE, DIVERGED)

    def _keep_if_best(self, wave: Wave, complete: np.ndarray) -> None:
        table, request = self.table, self.request
        rivals = np.sort(np.concatenate([wave.cells[complete], *(s.cells for s in table.kept)]))
        eligible = table.status[rivals] == COMPLETE
        eligible[:, 0] = True
        scores = {name: values[rivals] for name, values in table.scores.items()}
        ranks = standing(scores, eligible, request.metric, request.mode)
        if (best := wave.cells == winner(request.cells, ranks, rivals)).any():
            table.kept = [wave.stack(best)]

    def _prune(self, step: int) -> None:
        table, request = self.table, self.request
        assert request.pruning is not None
        running = table.status == RUNNING
        ranks = standing(table.scores, running, request.metric, request.mode)
        # A cell that has diverged on one seed cannot win, whatever the others do.
        stopped = ~running.all(axis=1)
        momenta = request.cells.momenta()
        stopped[request.pruning.losers(table.rung, step, ranks, ~stopped, momenta)] = True
        table.status[running & stopped[:, None]] = PRUNED
        stacks = (stack.take(~stopped[stack.cells]) for stack in table.parked)
        table.parked = [stack for stack in stacks if stack.cells.size]
        table.rung += 1

    def _recount(self) -> None:
        """Sets the bar to the steps that are behind us, or will never be taken."""
        job, table = self.job, self.table
        reached = np.where(table.status == RUNNING, table.steps_run, job.last_step) - job.first_step
        self.bar.update(int(reached.sum(dtype=np.int64)) - self.bar.n)

    def _save_if_due(self, wave: Wave | None) -> None:
        if self.checkpoint and self.devices.agree(self.checkpoint.due()):
            moving = [wave.stack()] if wave else []
            table = dataclasses.replace(self.table, parked=moving + self.table.parked)
            self.checkpoint.save(table, self.plan)
