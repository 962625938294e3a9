"""Runs of one group and seed that are on the devices, and move through the steps together."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_momentum._engine.kernel import Shared, Span, Tile
from optax_momentum._engine.programs import Programs
from optax_momentum._engine.table import Stack
from optax_momentum._engine.workers import Submit
from optax_momentum._training.batches import Block
from optax_momentum._training.leaves import shapes
from optax_momentum._training.objective import Point
from optax_momentum._training.problem import PyTree, count_examples

_PADDING_AGE = -1


@dataclasses.dataclass
class _Slot:
    """A tile, the rows of it that are live, and their cells."""

    tile: Tile
    rows: np.ndarray
    cells: np.ndarray


class Wave:
    """Tiles of one width. Its methods give the live runs in the order of `cells`.

    Attributes:
        step: The step that every live run has reached.
    """

    def __init__(
        self, programs: Programs, submit: Submit, data: PyTree, group: int, seed: int
    ) -> None:
        self.programs, self.job, self.devices = programs, programs.job, programs.devices
        self.group, self.seed, self.step = group, seed, self.job.first_step
        self._submit, self._data = submit, data
        self._slots: list[_Slot] = []
        self._seed = self.devices.share(np.uint32(self.job.request.seeds[seed]))
        points = np.full(self.job.capacity + 2, self.job.last_step, np.int32)
        points[: len(self.job.points) + 1] = [self.job.first_step - 1, *self.job.points]
        self._points = self.devices.share(points)
        self._fixed: PyTree = None

    @property
    def cells(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(slot.cells for slot in self._slots)])

    def __len__(self) -> int:
        return sum(len(slot.rows) for slot in self._slots)

    def fill(self, start: tuple[Point, PyTree], runs: np.ndarray | Stack) -> None:
        """Takes in parked runs, or begins these cells at `start`."""
        job, devices = self.job, self.devices
        self._fixed = devices.share(start[0].fixed)
        if isinstance(runs, Stack):
            self.step = runs.step
            self._unstack(runs)
            return
        optimizer, traced = job.optimizers[self.group], job.groups[self.group].traced
        whole = (devices.share_once(optimizer.init.consts), *devices.share(start))
        program = self.programs.start(self.group).result()
        columns = [
            job.request.cells.argument(name, runs).astype(jnp.result_type(float)) for name in traced
        ]
        for rows, live in self._cut(len(runs)):
            ages = np.full(len(rows), _PADDING_AGE, np.int32)
            ages[live] = self.step
            tile = program(devices.spread(([column[rows] for column in columns], ages)), whole)
            self._slots.append(_Slot(tile, live, runs[rows[live]]))

    def advance(
        self, block: Block, on_tile: Callable[[int], object]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Takes the block's steps, and tells `on_tile` of each tile's share of them.

        Returns a mask of the runs that diverged, and the step at which each of those did.
        """
        job, devices, rows = self.job, self.devices, shapes(block.rows)
        program, stop = self.programs.advance(self.group, rows).result(), self.step + block.steps
        shared = Shared(
            devices.share_once(self.programs.gradient(rows).consts),
            devices.share_once(job.optimizers[self.group].update.consts),
            self._fixed,
            self._data,
            self._seed,
            self._points,
        )
        placed = devices.share(block.rows)
        starts = range(self.step, stop) if self.programs.plan.loop == "host" else [self.step]
        spans = devices.share(
            [
                np.array(
                    Span(self.step, start, stop, job.points.searchsorted(start), job.last_step),
                    np.int32,
                )
                for start in starts
            ]
        )

        def run(slot: _Slot) -> int:
            for span in spans:
                slot.tile = program(slot.tile, (shared, placed, span))
            slot.tile.age.block_until_ready()
            return block.steps * len(slot.rows)

        for future in [self._submit(run, slot) for slot in self._slots]:
            on_tile(future.result())
        self.step = stop
        age = self._gather([slot.tile.age for slot in self._slots])
        last = age[dead := age != stop]
        return dead, np.where(last < 0, ~last, last)

    def score(self, batches: Iterable[PyTree]) -> dict[str, np.ndarray]:
        """Each live run's scores, as the mean over `batches` weighted by their sizes."""
        totals: dict[str, Any] = dict.fromkeys(self.job.score_names, 0.0)
        examples = 0
        for count, batch in enumerate(batches):
            size, (batch, counter) = (
                count_examples(batch),
                self.devices.share((batch, np.int32(count))),
            )
            whole = (self.programs.score_consts(batch), self._fixed, batch, self._seed, counter)
            program = self.programs.score(batch).result()
            futures = [
                self._submit(_call, program, (slot.tile.params, slot.tile.state), whole)
                for slot in self._slots
            ]
            with np.errstate(invalid="ignore", over="ignore"):
                for name, values in self._gather([f.result() for f in futures]).items():
                    totals[name] += size * values.astype(np.float64)
            examples += size
        if not examples:
            raise ValueError(
                "The stream eval_data(seed) gave no batches. It must be fresh each time."
            )
        return {name: total / examples for name, total in totals.items()}

    def curves(self, which: np.ndarray) -> dict[str, np.ndarray]:
        """The curves of the live runs that the mask `which` picks."""
        return self._gather([slot.tile.curves for slot in self._slots], which)

    def stack(self, which: np.ndarray | None = None) -> Stack:
        """A copy of the live runs that the mask `which` picks, or of all."""
        cells = self.cells if which is None else self.cells[which]
        return Stack(
            self.group,
            self.seed,
            self.step,
            cells,
            self._gather([slot.tile for slot in self._slots], which),
        )

    def drop(self, which: np.ndarray) -> None:
        """Ends the live runs that `which` picks, and repacks the rest if that frees a tile."""
        for slot, mask in zip(self._slots, self._masks(which), strict=True):
            if mask.any():
                slot.rows, slot.cells = slot.rows[~mask], slot.cells[~mask]
        self._slots, width = [s for s in self._slots if len(s.rows)], self.programs.width
        counts = np.array([len(slot.rows) for slot in self._slots], int)
        holed = counts < width
        if (width - counts).sum() >= width:
            loose = self.stack(np.repeat(holed, counts))
            self._slots = [slot for slot in self._slots if len(slot.rows) == width]
            self._unstack(loose)

    def _cut(self, count: int) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """For each tile: which of `count` runs its rows hold, and its live rows.

        Padding is a copy of a real run, so that it computes nothing unusual.
        """
        width = self.programs.width
        for first in range(0, count, width):
            yield (
                np.minimum(np.arange(first, first + width), count - 1),
                np.arange(min(width, count - first)),
            )

    def _unstack(self, stack: Stack) -> None:
        for rows, live in self._cut(len(stack.cells)):
            part = stack.take(rows)
            part.rows.age[len(live) :] = _PADDING_AGE
            self._slots.append(_Slot(self.devices.spread(part.rows), live, part.cells[live]))

    def _masks(self, which: np.ndarray) -> list[np.ndarray]:
        return np.split(which, np.cumsum([len(slot.rows) for slot in self._slots])[:-1])

    def _gather(self, trees: list[PyTree], which: np.ndarray | None = None) -> PyTree:
        """The live rows that `which` picks of a tree for each tile, joined on the host."""
        picks = [slot.rows for slot in self._slots]
        if which is not None:
            picks = [rows[mask] for rows, mask in zip(picks, self._masks(which), strict=True)]
        count, done = sum(map(len, picks)), 0
        joined = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), trees[0])
        for tree, rows in zip(trees, picks, strict=True):
            if len(rows):
                parts = self.devices.fetch(jax.tree.leaves(tree), rows)
                for whole, part in zip(jax.tree.leaves(joined), parts, strict=True):
                    whole[done : done + len(rows)] = part
                done += len(rows)
        return joined


def _call(program: Callable[..., PyTree], *args: PyTree) -> PyTree:
    return jax.block_until_ready(program(*args))
