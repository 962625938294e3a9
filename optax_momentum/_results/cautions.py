"""Reasons not to trust the winner yet, each with the next step to take."""

from collections.abc import Iterator

import numpy as np

from optax_momentum._cells.grid import is_numeric
from optax_momentum._results.dataset import Trials, show
from optax_momentum._results.findings import Finding


def cautions(trials: Trials, best: int) -> Iterator[Finding]:
    for check in (edge, near_divergence, still_improving, overshoot):
        yield from check(trials, best)
    if names := trials.facts.untrained:
        listing = ", ".join(f"params{name}" for name in names[:3]) + ", ..." * (len(names) > 3)
        text = f"Integer leaves were not trained: {listing}."
        yield Finding("untrained", text, {"leaves": names}, "Make any that should be a float.")


def edge(trials: Trials, best: int) -> Iterator[Finding]:
    sides, tied = {}, np.flatnonzero(trials.badness == trials.badness[best])
    for name, value in trials.cells.values(best).items():
        axis = trials.cells.axes[name]
        # Where another value does exactly as well, there is no sign of more to gain.
        if is_numeric(axis) and len(axis) > 1 and np.ptp(trials.cells.codes(name, tied)) == 0:
            if value == axis.min() and value != 0:
                sides[name] = "low"
            elif value == axis.max() and not (name == "momentum" and value in (0, 1)):
                sides[name] = "high"
    if sides:
        values = trials.cells.values(best)
        ways = (
            f"{name} {'below' if side == 'low' else 'above'} {show(values[name])}"
            for name, side in sides.items()
        )
        yield Finding(
            "edge", "The winner is on the grid's edge.", sides, f"Try {' and '.join(ways)}."
        )


def near_divergence(trials: Trials, best: int) -> Iterator[Finding]:
    cells, diverged = trials.cells, trials.any_seed("diverged")
    same = {name: cells.codes(name) == cells.codes(name, best) for name in cells.axes}
    neighbours = []
    for name in filter(lambda name: is_numeric(cells.axes[name]), cells.axes):
        line = np.flatnonzero(sum(same.values()) - same[name] == len(same) - 1)
        line = line[np.argsort(cells.column(name, line))]
        place = int(np.flatnonzero(line == best)[0])
        neighbours += [int(c) for c in line[max(0, place - 1) : place + 2] if diverged[c]]
    if neighbours:
        yield Finding(
            "near_divergence",
            f"The winner is next to a cell that diverged ({trials.describe(neighbours[0])}).",
            {"cells": [trials.hyperparams(cell) for cell in neighbours]},
            "Move away from that cell for safety, or check the winner on more seeds.",
        )


def still_improving(trials: Trials, best: int) -> Iterator[Finding]:
    """Compares the last fifth of the curve with the fifth before it."""
    # Training loss goes on falling while a model overfits, so the scores' curve says more.
    validated = trials.facts.scored_on == "validation"
    held_out = validated and "eval_loss" in trials.dataset
    curve = trials.curve(best, "eval_loss" if held_out else "history")[1]
    if len(curve) < 5:
        return
    fifth = len(curve) // 5
    before, after = curve[-2 * fifth : -fifth], curve[-fifth:]
    fall, whole = before.mean() - after.mean(), curve[0] - after.mean()
    error = _noise(curve[-2 * fifth :]) * np.sqrt(2 / fifth) if trials.facts.noisy else 0
    # A loss that is a millionth of its start has arrived, however fast it still shrinks.
    shrinking = fall > 0.1 * abs(before.mean()) and abs(after.mean()) > 1e-6 * abs(curve[0])
    if whole > 0 and fall > 2.5 * error and (shrinking or fall > 0.02 * whole):
        yield Finding(
            "still_improving",
            f"Its {'validation' if held_out else 'training'} loss was still falling at the end, "
            f"from {before.mean():.3g} to {after.mean():.3g} over the last two fifths.",
            {"before": float(before.mean()), "after": float(after.mean())},
            "A longer run may do better, or overfit: sweep with eval_history=True to see which."
            if validated and not held_out
            else "Raise steps: a longer run may have another winner.",
        )


def overshoot(trials: Trials, best: int) -> Iterator[Finding]:
    """Looks for a rise that gives back a good part of the fall before it."""
    steps, curve = trials.curve(best)
    if len(curve) < 3:
        return
    lowest = np.minimum.accumulate(curve)
    rise, fall = curve - lowest, curve[0] - lowest
    noise = _noise(curve) if trials.facts.noisy else 0
    share = 0.25 if trials.facts.noisy else 0.1
    floor = max(6 * noise, 1e-4 * abs(curve[0]))
    shot = (rise > share * fall) & (rise > floor) & (fall > floor)
    if trials.facts.noisy and lowest[-1] > 0:  # A larger loss has larger noise.
        shot &= np.log(curve / lowest) > 4 * _noise(np.log(curve))
    if shot.any():
        peak = int(np.where(shot, rise, 0).argmax())
        yield Finding(
            "overshoot",
            f"It overshot: its training loss fell to {lowest[peak]:.3g}, then shot up to "
            f"{curve[peak]:.3g} at step {steps[peak]:,}.",
            {"step": int(steps[peak]), "low": float(lowest[peak]), "peak": float(curve[peak])},
            "For a steadier run, lower learning_rate.",
        )


def _noise(curve: np.ndarray) -> float:
    """The standard deviation of a point about the trend, undisturbed by a few spikes."""
    jumps = np.diff(curve)
    return float(np.median(np.abs(jumps - np.median(jumps))) * 1.4826 / np.sqrt(2))
