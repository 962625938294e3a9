"""What makes two sweeps the same one: their lowered programs, and the bytes of every array."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from optax_momentum._cells.grid import label
from optax_momentum._engine.devices import Devices
from optax_momentum._engine.job import Job
from optax_momentum._programs.program import Traced
from optax_momentum._training.batches import add_to_digest


def identify(job: Job, platform: str) -> dict[str, str]:
    """A fingerprint of each part of `job`, by the name that a user knows it by.

    Programs are lowered for `platform`, which need not be this machine's. A training stream is
    not read here; see `Batches.marks`.
    """
    request, problem, cells = job.request, job.request.problem, job.request.cells

    def program(traced: Traced) -> Iterator[Any]:
        yield (text := traced.lowered_text(platform))
        yield traced.consts
        if "callback" in text:  # The Python behind it is not in the text, so see what it gives.
            yield traced(traced.consts, *_sample(traced.inputs))

    def data() -> Iterator[Any]:
        yield f"{problem.batch_size} {callable(problem.data)}"
        yield job.batches.data
        if problem.batch_size:  # NumPy does not promise the same shuffle in every version.
            yield np.random.default_rng([0, 0]).permutation(100)

    def eval_data() -> Iterator[Any]:
        yield f"{problem.eval_batch_size} {problem.eval_data is None}"
        if callable(problem.eval_data):
            for seed in request.seeds:
                yield from job.batches.scored(seed)
        else:
            yield problem.eval_data

    axes = [[name, [label(v) for v in axis.tolist()]] for name, axis in cells.axes.items()]
    evaluate = [*program(job.objective.scores(job.batches.eval_batch)), *job.score_names]
    return {
        "JAX version": jax.__version__,
        "grid": _digest([json.dumps(axes), list((cells.listed or {}).values())]),
        "seeds": _digest([np.array(request.seeds)]),
        "steps": str(request.steps),
        "data": _digest(data()),
        "eval_data": _digest(eval_data()),
        "starting point": _digest(job.start(seed) for seed in request.seeds),
        "loss": _digest([*program(job.objective.gradient(job.batch)), str(problem.noisy)]),
        "evaluate": _digest(evaluate) if problem.evaluate else "",
        "optimizer": _digest(
            part
            for optimizer in job.optimizers
            for part in (*program(optimizer.init), *program(optimizer.update))
        ),
        "history": str(job.capacity),
        "eval_history": str(request.eval_history),
        "metric or mode": f"{request.mode} {request.metric}",
        "keep": request.keep,
        "prune": str(request.pruning and [float(x) for x in dataclasses.astuple(request.pruning)]),
    }


def check_processes_agree(job: Job, devices: Devices) -> None:
    """Otherwise cells on different hosts would not be paired, and nothing would show it."""
    parts = identify(job, devices.platform) | {"stream": job.batches.first_digest.hexdigest()}
    if differing := [name for name, part in parts.items() if not devices.alike(part)]:
        raise ValueError(
            f"The processes differ in their {', '.join(differing)}. Each must make the same call "
            "on the whole of the same data: seed what is random, and do not shard the data."
        )


def _sample(inputs: Any) -> Any:
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.random(x.shape).astype(x.dtype), inputs)


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        add_to_digest(
            digest, np.frombuffer(part.encode(), np.uint8) if isinstance(part, str) else part
        )
    return digest.hexdigest()
