"""Fresh processes and tables, for all the benchmarks."""

import concurrent.futures
import contextlib
import importlib
import importlib.metadata
import multiprocessing
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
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


@contextlib.contextmanager
def library_from(folder: str) -> Iterator[None]:
    """Fresh processes that start in this block import `optax_momentum` from `folder`."""
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def within(seconds: float, generator: Callable[..., Iterator[T]], *args: Any) -> Iterator[T]:
    """What `generator` yields in a new process. It raises if that fails, dies or runs too long."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(writer, generator, *args))
    process.start()
    writer.close()
    try:
        while reader.poll(max(0, deadline - time.monotonic())):
            try:
                item = reader.recv()
            except EOFError:
                raise ChildProcessError("The process died.") from None
            if item is None:
                return
            if isinstance(item, ChildProcessError):
                raise item
            yield item
        raise TimeoutError(f"Stopped after {seconds:.0f} s.")
    finally:
        process.kill()
        process.join()
        reader.close()


def _send(writer: Connection, generator: Callable[..., Iterator[Any]], *args: Any) -> None:
    try:
        _load()
        for item in generator(*args):
            writer.send(item)
        writer.send(None)
    except Exception as error:
        traceback.print_exc()
        writer.send(ChildProcessError(describe(error)))


def describe(error: Exception) -> str:
    """An error in a few words that fit in a table."""
    kind = "" if isinstance(error, ChildProcessError) else f"{type(error).__name__}: "
    return " ".join(f"{kind}{error}".replace("|", " ").split())[:100]


def timed(function: Callable[..., T], *args: Any) -> tuple[float, T]:
    began = time.perf_counter()
    value = function(*args)
    return time.perf_counter() - began, value


def machine() -> str:
    """Hardware and versions. This starts JAX's backend, which takes an accelerator's memory."""
    versions = [f"{x} {importlib.metadata.version(x)}" for x in ("jax", "jaxlib", "optax", "flax")]
    return ", ".join(
        [
            f"{jax.device_count()} × {jax.devices()[0].device_kind}",
            f"{os.cpu_count()} CPU cores",
            platform.platform(),
            f"Python {platform.python_version()}",
            *versions,
            f"optax_momentum {om.__version__}",
        ]
    )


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
