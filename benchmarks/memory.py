"""Peak memory and time, as the grid, the steps and the validation set grow."""

import resource
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from harness import fresh, table
from workloads import layers, mlp

import optax_momentum as om


def measure(cells: int, steps: int, examples: int) -> tuple[float, float]:
    """Seconds and peak GB of the whole process, for a model of a million parameters."""
    rng = np.random.default_rng(0)
    x, y = rng.random((examples, 16), np.float32), rng.integers(0, 10, examples, np.int32)
    problem = om.Problem(
        mlp,
        layers((16, 1000), (1000, 1000), (1000, 10)),
        data=(x[:64], y[:64]),
        batch_size=8,
        eval_data=(x, y),
    )
    began = time.perf_counter()
    om.sweep(problem, {"learning_rate": np.geomspace(1e-4, 1e-2, cells)}, steps=steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - began, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def refusal() -> tuple[float, str]:
    grid = {"learning_rate": np.geomspace(1e-3, 1, 1000), "momentum": np.linspace(0, 0.99, 1000)}
    problem = om.Problem(lambda p: jax.numpy.sum(p**2), np.ones(10**6, np.float32))
    began = time.perf_counter()
    try:
        om.sweep(problem, grid, steps=1, keep="all")
    except MemoryError as error:
        return time.perf_counter() - began, str(error)
    raise RuntimeError("A result of 8 TB was not refused.")


def scaling() -> None:
    def rows() -> Iterator[list[Any]]:
        base = None
        for size in ((102, 10, 64), (1024, 10, 64), (102, 100, 64), (16, 10, 20_000)):
            seconds, peak = fresh(measure, *size)
            base = base or seconds
            yield [*(f"{n:,}" for n in size), seconds, seconds / base, peak]

    header = ["cells", "steps", "validation examples", "seconds", "× first row", "peak GB"]
    table("Memory, with a million parameters and the default budget", header, rows())
    print("\nRefused in {:.1f} s: {}".format(*fresh(refusal)))
