"""Fresh processes and tables, for all the benchmarks."""

import concurrent.futures
import importlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from workloads import Workload, layers

import optax_momentum as om

T = TypeVar("T")
REPEATS = int(os.environ.get("REPEATS", "3"))


def fresh(function: Callable[..., T], *args: Any) -> T:
    """Calls `function` in a new process, so that nothing is compiled or allocated yet."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, _load) as pool:
        return pool.submit(function, *args).result()


def _load() -> None:
    """Imports and the start of JAX's backend are not timed, for any contender."""
    importlib.import_module("xarray").Dataset({"x": ("x", [0])})
    jax.devices()


def in_turns(*calls: Sequence[Any]) -> list[float]:
    """The median of each `(function, *args)`. They take turns, so that drift hits all alike."""
    return list(np.median([[fresh(*call) for call in calls] for _ in range(REPEATS)], axis=0))


def as_problem(work: Workload) -> om.Problem:
    return om.Problem(
        work.loss, work.params, data=work.data, batch_size=work.batch_size, eval_data=work.eval_data
    )


def timed_sweep(work: Workload, grid: Any = None, **options: Any) -> tuple[float, om.Result]:
    began = time.perf_counter()
    result = om.sweep(as_problem(work), grid or work.grid, steps=work.steps, **options)
    return time.perf_counter() - began, result


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints Markdown, a row as soon as it is measured."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{x:.3g}" if isinstance(x, float) and x < 1000 else x for x in row)
        cells = (f"{x:,.0f}" if isinstance(x, float) else str(x) for x in cells)
        print(f"| {' | '.join(cells)} |", flush=True)


def with_validation(work: Workload) -> om.Problem:
    """The workload with a fifth of its data held out, and weights that depend on the seed."""
    assert work.data is not None
    size = len(work.data[0])
    held_out, rest = np.split(np.random.default_rng(0).permutation(size), [size // 5])
    shapes = [weights.shape for weights, _ in work.params]
    return om.Problem(
        work.loss,
        init=lambda key: layers(*shapes, seed=int(jax.random.key_data(key)[-1])),
        data=tuple(x[rest] for x in work.data),
        batch_size=work.batch_size,
        eval_data=tuple(x[held_out] for x in work.data),
    )
