"""What the features of `om.sweep` cost, each against the same sweep without it."""

import dataclasses
import importlib
import tempfile
from typing import Any

import numpy as np
import with_om
from catalog import CASES, digits_mlp
from harness import in_turns, table, timed
from recipes import plain
from workloads import WORKLOADS


def with_history(name: str, history: bool) -> float:
    return timed(with_om.sweep, dataclasses.replace(CASES[name](), history=history))[0]


def with_divergence(share: float) -> float:
    work = WORKLOADS["digits_mlp"]()
    doomed = round(share * work.side)
    rates = [*np.geomspace(1e-3, 0.1, work.side - doomed), *np.geomspace(1e15, 1e20, doomed)]
    seconds, result = timed(with_om.sweep, plain(work, grid=work.grid | {"learning_rate": rates}))
    diverged = result.findings["runs"].data["diverged"]
    if diverged != doomed * work.side:
        raise RuntimeError(f"{diverged} runs diverged, not {doomed * work.side}.")
    return seconds


def with_checkpoints(watched: bool) -> float:
    importlib.import_module("etils.epath")
    spent: list[int] = []
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "checkpoint": folder,
            "checkpoint_every": 10,
            "callback": lambda result: spent.append(result.steps_spent),
        }
        case = plain(digits_mlp(32, 16_000), options=options if watched else {})
        seconds = timed(with_om.sweep, case)[0]
    if seconds < 10:
        raise RuntimeError("The sweep ended before its first checkpoint. Give it more steps.")
    if watched and not spent:
        raise RuntimeError("The callback was never called.")
    return seconds


def toy() -> float:
    work = dataclasses.replace(WORKLOADS["rosenbrock"](), side=3, steps=1000)
    return timed(with_om.sweep, plain(work))[0]


# Each row is a title, what to time, and what to time it against.
FEATURES: dict[str, list[tuple[Any, ...]]] = {
    "history": [
        (
            f"{name}: default history, against none",
            (with_history, name, True),
            (with_history, name, False),
        )
        for name in ("digits_mlp", "fashion_mlp", "fashion_cnn")
    ],
    "divergence": [
        (
            "digits_mlp: half diverge early, against none",
            (with_divergence, 0.5),
            (with_divergence, 0),
        )
    ],
    "checkpoint": [
        (
            "digits_mlp for 16,000 steps: a checkpoint every 10 s and a callback, against neither",
            (with_checkpoints, True),
            (with_checkpoints, False),
        )
    ],
    "toy": [("a 3 × 3 grid on a toy loss", (toy,))],
}


def costs(*names: str) -> None:
    def row(title: str, *calls: Any) -> list[Any]:
        seconds, *base = in_turns(*calls)
        return [title, seconds, *((base[0], seconds / base[0]) if base else ("", ""))]

    if not FEATURES.keys() >= set(names):
        raise SystemExit(f"Choose from: {', '.join(FEATURES)}.")
    rows = (row(*each) for name in names or FEATURES for each in FEATURES[name])
    table("Features", ["case", "seconds", "against", "ratio"], rows)
