"""Reasons not to trust the winner yet, each with the next step to take."""

from collections.abc import Iterator

import numpy as np

from optax_momentum._cells.grid import is_numeric
from optax_momentum._results import edges
from optax_momentum._results.failures import unbounded
from optax_momentum._results.findings import Finding
from optax_momentum._results.trials import Trials
from optax_momentum._results.words import curve_title, digits, show


def cautions(trials: Trials, best: int) -> Iterator[Finding]:
    if not trials.stalled(best):  # Otherwise there is no winner to refine.
        yield from edge(trials, best)
        yield from near_divergence(trials, best)
        yield from list(unbounded(trials, best)) or still_improving(trials, best)
        yield from overshoot(trials, best)


def setup(trials: Trials) -> Iterator[Finding]:
    """What is amiss in the problem itself, however its runs end."""
    if trials.facts.noisy_scores:
        yield Finding(
            "noisy_scores",
            "A score was computed with random noise on, as in training. That favours the cells "
            "with the least noise, such as no dropout.",
            {},
            "Score without it in evaluate"
            + ("." if trials.facts.of_training else ', and return "loss" from there too.'),
        )
    if names := trials.facts.untrained:
        listing = ", ".join(f"params{name}" for name in names[:3]) + ", ..." * (len(names) > 3)
        text = f"Integer leaves were not trained: {listing}."
        yield Finding("untrained", text, {"leaves": names}, "Make any that should be a float.")


def edge(trials: Trials, best: int) -> Iterator[Finding]:
    if ends := edges.open_ends(trials, best):
        yield Finding(
            "edge",
            "The winner is on the grid's edge.",
            {end.axis: end.side for end in ends},
            f"Try {edges.advice(ends)}.",
        )


def near_divergence(trials: Trials, best: int) -> Iterator[Finding]:
    cells, diverged = trials.cells, trials.any_seed("diverged")
    neighbours = []
    for name in filter(lambda name: is_numeric(cells.axes[name]), sorted(cells.axes)):
        line = trials.line(best, name)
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
    facts = trials.facts
    validated = facts.scored_on == "validation"
    name: str | None = "eval_loss" if validated and "eval_loss" in trials.curves else "history"
    sign = 1
    if not facts.descends or name not in trials.curves:
        name, sign = trials.metric_curve, 1 if facts.mode == "min" else -1
    curve = sign * trials.curve(best, name)[1]
    if name is None or len(curve) < 5:
        return
    fifth = len(curve) // 5
    before, after = curve[-2 * fifth : -fifth], curve[-fifth:]
    fall, whole = before.mean() - after.mean(), curve[0] - after.mean()
    error = _noise(curve[-2 * fifth :]) * np.sqrt(2 / fifth) if trials.facts.noisy else 0
    # A loss that is a millionth of its start has arrived, however fast it still shrinks.
    shrinking = fall > 0.1 * abs(before.mean()) and abs(after.mean()) > 1e-6 * abs(curve[0])
    if whole > 0 and fall > 2.5 * error and (shrinking or fall > 0.02 * whole):
        old, new = sign * float(before.mean()), sign * float(after.mean())
        shown = digits(old, new, least=3)
        yield Finding(
            "still_improving",
            f"Its {curve_title(name, facts.scored_on)} was still "
            f"{'falling' if sign > 0 else 'rising'} at the end, from {old:.{shown}g} to "
            f"{new:.{shown}g} over the last two fifths.",
            {"before": old, "after": new, "curve": name},
            "A longer run may do better, or overfit: sweep with eval_history=True to see which."
            if validated and not name.startswith("eval_")
            else f"Raise {facts.unit}s: a longer run may have another winner.",
        )


def overshoot(trials: Trials, best: int) -> Iterator[Finding]:
    """Looks for a rise that gives back a good part of the fall before it."""
    points, curve = trials.descent(best)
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
        low, high = float(lowest[peak]), float(curve[peak])
        shown = digits(low, high, least=3)
        unit, swing = trials.facts.unit, points[shot.argmax()] * trials.paces[best]
        advice, values = _steadier(trials, best, max(1, round(swing)))
        yield Finding(
            "overshoot",
            f"It overshot: its training loss fell to {low:.{shown}g}, then shot up to "
            f"{high:.{shown}g} at {unit} {trials.moment(points[peak])}.",
            {unit: points[peak].item(), "low": low, "peak": high, "try": values},
            f"For a steadier run, {advice}.",
        )


def _steadier(trials: Trials, best: int, swing: int) -> tuple[str, dict[str, float]]:
    """How to calm a run whose loss first shot up at step `swing`, and any values to try.

    While heavy ball swings, its loss shrinks by a factor of γ a step whatever η is. So it is γ
    that must fall, until a swing of that length gives back almost nothing.
    """
    momentum = float(trials.cells.momenta(best))
    rate = trials.hyperparams(best).get("learning_rate")
    swept = "momentum" in trials.cells.axes and "momentum" not in trials.ignored(best)
    if swept and momentum <= 0:
        return (
            f"lower {trials.rate_axis if trials.rate_axis in trials.cells.axes else 'its rate'}",
            {},
        )
    if not trials.facts.default_optimizer:
        if swept:
            return "lower momentum", {}
        return "lower the optimizer's momentum if it has any, or else its learning rate", {}
    # The curve is sampled, and may miss the first swing. So the memory is at least cut to a third.
    calmer = min(1e-3 ** (1 / swing), 1 - 3 * (1 - min(momentum, 0.999)))
    values = {"momentum": max(0.0, round(1 - float(f"{1 - calmer:.1g}"), 6))}
    if isinstance(rate, int | float):  # The stability limit falls with 1 + γ, so η must too.
        values["learning_rate"] = float(
            f"{0.9 * rate * (1 + values['momentum']) / (1 + momentum):.2g}"
        )
    listing = " with ".join(f"{name}={show(value)}" for name, value in values.items())
    return f"lower momentum: try {listing}", values


def _noise(curve: np.ndarray) -> float:
    """The standard deviation of a point about the trend, undisturbed by a few spikes."""
    jumps = np.diff(curve)
    return float(np.median(np.abs(jumps - np.median(jumps))) * 1.4826 / np.sqrt(2))
