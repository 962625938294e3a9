"""One method against another, each at its best, and whether the runs can settle which is better."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from optax_momentum._results.edges import End, advice, open_ends
from optax_momentum._results.findings import Finding, alike
from optax_momentum._results.profiles import is_sampled
from optax_momentum._results.trials import Trials
from optax_momentum._results.words import digits

Ends = Callable[[int, np.ndarray], list[End]]  # From a side's best cell and the side's mask.

_NO_PRUNING = "To settle it, sweep without prune."


class Side(NamedTuple):
    """The cells of one method, and the report's words for them."""

    noun: str  # It follows "the best".
    cells: np.ndarray  # A mask.


class Doubt(NamedTuple):
    """Why a side that is behind has not lost."""

    reason: str  # It follows "since".
    next_step: str | None = None
    edges: tuple[End, ...] = ()


def momentum(trials: Trials, ends: Ends | None = None) -> Iterator[Finding]:
    plain, sgd = trials.cells.momenta() == 0, trials.facts.default_optimizer
    own = _one_optimizer(trials, "momentum", ~plain, plain)
    method = Side("cell with momentum", own & ~plain)
    baseline = Side("plain SGD" if sgd else "cell with momentum=0", own & plain)
    yield from compare(trials, "Momentum", method, baseline, ends)


def nesterov(trials: Trials) -> Iterator[Finding]:
    if "nesterov" in trials.cells.axes:
        # At γ = 0 the two are one method.
        moving = (trials.cells.momenta() != 0) | ~trials.takes("momentum")
        on = trials.cells.column("nesterov").astype(bool)
        moving &= _one_optimizer(trials, "nesterov", moving & on, moving & ~on)
        noun = "heavy ball" if trials.facts.default_optimizer else "cell with nesterov=False"
        method = Side("cell with nesterov=True", moving & on)
        yield from compare(trials, "Nesterov", method, Side(noun, moving & ~on))


def _one_optimizer(trials: Trials, axis: str, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The cells of the best optimizer that takes `axis` and has cells on both sides.

    Across optimizers, a gap could be theirs and not the axis's.
    """
    able = trials.takes(axis)
    for own in trials.rivals.values():
        able[own] &= (own & one).any() and (own & other).any()
    return able if (best := trials.best(able)) is None else able & trials.kin(best)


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
        step = for_absent(trials, missing)
        yield Finding(kind, f"{opening}: no {missing.noun} completed.", {"helped": None}, step)
        return
    steps, old_steps = _time_to_reach(trials, new, old), _time_to_reach(trials, old, old)
    if level := is_level(trials, new, old):
        ahead = steps is not None and old_steps is not None and steps < 2 / 3 * old_steps
    else:
        ahead = bool(trials.badness[new] < trials.badness[old])
    doubt = find_doubt(trials, *((method, baseline) if ahead else (baseline, method)), ends)
    shown = digits(trials.score(new), trials.score(old))
    scores = (
        f"{trials.facts.metric} {trials.score(new):.{shown}g} against "
        f"{trials.score(old):.{shown}g} for the best {baseline.noun} ({trials.describe(old)})"
    )
    if doubt:
        text = f"{opening}, since {doubt.reason}. So far: {scores}."
    else:
        text = f"{name} {_verdict(trials, ahead, level)}: {scores}"
        if level:
            text += ", a tie" if trials.score(new) == trials.score(old) else ", too close to call"
        text += f".{_speed(trials, steps, old_steps)}"
    data: dict[str, Any] = {
        "helped": None if doubt else ahead,
        "edges": [(edge.axis, edge.side) for edge in doubt.edges] if doubt else [],
        "hyperparams": trials.hyperparams(new),
        "score": trials.score(new),
        f"{trials.facts.unit}s": steps,
        "baseline_hyperparams": trials.hyperparams(old),
        "baseline_score": trials.score(old),
        f"baseline_{trials.facts.unit}s": old_steps,
    }
    yield Finding(kind, text, data, doubt.next_step if doubt else None)


def find_doubt(trials: Trials, leader: Side, loser: Side, ends: Ends | None = None) -> Doubt | None:
    """What keeps `loser` from having had its chance, if anything. Each side has a best cell."""
    best, its_best = trials.best(leader.cells), trials.best(loser.cells)
    assert best is not None
    assert its_best is not None
    if trials.stalled(best) and trials.stalled(its_best):
        return Doubt("neither side beat the start")
    if edges := (ends or functools.partial(open_ends, trials))(its_best, loser.cells):
        return Doubt(
            f"the best {loser.noun} is at the edge of what was tried",
            f"Add {advice(edges)}.",
            tuple(edges),
        )
    if _was_pruned(trials, loser):
        return Doubt(f"pruning may have stopped the best {loser.noun}", _NO_PRUNING)
    if ends is None and _may_be_the_draw(trials, leader, loser, its_best):
        return Doubt(
            "the luck of which cells were sampled could explain it",
            "Sample more cells, or sweep a grid around each side's best.",
        )
    return None


def _may_be_the_draw(trials: Trials, leader: Side, loser: Side, its_best: int) -> bool:
    """Whether, of two equal methods, one would hold that many of the top places one time in 20."""
    if not any(is_sampled(trials, name) for name in trials.varied):
        return False
    ours, theirs = leader.cells & trials.distinct, loser.cells & trials.distinct
    ahead = np.sum(ours & (trials.badness < trials.badness[its_best]))
    return bool((ours.sum() / (ours.sum() + theirs.sum())) ** ahead > 0.05)


def for_absent(trials: Trials, side: Side) -> str:
    """What to do about a side of which no cell completed."""
    return _NO_PRUNING if _was_pruned(trials, side) else lower_rates(trials)


def lower_rates(trials: Trials) -> str:
    if trials.rate_axis not in trials.cells.axes:
        return "Try it with a lower learning rate."
    return f"Add lower values of {trials.rate_axis}."


def _verdict(trials: Trials, helped: bool, level: bool) -> str:
    verdict = "helped" if helped else "did not help"
    if level:
        verdict += " only in speed" if helped else " measurably"
    if len(trials.cells.axes.get(trials.rate_axis, ())) == 1:
        verdict += f" at this one {trials.rate_axis}"
    return verdict


def _speed(trials: Trials, steps: float | None, old_steps: float | None) -> str:
    if old_steps is None:
        return ""
    if steps is None:
        return " It never got to that run's final training loss and stayed there."
    return (
        f" It took {trials.span(steps)} to reach that run's final training loss; "
        f"that run took {trials.moment(old_steps)}."
    )


def _was_pruned(trials: Trials, side: Side) -> bool:
    """A cell that was stopped because it diverged on another seed had its chance."""
    return bool((side.cells & trials.any_seed("pruned") & ~trials.any_seed("diverged")).any())


def is_level(trials: Trials, one: int, other: int) -> bool:
    """Whether two cells' scores differ only by rounding, or by the luck of the seeds."""
    start = trials.curve(other)[1][:1]
    floor = 1e-12 * np.abs(start).sum() if trials.facts.metric == "loss" else 0
    if np.isclose(trials.score(one), trials.score(other), rtol=1e-5, atol=floor):
        return True
    better, worse = sorted((one, other), key=lambda cell: trials.badness[cell])
    return len(trials.seeds) > 1 and bool(alike(trials, better, np.array([worse]))[0])


def _time_to_reach(trials: Trials, cell: int, baseline: int) -> float | None:
    """When `cell`'s training loss got down to `baseline`'s final one."""
    (steps, curve), (_, target) = trials.descent(cell), trials.descent(baseline)
    if min(len(curve), len(target)) < 2:
        return None
    if trials.facts.noisy:
        curve, target = _trailing_mean(curve), _trailing_mean(target)
    else:  # A swing through the minimum is not an arrival: it has to stay there.
        curve = np.maximum.accumulate(curve[::-1])[::-1]
    reached = np.flatnonzero(curve <= target[-1] + 1e-6 * abs(target[-1]))
    return steps[reached[0]].item() if reached.size else None


def _trailing_mean(curve: np.ndarray) -> np.ndarray:
    width = max(1, len(curve) // 10)
    sums = np.convolve(curve, np.ones(width))[: len(curve)]
    return np.asarray(sums / np.minimum(np.arange(1, len(curve) + 1), width))
