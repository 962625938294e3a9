"""The ways to run a case by hand: `vmap` or a loop over cells and seeds, `scan` or one over steps.

Each compiles once, takes the cell and the data as arguments, and donates its state. None computes
the training loss unless the case keeps a curve.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from case import Case, Cell
from workloads import Workload

# "blocks" is a loop over `vmap`s of about √n each: for a square grid, one row at a time.
Way = Literal["vmap", "blocks", "loop"]


class Form(NamedTuple):
    cells: Way
    steps: Literal["scan", "unrolled scan", "steps"]
    seeds: Way = "loop"

    def __str__(self) -> str:
        seeds = "" if self.seeds == "loop" else f", seeds in {self.seeds}"
        return f"{self.cells} + {self.steps}{seeds}"


def forms(case: Case) -> list[Form]:
    """The forms that are worth trying on a CPU."""
    ways = ["loop"] if case.train else ["vmap", "loop"]
    found = [Form(cells, steps) for cells in ways for steps in ("scan", "steps")]
    if case.size >= 64 and not case.train:
        found.append(Form("blocks", "scan"))
    if case.seeds:
        found += [Form(cells, "scan", "vmap") for cells in ways]
        found += [Form("vmap", "steps", "vmap"), Form("vmap", "scan", "blocks")]
    return found


def batch_order(size: int, work: Workload | Case, seed: int = 0) -> np.ndarray:
    """Each step's rows among `size` examples, from a fresh shuffle each epoch."""
    assert work.batch_size is not None
    rng, needed = np.random.default_rng(seed), work.steps * work.batch_size
    epochs = [rng.permutation(size) for _ in range(-(-needed // size))]
    return np.concatenate(epochs)[:needed].reshape(work.steps, -1).astype(np.int32)


class Sweep:
    """A case in one form. The first call compiles, and each returns scores by cell and seed."""

    def __init__(self, case: Case, form: Form) -> None:
        self.case, self.form, self.length = case, form, _steps_a_call(case, form)
        self.seeds = _split(np.arange(case.seeds or 1), form.seeds)
        self.columns = {name: _split(values, form.cells) for name, values in case.cells.items()}
        self.blocks = len(self.columns["learning_rate"])

        def start(cell: Cell, seed: Any, params: Any) -> Any:
            params = case.params(jax.random.key(seed)) if params is None else params
            return case.recipe.init(cell, params)

        def step(cell: Cell, state: Any, feed: Any, data: Any) -> Any:
            if case.stream:
                batch = feed
            else:
                batch = data if feed is None else jax.tree.map(lambda x: x[feed], data)
            state, loss = case.recipe.step(cell, state, batch)
            return state, loss if case.history else None

        def scan(cell: Cell, state: Any, feeds: Any, data: Any) -> Any:
            return jax.lax.scan(
                lambda state, feed: step(cell, state, feed, data),
                state,
                feeds,
                self.length,
                unroll=4 if form.steps == "unrolled scan" else 1,
            )

        def jit(f: Callable[..., Any], cells: Any, seeds: Any, **options: Any) -> Any:
            # Cells are the inner axis, so that those of one seed share its batch.
            f = f if form.cells == "loop" else jax.vmap(f, cells)
            return jax.jit(f if form.seeds == "loop" else jax.vmap(f, seeds), **options)

        advance = step if form.steps == "steps" else scan
        self.start = jit(start, (0, None, None), (None, 0, None))
        self.advance = jit(advance, (0, 0, None, None), (None, 0, 0, None), donate_argnums=1)
        self.score = jit(case.recipe.score, (0, 0, None), (None, 0, None))

    def __call__(self) -> np.ndarray:
        case, (params, data, eval_data) = self.case, self.on_device()
        scores, curves = [], []
        for seeds in self.seeds:
            feeds = self.feeds(seeds)
            if self.blocks > 1:  # Batches are made and sent once, however many blocks read them.
                feeds = jax.device_put(list(feeds))
            for cell in map(self.cell, range(self.blocks)):
                state = self.start(cell, seeds, params)
                for call, feed in enumerate(feeds):
                    if case.eval_history and call * self.length % (case.steps // case.points) == 0:
                        curves.append(self.score(cell, state, eval_data))
                    state, losses = self.advance(cell, state, feed, data)
                    if case.history:
                        curves.append(losses)
                scores.append(self.score(cell, state, eval_data))
        scores, _ = jax.device_get((scores, curves))
        by_block = np.reshape(scores, (len(self.seeds), self.blocks, self.seeds[0].size, -1))
        return by_block.transpose(1, 3, 0, 2).reshape(case.size, -1)

    def cell(self, block: int) -> Cell:
        return jax.device_put({name: column[block] for name, column in self.columns.items()})

    def on_device(self) -> tuple[Any, Any, Any]:
        case = self.case
        params = None if callable(case.params) else case.params
        return jax.device_put((params, None if case.stream else case.data, case.eval_data))

    def feeds(self, seeds: np.ndarray) -> Iterable[Any]:
        """For each call, a stream's batches, or the rows of `data`, or `None` for all of it."""
        case, calls = self.case, self.case.steps // self.length
        if case.stream:
            batches = case.batches(int(seeds))
            if self.form.steps == "steps":
                return itertools.islice(batches, calls)
            chunks = (itertools.islice(batches, self.length) for _ in range(calls))
            return (jax.tree.map(lambda *xs: np.stack(xs), *chunk) for chunk in chunks)
        if case.batch_size is None:
            return [None] * calls
        orders = np.stack([batch_order(len(case.data[0]), case, s) for s in np.ravel(seeds)])
        shape = (calls,) if self.form.steps == "steps" else (calls, self.length)
        orders = orders.reshape(*seeds.shape, *shape, -1)
        return np.ascontiguousarray(np.moveaxis(orders, seeds.ndim, 0))


def estimate(case: Case, form: Form) -> float:
    """A form's seconds: its compilation, plus its best pace on a fiftieth of the work, scaled up.

    It leaves out the making of batches, so it errs low.
    """
    whole = Sweep(case, form)
    blocks = whole.blocks * len(whole.seeds)
    most = min(case.steps, 200) if form.steps == "steps" else whole.length
    steps = min(most, max(2, case.steps * blocks // 50))
    part = Sweep(dataclasses.replace(case, steps=steps, eval_history=False), form)
    (params, data, eval_data), cell, seeds = part.on_device(), part.cell(0), part.seeds[0]
    feeds = jax.device_put(list(part.feeds(seeds)))

    began = time.perf_counter()
    state = part.start(cell, seeds, params)
    advance = part.advance.lower(cell, state, feeds[0], data).compile()
    score = part.score.lower(cell, state, eval_data).compile()
    compiling = time.perf_counter() - began

    def train() -> Any:
        nonlocal state
        for feed in feeds:
            state, _ = advance(cell, state, feed, data)
        return state

    training = _best_time(train, 0.3) * case.steps / steps
    scoring = _best_time(lambda: score(cell, state, eval_data), 0.03)
    return compiling + blocks * (training + scoring * (1 + case.eval_history * case.points))


def _best_time(function: Callable[[], Any], patience: float) -> float:
    times: list[float] = []
    while sum(times) < patience:
        began = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - began)
    return min(times)


def _steps_a_call(case: Case, form: Form) -> int:
    if form.steps == "steps":
        return 1
    if case.eval_history:
        assert case.steps % case.points == 0
        return case.steps // case.points
    return _divisor(case.steps, 50) if case.stream else case.steps


def _split(values: np.ndarray, way: Way) -> np.ndarray:
    """`values` with a leading axis to loop over."""
    if way == "loop":
        return values
    width = len(values) if way == "vmap" else _divisor(len(values), math.isqrt(len(values)))
    return values.reshape(-1, width)


def _divisor(number: int, most: int) -> int:
    return max(d for d in range(1, most + 1) if number % d == 0)
