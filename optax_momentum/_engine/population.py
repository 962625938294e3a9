"""The one loop behind `train`, `sweep` and `tune`.

Runs advance in waves that fit the memory budget. A wave moves in segments of steps, and between
segments come repacking, scoring and the observer. A clock picks only the length of a segment, which
changes no result.
"""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_momentum._cells.families import Family
from optax_momentum._engine import memory
from optax_momentum._engine.compiled import Compiled
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.kernel import CHECK_PERIOD
from optax_momentum._engine.plan import Demand, Plan, filled, propose
from optax_momentum._engine.steps import Steps
from optax_momentum._engine.table import (
    COMPLETE,
    DIVERGED,
    PENDING,
    PRUNED,
    Course,
    Held,
    Table,
    join,
)
from optax_momentum._engine.wave import Segment, Wave
from optax_momentum._engine.workers import at_once, uninterrupted, workers
from optax_momentum._programs.arrays import count_bytes
from optax_momentum._programs.program import uncollected

_SEGMENT_SECONDS = 0.5  # A compiled call cannot be interrupted, so this bounds the wait for Ctrl-C.
# Larger waves gain nothing on CPU, unless they spare a pass over a stream or a replay.
_AMPLE_WAVE_BYTES = 2**28
_START_BATCHES = 64  # Of a training stream, to score the starting point on.

Keep = Callable[[np.ndarray], np.ndarray]
"""From the finished runs whose states are at hand, to those that are still wanted."""


class Cohort(NamedTuple):
    family: Family
    course: Course


class Population:
    """A table of runs that only grows, and their states. Use it as a context manager.

    Args:
        metric: A run whose final value of this score is not finite has diverged. With `None`, any.
        points: The most points in a curve.

    Attributes:
        observe: Called between segments, and when runs end.
        held: The states on the host, of runs that are paused or kept. Any others start again.
        notes: What users should know of how it ran.
    """

    def __init__(
        self,
        devices: Devices,
        plan: Plan,
        memory: float | None,
        metric: str | None,
        points: int,
    ) -> None:
        self.devices, self.table, self.metric = devices, Table(points), metric
        self.observe: Callable[[], None] = lambda: None
        self.cohorts: list[Cohort] = []
        self.held: list[Held] = []
        self.notes: list[str] = []
        self.plans: dict[Family, Plan] = {}
        self._wanted, self._memory, self._stack = plan, memory, contextlib.ExitStack()
        self._compiled: dict[Family, tuple[Compiled, int]] = {}
        self._wave: Wave | None = None
        self._flight: collections.deque[Segment] = collections.deque()
        self._scored: dict[tuple[Family, int], Any] = {}

    def __enter__(self) -> "Population":
        self._compile = self._stack.enter_context(workers(self.devices.cores))
        self._pools = {1: at_once} if self.devices.chunked else {}
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, family: Family, course: Course, members: np.ndarray, seeds: Any) -> np.ndarray:
        """Adds a run for each member on each seed. Returns their numbers, over (member, seed)."""
        if (cohort := Cohort(family, course)) not in self.cohorts:
            self.cohorts.append(cohort)
        columns = np.repeat(members, len(seeds)), np.tile(seeds, len(members))
        runs = self.table.add(self.cohorts.index(cohort), *columns, course.first)
        for name in family.first.score.outputs:
            self.table.score(name)
        for name, like in family.first.routine.curves.items() if len(course.points) else ():
            self.table.curve(name, like)
        for name in family.first.score.outputs if course.scored.any() else ():
            self.table.curve(f"eval_{name}")
        return runs.reshape(len(members), len(seeds))

    @uncollected()
    def prepare(self, demands: Mapping[Family, Demand], earlier: Mapping[Family, Plan]) -> None:
        """Compiles each family under a plan that fits, so that errors come before any training."""
        devices, started = self.devices, []
        for family in demands:
            devices.share_once(family.first.scoring.batches.data)
        room = self._room = memory.budget(devices, self._memory)
        for family, demand in demands.items():
            wanted = filled(self._wanted, earlier.get(family, Plan()))
            cpu = devices.platform == "cpu"
            steps = Steps(family, bool(self.table.points), cpu, wanted.convolutions or "auto")
            plan = propose(steps, demand, devices, wanted)
            started.append(
                (memory.start(steps, plan, wanted, devices, room, self._compile), wanted)
            )
        for compiled, wanted in started:
            self._settle(
                *memory.fit(compiled, wanted, room, self._memory is not None, self._compile)
            )

    def advance(
        self, runs: np.ndarray, keep: Keep, until: Callable[[Course], int] | None = None
    ) -> None:
        """Takes the pending ones of `runs` to a step of their course, or its end, and scores them.

        They are taken in the order given, as far as they do not run at once.
        """
        table = self.table
        runs = runs[table.status[runs] == PENDING]
        cohorts = {int(n): runs[table.cohort[runs] == n] for n in np.unique(table.cohort[runs])}
        load = sum(len(x) / self._compiled[self.cohorts[n].family][1] for n, x in cohorts.items())
        for number, waiting in cohorts.items():
            family, course = cohort = self.cohorts[number]
            target = until(course) if until else course.last
            if target < course.last:
                waiting = waiting[
                    (table.scored[waiting] < target) & (table.step[waiting] <= target)
                ]
            while waiting.size:
                try:
                    wave, taken = self._next_wave(
                        cohort, waiting, whole=load <= 1 and target < course.last
                    )
                    self._train(wave, target)
                    self._finish(wave, target, keep, pause=load <= 1)
                    waiting = waiting[~np.isin(waiting, taken)]
                except (jax.errors.JaxRuntimeError, ValueError) as error:
                    self._narrow(family, error)
                    waiting = waiting[table.status[waiting] == PENDING]
                    continue
                self.observe()

    def stop(self, runs: np.ndarray) -> None:
        """Ends the pending ones of `runs` as pruned."""
        with uninterrupted():
            self.table.status[runs := runs[self.table.status[runs] == PENDING]] = PRUNED
            self._release(runs)
            if self._wave:
                self._wave.drop(runs)

    def snapshot(self) -> list[Held]:
        """Every state that there is, once the steps in flight are done."""
        try:
            self._land(0)
            return self.held + (self._wave.hold(self._wave.runs) if self._wave else [])
        except jax.errors.JaxRuntimeError:  # The wave is lost, so its runs start again.
            self._wave = None
            return self.held

    def _settle(self, compiled: Compiled, room: int) -> None:
        room = min(room, self._wanted.wave or room)
        self._compiled[compiled.family] = compiled, room
        self.plans[compiled.family] = dataclasses.replace(
            compiled.plan, wave=min(compiled.plan.wave, room)
        )

    def _narrow(self, family: Family, error: Exception) -> None:
        """Halves the tile, if that could mend `error`."""
        compiled = self._compiled[family][0]
        # The other processes may not have failed, and there is no way to tell them.
        if (
            "RESOURCE_EXHAUSTED" not in str(error)
            or self.devices.distributed
            or compiled.width == self.devices.count
        ):
            raise error
        self._wave = None
        self._flight.clear()
        plan = dataclasses.replace(memory.narrow(compiled.plan, 0.5), threads=1)
        compiled = Compiled(compiled.steps, plan, self.devices, self._compile)
        self._settle(compiled, compiled.width)
        self.notes.append(f"The device ran out of memory, so tiles were narrowed to {plan.tile}.")

    def _next_wave(
        self, cohort: Cohort, waiting: np.ndarray, whole: bool
    ) -> tuple[Wave, np.ndarray]:
        """The wave that is paused on the devices, or else one of held runs, or of fresh ones."""
        if self._wave and np.array_equal(np.sort(self._wave.runs), np.sort(waiting)):
            return self._wave, waiting
        with uninterrupted():
            self.held, self._wave = self.snapshot(), None
        table, (compiled, size) = self.table, self._compiled[cohort.family]
        if cohort.family.first.scoring.streamed or cohort.family.first.scoring.batches.streamed:
            waiting = waiting[table.seed[waiting] == table.seed[waiting[0]]]
        elif not (whole or self.devices.chunked or self._wanted.wave):
            width = compiled.width * compiled.plan.threads
            size = min(
                size, width * max(4, _AMPLE_WAVE_BYTES // (width * count_bytes(compiled.steps.row)))
            )
        if (threads := compiled.plan.threads) not in self._pools:
            self._pools[threads] = self._stack.enter_context(workers(threads))
        wave = Wave(compiled, cohort.course, table, self._pools[threads])
        parts = [
            held.take(mask) for held in self.held if (mask := np.isin(held.runs, waiting)).any()
        ]
        if parts:
            held = join([part for part in parts if part.step == parts[0].step])
            held = held.take(
                np.flatnonzero(np.isin(held.runs, waiting[np.isin(waiting, held.runs)][:size]))
            )
            wave.load(held)
        else:
            wave.begin(waiting[:size])
        with uninterrupted():
            self._release(wave.runs)
            self._wave, table.step[wave.runs] = wave, wave.step
        if wave.step == cohort.course.first:
            self._score_start(wave)
        return wave, wave.runs

    def _release(self, runs: np.ndarray) -> None:
        parts = ((held, np.isin(held.runs, runs)) for held in self.held)
        self.held = [
            held.take(~gone) if gone.any() else held for held, gone in parts if not gone.all()
        ]

    def _train(self, wave: Wave, target: int) -> None:
        course, devices, chunk = wave.course, self.devices, wave.compiled.plan.chunk
        batches, period = wave.compiled.family.first.scoring.batches, chunk or CHECK_PERIOD
        stops = [*course.points[course.scored].tolist(), course.last]
        blocks, ahead, block_end, pace = {}, None, wave.step, math.inf
        readers: dict[int, Any] = {}

        def read() -> dict[int, Any]:
            seeds = wave.seeds
            readers.update(
                {
                    s: batches.reader(s, block_end, course.last, chunk)
                    for s in seeds
                    if s not in readers
                }
            )
            return {seed: readers[seed](target - block_end) for seed in seeds}

        while wave and wave.step < target:
            if (stop := stops[np.searchsorted(stops, wave.step)]) == wave.step:
                self._land(0)
                runs, scores = self._score(wave, wave.runs)
                for name, values in scores.items():
                    self.table.curve(f"eval_{name}")[runs, np.searchsorted(course.points, stop)] = (
                        values
                    )
                stop = stops[np.searchsorted(stops, wave.step, "right")]
            if (loose := wave.loose()).size:
                self._land(0)
                with uninterrupted():
                    wave.repack(loose)
            if not wave:
                break
            if wave.step == block_end:
                blocks, ahead = ahead or read(), None
                block_start, block_end = block_end, block_end + next(iter(blocks.values())).steps
            wave.feed({seed: block.rows for seed, block in blocks.items()}, block_start)
            length = max(1, chunk, int(_SEGMENT_SECONDS / pace))
            if chunk or wave.can_shrink or wave.step - course.first < period:
                # At most the steps so far, so that a run that diverges costs double its life.
                length = min(length, max(period, wave.step - course.first))
            end = wave.step + devices.agree(length)
            end = end // period * period if end // period * period > wave.step else end
            began, start = time.perf_counter(), wave.step
            with uninterrupted():
                self._flight.append(wave.advance(min(end, stop, block_end, target), target))
            if wave.step == block_end < target:  # The next block is read while the devices work.
                ahead = read()
            self._land(devices.chunked)
            pace = (time.perf_counter() - began) / (wave.step - start)
            if wave.step < target:
                self.observe()
        self._land(0)

    def _land(self, in_flight: int) -> None:
        """Waits until only so many segments are in flight, and writes down what they did."""
        table, wave = self.table, self._wave
        while wave is not None and len(self._flight) > in_flight:
            tiles = wave.read(segment := self._flight[0])
            with uninterrupted():
                gone = [np.zeros(0, int)]
                for runs, rows, reports in tiles:
                    for passed, report in zip(segment.passed, reports, strict=True):
                        for name, curve in (
                            report.curves.items() if passed.stop > passed.start else ()
                        ):
                            table.curves[name][runs, passed] = curve[
                                rows, : passed.stop - passed.start
                            ]
                    ended, table.step[runs] = reports[-1].ended[rows], segment.stop
                    if (dead := ended > 0).any():
                        table.end(runs[dead], ended[dead], wave.course.points)
                        gone.append(runs[dead])
                    table.spent += int((table.step[runs] - segment.start).sum(dtype=np.int64))
                self._flight.popleft()
                if len(gone) > 1:
                    self._drop_diverged(wave, np.concatenate(gone))

    def _drop_diverged(self, wave: Wave, runs: np.ndarray) -> None:
        if len(self.table) == 1:  # Whoever trains one run wants to see where it went.
            self.held += wave.hold(runs)
        wave.drop(runs)

    def _score(
        self, wave: Wave, among: np.ndarray, steps: int | None = None
    ) -> tuple[np.ndarray, Any]:
        if not wave:
            return among, {}
        scoring, seed = wave.compiled.family.first.scoring, int(self.table.seed[among[0]])
        batches: Iterator[Any] = scoring.read(seed, steps or wave.course.last)
        # What the devices have room for stays on them from one score to the next.
        if scoring.lasting_bytes(seed) <= self._room / 8:
            batches = map(self.devices.share_once, batches)
        return wave.score(batches, among)

    def _score_start(self, wave: Wave) -> None:
        """Cells of one seed start alike, so one is scored unless the score reads an axis."""
        table, runs, family = self.table, wave.runs, wave.compiled.family
        first = family.first
        state = family.begin().program.spread(False, True, True, False)
        own = family.score(first.scoring.first).program.spread(
            False, True, True, state, False, False
        )
        alike = wave.course.first == 0 and not own.get(self.metric, False)
        among = runs
        if alike:
            firsts = wave.first_runs()
            among = np.array(
                [run for s, run in firsts.items() if (family, s) not in self._scored], int
            )
        if among.size:
            scored, scores = self._score(wave, among, min(wave.course.last, _START_BATCHES))
            table.start[scored] = scores.get(self.metric, np.nan)
            seed = int(table.seed[among[0]])
            if not np.isfinite(list(scores.values())).any() and (
                flaws := first.scoring.flaws(seed)
            ):
                raise ValueError(
                    f"No score can be computed, since {flaws[0]}. Remove or fill in such values, "
                    "or mask them in the loss."
                )
        if alike:
            self._scored |= {(family, int(table.seed[run])): table.start[run] for run in among}
            starts = np.array([self._scored[family, seed] for seed in wave.seeds])
            table.start[runs] = starts[np.searchsorted(wave.seeds, table.seed[runs])]

    def _finish(self, wave: Wave, target: int, keep: Keep, pause: bool) -> None:
        """Scores a wave that has reached its target, and sets aside what is wanted of it."""
        table = self.table
        runs, scores = self._score(wave, wave.runs)
        with uninterrupted():
            for name, values in scores.items():
                table.score(name)[runs] = values
            table.scored[runs] = target
            if target == wave.course.last and scores:
                judged = [scores[self.metric]] if self.metric else list(scores.values())
                table.status[runs] = np.where(np.isfinite(judged).all(axis=0), COMPLETE, DIVERGED)
                kept = np.concatenate([runs, *(held.runs for held in self.held)])
                kept = kept[table.status[kept] != PENDING]
                self._release(kept[~np.isin(kept, wanted := keep(kept))])
                self.held += wave.hold(wanted)
            if target == wave.course.last or not pause:
                self._wave = None
