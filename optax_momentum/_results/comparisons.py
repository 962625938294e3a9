"""One method against another, each at its best, and whether the runs can settle which is better."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from optax_momentum._results.dataset import Trials, count, digits
from optax_momentum._results.edges import End, open_ends
from optax_momentum._results.findings import Finding, alike

Ends = Callable[[int, np.ndarray], list[End]]  # From a side's best cell and the side's mask.

_NO_PRUNING = "To settle it, sweep without prune."


class Side(NamedTuple):
    """The cells of one method, and the report's words for them."""

    noun: str  # It follows "the best".
    cells: np.ndarray  # A mask.


def momentum(trials: Trials, ends: Ends | None = None) -> Iterator[Finding]:
    plain, sgd = trials.cells.momenta() == 0, trials.facts.default_optimizer
    method = Side("cell with momentum", ~plain)
    baseline = Side("plain SGD" if sgd else "cell with momentum=0", plain)
    yield from compare(trials, "Momentum", method, baseline, ends)


def nesterov(trials: Trials) -> Iterator[Finding]:
    if "nesterov" in trials.cells.axes:
        # At γ = 0 the two are one method.
        moving, on = trials.cells.momenta() != 0, trials.cells.column("nesterov").astype(bool)
        noun = "heavy ball" if trials.facts.default_optimizer else "cell with nesterov=False"
        method = Side("cell with nesterov=True", moving & on)
        yield from compare(trials, "Nesterov", method, Side(noun, moving & ~on))


def compare(
    trials: Trials, name: str, method: Side, baseline: Side, ends: Ends | None = None
) -> Iterator[Finding]:
    """The best cell of `method`, which is called `name`, against the best of `baseline`.

    A side has lost only if it had its chance, so there is no verdict while its best is at an edge
    or some of its cells were pruned. `ends` finds the edges where the search is not in `trials`.
    """
    new, old = trials.best(method.cells), trials.best(baseline.cells)
    if not (method.cells.any() and baseline.cells.any()) or (new is None and old is None):
        return
    kind, opening = name.lower(), f"{name} has no verdict"
    if new is None or old is None:
        missing = method if new is None else baseline
        step = _NO_PRUNING if _was_pruned(trials, missing) else lower_rates(trials)
        yield Finding(kind, f"{opening}: no {missing.noun} completed.", {"helped": None}, step)
        return
    steps, old_steps = _steps_to_reach(trials, new, old), _steps_to_reach(trials, old, old)
    if level := _level(trials, new, old):
        ahead = steps is not None and old_steps is not None and steps < 2 / 3 * old_steps
    else:
        ahead = bool(trials.badness[new] < trials.badness[old])
    loser, its_best = (baseline, old) if ahead else (method, new)
    edges = (ends or functools.partial(open_ends, trials))(its_best, loser.cells)
    doubt, next_step = None, None
    if trials.stalled(new) and trials.stalled(old):
        doubt, edges = "neither side beat the start", []
    elif edges:
        doubt = f"the best {loser.noun} is at the edge of what was tried"
        next_step = f"Add {' and '.join(edge.advice for edge in edges)}."
    elif _was_pruned(trials, loser):
        doubt, next_step = f"pruning may have stopped the best {loser.noun}", _NO_PRUNING
    shown = digits(trials.score(new), trials.score(old))
    scores = (
        f"{trials.facts.metric} {trials.score(new):.{shown}g} against "
        f"{trials.score(old):.{shown}g} for the best {baseline.noun} ({trials.describe(old)})"
    )
    if doubt:
        text = f"{opening}, since {doubt}. So far: {scores}."
    else:
        text = f"{name} {_verdict(trials, ahead, level)}: {scores}"
        if level:
            text += ", a tie" if trials.score(new) == trials.score(old) else ", too close to call"
        text += f".{_speed(steps, old_steps)}"
    data: dict[str, Any] = {
        "helped": None if doubt else ahead,
        "edges": [(edge.axis, edge.side) for edge in edges],
        "hyperparams": trials.hyperparams(new),
        "score": trials.score(new),
        "steps": steps,
        "baseline_hyperparams": trials.hyperparams(old),
        "baseline_score": trials.score(old),
        "baseline_steps": old_steps,
    }
    yield Finding(kind, text, data, next_step)


def lower_rates(trials: Trials) -> str:
    return f"Add lower values of {trials.rate_axis}."


def _verdict(trials: Trials, helped: bool, level: bool) -> str:
    verdict = "helped" if helped else "did not help"
    if level:
        verdict += " only in speed" if helped else " measurably"
    if len(trials.cells.axes.get(trials.rate_axis, ())) == 1:
        verdict += f" at this one {trials.rate_axis}"
    return verdict


def _speed(steps: int | None, old_steps: int | None) -> str:
    if old_steps is None:
        return ""
    if steps is None:
        return " It never got to that run's final training loss and stayed there."
    return (
        f" It took {count(steps, 'step')} to reach that run's final training loss; "
        f"that run took {old_steps:,}."
    )


def _was_pruned(trials: Trials, side: Side) -> bool:
    """A cell that was stopped because it diverged on another seed had its chance."""
    return bool((side.cells & trials.any_seed("pruned") & ~trials.any_seed("diverged")).any())


def _level(trials: Trials, one: int, other: int) -> bool:
    """Whether two cells' scores differ only by rounding, or by the luck of the seeds."""
    start = trials.curve(other)[1][:1]
    floor = 1e-12 * np.abs(start).sum() if trials.facts.metric == "loss" else 0
    if np.isclose(trials.score(one), trials.score(other), rtol=1e-5, atol=floor):
        return True
    better, worse = sorted((one, other), key=lambda cell: trials.badness[cell])
    return len(trials.seeds) > 1 and bool(alike(trials, better, np.array([worse]))[0])


def _steps_to_reach(trials: Trials, cell: int, baseline: int) -> int | None:
    """When `cell`'s training loss got down to `baseline`'s final one."""
    (steps, curve), (_, target) = trials.curve(cell), trials.curve(baseline)
    if min(len(curve), len(target)) < 2:
        return None
    if trials.facts.noisy:
        curve, target = _trailing_mean(curve), _trailing_mean(target)
    else:  # A swing through the minimum is not an arrival: it has to stay there.
        curve = np.maximum.accumulate(curve[::-1])[::-1]
    reached = np.flatnonzero(curve <= target[-1] + 1e-6 * abs(target[-1]))
    return int(steps[reached[0]]) if reached.size else None


def _trailing_mean(curve: np.ndarray) -> np.ndarray:
    width = max(1, len(curve) // 10)
    sums = np.convolve(curve, np.ones(width))[: len(curve)]
    return np.asarray(sums / np.minimum(np.arange(1, len(curve) + 1), width))
