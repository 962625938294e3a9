"""What a sweep found: the winner, and how it compares."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from optax_momentum._engine.table import STATUSES
from optax_momentum._results.dataset import Trials, count, show

LOWER_RATES = "Try a learning_rate 10 to 100 times lower, or let om.tune find the range."
ADD_RATES = "Add lower values of learning_rate."


@dataclasses.dataclass(frozen=True)
class Finding:
    """One statement of the report.

    Attributes:
        kind: Its key in `result.findings`.
        text: What was found.
        data: The same, as plain values.
        next_step: What to do about it, if anything.
    """

    kind: str
    text: str
    data: dict[str, Any]
    next_step: str | None = None


def standings(trials: Trials) -> Iterator[Finding]:
    best = trials.best()
    if best is None:
        yield no_winner(trials)
    else:
        yield _winner(trials, best)
        yield from _runners_up(trials)
    yield statuses(trials)
    if best is not None:
        yield from _momentum(trials)
        yield from _nesterov(trials)
        yield from _seeds(trials, best)


def no_winner(trials: Trials) -> Finding:
    steps_run, facts = trials["steps_run"], trials.facts
    every = " on every seed" * (len(trials.seeds) > 1)
    if (trials["status"] == "complete").all(axis=1).any():
        text, fix = (
            f"{facts.metric} is not finite in any cell.",
            "Check evaluate, or choose another metric.",
        )
    elif not steps_run.any():
        text = "No cell completed: the loss is not finite at the start."
        fix = "Check the data and the starting parameters for NaN."
    elif (steps_run == facts.steps).all():
        text = "No cell completed: all trained to the end, but no final loss is finite."
        fix = "Check eval_data for NaN, or try a lower learning_rate."
    elif (trials["status"] == "pruned").all(axis=1).any():
        text = f"No cell completed{every}: all that survived pruning diverged later."
        fix = "Prune later or less, with om.Pruning's first and survivors."
    else:
        text, fix = f"No cell completed{every}: the runs diverged.", LOWER_RATES
    return Finding("no_winner", text, {}, fix)


def _winner(trials: Trials, best: int) -> Finding:
    facts, cells = trials.facts, trials.cells
    scores = {name: float(trials[name][best].mean()) for name in facts.scores}
    data: dict[str, Any] = {
        "hyperparams": trials.hyperparams(best),
        "scores": scores,
        "metric": facts.metric,
        "mode": facts.mode,
        "scored_on": facts.scored_on,
    }
    basis = f"{'lowest' if facts.mode == 'min' else 'highest'} {facts.metric}"
    basis += f" on {facts.scored_on} data" if facts.scored_on != "no" else " in training"
    basis += f", mean of {len(trials.seeds)} seeds" * (len(trials.seeds) > 1)
    values = ", ".join(f"{k}={show(v)}" for k, v in trials.named(best, data["hyperparams"]).items())
    momentum = float(cells.momenta(best))
    if (
        facts.default_optimizer
        and 0 != momentum < 1
        and cells.axes.get("learning_rate", np.zeros(0)).dtype != object
    ):
        data["effective_learning_rate"] = float(cells.argument("learning_rate", best)) / (
            1 - momentum
        )
        values += f" (effective rate {show(data['effective_learning_rate'])})"
    lines = [
        f"Best of {count(cells.size, 'cell')} after {count(facts.steps, 'step')} ({basis}):",
        values,
        ", ".join(f"{name} {value:.4g}" for name, value in scores.items()),
    ]
    return Finding("winner", "\n".join(lines), data)


def _runners_up(trials: Trials) -> Iterator[Finding]:
    order = [
        int(c) for c in np.argsort(trials.badness, kind="stable")[1:4] if trials.badness[c] < np.inf
    ]
    if order:
        lines = [
            f"{trials.describe(c)}: {trials.facts.metric} {trials.score(c):.4g}" for c in order
        ]
        rows = [{"hyperparams": trials.hyperparams(c), "score": trials.score(c)} for c in order]
        yield Finding("runners_up", "\n".join(["Runners-up:", *lines]), {"cells": rows})


def statuses(trials: Trials, *more: Trials) -> Finding:
    status = np.concatenate([part["status"].ravel() for part in (trials, *more)])
    counts = {name: int((status == name).sum()) for name in STATUSES}
    text = f"{counts['diverged']:,} of {status.size:,} runs diverged"
    if counts["pruned"]:
        share = trials.facts.steps_spent / (status.size * trials.facts.steps)
        text += f" and {counts['pruned']:,} were pruned, at {share:.0%} of a full sweep's steps"
    return Finding("runs", text + ".", counts)


def _momentum(trials: Trials) -> Iterator[Finding]:
    plain = trials.cells.momenta() == 0
    yield from _compare(trials, "momentum", ("Momentum", ~plain), ("plain SGD", plain))


def _nesterov(trials: Trials) -> Iterator[Finding]:
    if "nesterov" in trials.cells.axes:
        # At γ = 0 the two are one method.
        moving, nesterov = trials.cells.momenta() != 0, trials.cells.column("nesterov").astype(bool)
        yield from _compare(
            trials, "nesterov", ("Nesterov", moving & nesterov), ("heavy ball", moving & ~nesterov)
        )


def _compare(
    trials: Trials, kind: str, method: tuple[str, np.ndarray], baseline: tuple[str, np.ndarray]
) -> Iterator[Finding]:
    """The best cell of one method against the best of another."""
    (name, ours), (other, theirs) = method, baseline
    if not (ours.any() and theirs.any()):
        return
    new, old = trials.best(ours), trials.best(theirs)
    if new is None or old is None:
        if new is not None:
            text = f"{name} cannot be compared with {other}, of which no run completed."
            yield Finding(kind, text, {"helped": None}, ADD_RATES)
        elif old is not None:
            yield Finding(
                kind, f"{name} did not help: none of its runs completed.", {"helped": False}
            )
        return
    steps, old_steps = _steps_to_reach(trials, new, old), _steps_to_reach(trials, old, old)
    level = _level(trials, new, old)
    if level:
        helped = steps is not None and old_steps is not None and steps < 2 / 3 * old_steps
    else:
        helped = bool(trials.badness[new] < trials.badness[old])
    verdict = "helped" if helped else "did not help"
    if level:
        verdict += " only in speed" if helped else " measurably"
    survivor = " to survive pruning" * bool(trials.any_seed("pruned")[theirs].any())
    text = (
        f"{name} {verdict}: {trials.facts.metric} "
        f"{trials.score(new):.4g} against {trials.score(old):.4g} for the best {other}{survivor} "
        f"({trials.describe(old)}){', too close to call' * level}."
    )
    if old_steps is not None:
        text += (
            " It never reached that run's final training loss."
            if steps is None
            else f" It took {count(steps, 'step')} to reach that run's final training loss; "
            f"that run took {old_steps:,}."
        )
    data = {
        "helped": helped,
        "hyperparams": trials.hyperparams(new),
        "score": trials.score(new),
        "steps": steps,
        "baseline_hyperparams": trials.hyperparams(old),
        "baseline_score": trials.score(old),
        "baseline_steps": old_steps,
    }
    yield Finding(kind, text, data)


def _level(trials: Trials, one: int, other: int) -> bool:
    """Whether two cells' scores differ only by rounding, or by the luck of the seeds."""
    start = trials.curve(other)[1][:1]
    floor = 1e-12 * np.abs(start).sum() if trials.facts.metric == "loss" else 0
    if np.isclose(trials.score(one), trials.score(other), rtol=1e-5, atol=floor):
        return True
    better, worse = sorted((one, other), key=lambda cell: trials.badness[cell])
    return len(trials.seeds) > 1 and bool(_like(trials, better, np.array([worse]))[0])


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


def _seeds(trials: Trials, best: int) -> Iterator[Finding]:
    if len(trials.seeds) < 2:
        return
    scores, metric = trials[trials.facts.metric][best], trials.facts.metric
    others = np.argsort(trials.badness, kind="stable")[1 : np.sum(trials.badness < np.inf)]
    ties = others[_like(trials, best, others)].tolist()
    spread = float(scores.std(ddof=1))
    text = f"Over seeds, the winner's {metric} is {scores.mean():.4g} +/- {spread:.2g} (s.d.). "
    if not np.ptp(trials[metric][[best, *others]], axis=1).any():
        text += "The seeds changed nothing: for that, give the problem init, batch_size or keys."
    elif ties:
        text += f"Paired by seed, {count(len(ties), 'other cell')} cannot be told from it: "
        text += "; ".join(map(trials.describe, ties[:2])) + ("; ..." if len(ties) > 2 else ".")
    elif others.size:
        text += "Paired by seed, it beats every other cell."
    data = {"std": spread, "scores": scores.tolist(), "ties": [trials.hyperparams(c) for c in ties]}
    yield Finding("seeds", text.rstrip(), data)


def _like(trials: Trials, best: int, others: np.ndarray) -> np.ndarray:
    """Which of `others` a paired t-test, two-sided at 5%, cannot tell from `best`."""
    from scipy.special import stdtrit  # Slow to load.

    scores, seeds = trials[trials.facts.metric], len(trials.seeds)
    gaps = (scores[others] - scores[best]) * (1 if trials.facts.mode == "min" else -1)
    with np.errstate(over="ignore", invalid="ignore"):
        margin = stdtrit(seeds - 1, 0.975) * gaps.std(axis=1, ddof=1) / np.sqrt(seeds)
        # One huge loss inflates the variance, and would excuse a cell that is always far off.
        always_far = gaps.min(axis=1) > 5 * scores[best].std(ddof=1)
        return np.asarray((gaps.mean(axis=1) <= margin) & ~always_far)
