"""`om.sweep` against the four hand-written forms, and what its features cost."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

import by_hand
import numpy as np
from harness import REPEATS, fresh, in_turns, table, timed_sweep
from workloads import OTHERS, WORKLOADS

EVERY = WORKLOADS | OTHERS
_PATIENCE = float(os.environ.get("PATIENCE", "20"))


def ours(name: str, history: int | None = 0) -> float:
    return timed_sweep(EVERY[name](), history=history)[0]


def theirs(name: str, form: str) -> tuple[float, bool]:
    return by_hand.sweep(EVERY[name](), form, _PATIENCE)


def _race(name: str) -> list[Any]:
    own = [fresh(ours, name)]
    times = {form: [fresh(theirs, name, form)] for form in by_hand.FORMS}
    # A form that is far behind is not worth its repeats.
    close = [f for f in times if times[f][0][0] < 1.5 * min(t[0][0] for t in times.values())]
    for _ in range(REPEATS - 1):
        own.append(fresh(ours, name))
        for form in close:
            times[form].append(fresh(theirs, name, form))
    seconds = float(np.median(own))
    medians = {form: float(np.median([t for t, _ in runs])) for form, runs in times.items()}
    shown = [
        f"{'~' * any(scaled for _, scaled in times[form])}{median:,.{int(median < 100)}f}"
        for form, median in medians.items()
    ]
    ratios = min(medians.values()) / seconds, medians["vmap + scan"] / seconds
    return [name, *shown, f"{seconds:.1f}", *ratios]


def _races(title: str, names: Iterable[str]) -> None:
    header = ["workload", *by_hand.FORMS, "om.sweep", "× fastest", "× vmap + scan"]
    table(
        f"{title}: seconds, with compilation (~ is scaled from a part)", header, map(_race, names)
    )


def main_workloads(*names: str) -> None:
    _races("Sweeps", names or WORKLOADS)


def other_workloads(*names: str) -> None:
    _races("Other models", names or OTHERS)


def toy() -> float:
    work = dataclasses.replace(WORKLOADS["rosenbrock"](), side=3, steps=1000)
    return timed_sweep(work)[0]


def digits_with_divergence(share: float) -> float:
    work = WORKLOADS["digits_mlp"]()
    doomed = round(share * work.side)
    rates = [*np.geomspace(1e-3, 0.1, work.side - doomed), *np.geomspace(1e15, 1e20, doomed)]
    seconds, result = timed_sweep(work, work.grid | {"learning_rate": rates})
    diverged = result.findings["runs"].data["diverged"]
    if diverged != doomed * work.side:
        raise RuntimeError(f"{diverged} runs diverged, not {doomed * work.side}.")
    return seconds


def features() -> None:
    def rows() -> Iterator[list[Any]]:
        for name in ("digits_mlp", "fashion_mlp", "fashion_cnn"):
            base, seconds = in_turns((ours, name, 0), (ours, name, None))
            yield [f"{name}: default history, against none", seconds, base, seconds / base]
        base, seconds = in_turns((digits_with_divergence, 0), (digits_with_divergence, 0.5))
        yield ["digits_mlp: half diverge early, against none", seconds, base, seconds / base]
        yield ["a 3 × 3 grid on a toy loss", *in_turns((toy,)), "", ""]

    table("Features", ["case", "seconds", "against", "ratio"], rows())
