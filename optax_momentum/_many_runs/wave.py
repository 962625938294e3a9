"""Runs of one group and seed that are on the devices, and move through the steps together."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from optax_momentum._many_runs.kernel import Shared, Span, Tile
from optax_momentum._many_runs.programs import Programs
from optax_momentum._many_runs.table import Stack
from optax_momentum._many_runs.workers import Submit
from optax_momentum._one_run.batches import Block
from optax_momentum._one_run.leaves import shapes
from optax_momentum._one_run.objective import Point
from optax_momentum._one_run.problem import PyTree, count_examples

_EMPTY = -1


class Wave:
    """Tiles of one width, and the cell in each of their rows.

    Attributes:
        step: The step that every live run has reached.
    """

    def __init__(
        self, programs: Programs, submit: Submit, data: PyTree, group: int, seed: int
    ) -> None:
        self.programs, self.job, self.devices = programs, programs.job, programs.devices
        self.group, self.seed, self.step = group, seed, self.job.first_step
        self._submit, self._data = submit, data
        self._tiles: list[Tile] = []
        self._cells: list[np.ndarray] = []
        self._seed = self.devices.share(np.uint32(self.job.request.seeds[seed]))
        points = np.full(self.job.capacity + 2, self.job.last_step, np.int32)
        points[: len(self.job.points) + 1] = [self.job.first_step - 1, *self.job.points]
        self._points = self.devices.share(points)
        self._fixed: PyTree = None

    @property
    def cells(self) -> np.ndarray:
        """The live cells, in the order in which all other methods give them."""
        cells = np.concatenate([np.zeros(0, int), *self._cells])
        return cells[cells != _EMPTY]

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
        columns = [job.request.cells.argument(name, runs).astype(float) for name in traced]
        for rows, real in self._cut(len(runs)):
            ages = np.where(real, self.step, _EMPTY).astype(np.int32)
            self._tiles.append(program(devices.spread(([c[rows] for c in columns], ages)), whole))
            self._cells.append(np.where(real, runs[rows], _EMPTY))

    def advance(self, block: Block, on_tile: Callable[[int], object]) -> np.ndarray:
        """Takes the block's steps, and tells `on_tile` of each tile's share of them.

        Returns each live run's new age; see `Tile`.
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
                np.int32(
                    Span(self.step, start, stop, np.searchsorted(job.points, start), job.last_step)
                )
                for start in starts
            ]
        )

        def run(tile: Tile) -> Tile:
            for span in spans:
                tile = program(tile, (shared, placed, span))
            tile.age.block_until_ready()
            return tile

        for index, future in enumerate([self._submit(run, tile) for tile in self._tiles]):
            self._tiles[index] = future.result()
            on_tile(block.steps * np.count_nonzero(self._cells[index] != _EMPTY))
        self.step = stop
        return self._gather([tile.age for tile in self._tiles])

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
                self._submit(_call, program, (tile.params, tile.state), whole)
                for tile in self._tiles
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
        return self._gather([tile.curves for tile in self._tiles], which)

    def stack(self, which: np.ndarray | None = None) -> Stack:
        """A copy of the live runs that the mask `which` picks, or of all."""
        cells = self.cells if which is None else self.cells[which]
        return Stack(self.group, self.seed, self.step, cells, self._gather(self._tiles, which))

    def drop(self, which: np.ndarray) -> None:
        """Ends the live runs that `which` picks, and repacks the rest if that frees a tile."""
        for cells, rows in zip(self._cells, self._rows(which), strict=True):
            cells[rows] = _EMPTY
        width = self.programs.width
        counts = np.array([np.count_nonzero(cells != _EMPTY) for cells in self._cells])
        holed = (counts > 0) & (counts < width)
        repack = holed.any() and -(-counts[holed].sum() // width) < holed.sum()
        loose = self.stack(np.repeat(holed, counts)) if repack else None
        stay = np.flatnonzero(counts == width if repack else counts)
        self._tiles, self._cells = [self._tiles[i] for i in stay], [self._cells[i] for i in stay]
        if loose is not None:
            self._unstack(loose)

    def _cut(self, count: int) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """For each tile: its rows among `count`, padded with its first, and which are real."""
        for first in range(0, count, self.programs.width):
            rows = np.arange(first, first + self.programs.width)
            yield np.where(rows < count, rows, first), rows < count

    def _unstack(self, stack: Stack) -> None:
        for rows, real in self._cut(len(stack.cells)):
            part = stack.take(rows)
            part.rows.age[~real] = _EMPTY
            self._tiles.append(self.devices.spread(part.rows))
            self._cells.append(np.where(real, part.cells, _EMPTY))

    def _rows(self, which: np.ndarray | None) -> list[np.ndarray]:
        """For each tile, the rows of the live runs that `which` picks."""
        live = [np.flatnonzero(cells != _EMPTY) for cells in self._cells]
        if which is None:
            return live
        masks = np.split(which, np.cumsum([len(rows) for rows in live])[:-1])
        return [rows[mask] for rows, mask in zip(live, masks, strict=True)]

    def _gather(self, trees: list[PyTree], which: np.ndarray | None = None) -> PyTree:
        """The picked rows of a tree for each tile, joined on the host."""
        picks = self._rows(which)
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
