"""What a sweep found: the winner, and the cells that come close to it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from optax_momentum._engine.table import STATUSES
from optax_momentum._results.trials import Trials
from optax_momentum._results.words import count, show


@dataclasses.dataclass(frozen=True)
class Finding:
    """One statement of the report.

    Attributes:
        kind: Its key in `result.findings`.
        text: What was found.
        data: The same, as plain values.
        next_step: What to do about it, if anything.

    Examples:
        >>> problem = om.Problem(lambda theta: theta**2, 1.0)
        >>> result = om.sweep(problem, {"learning_rate": [0.01, 0.1], "momentum": 0}, steps=9)
        >>> finding = result.findings["edge"]
        >>> finding.data, finding.next_step
        ({'learning_rate': 'high'}, 'Try learning_rate above 0.1.')
    """

    kind: str
    text: str
    data: dict[str, Any]
    next_step: str | None = None


def winner(trials: Trials, best: int) -> Finding:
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
    named = trials.named(best, data["hyperparams"])
    values = ", ".join(f"{name}={trials.shown(name, value)}" for name, value in named.items())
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
    title = "Least bad" if trials.stalled(best) else "Best"
    field = count(int(trials.distinct.sum()), "cell")
    if trials.partial:
        title = "Best so far"
        field = count(int(np.sum(trials.distinct & ~trials.any_seed("pending"))), "finished cell")
    lines = [
        f"{title} of {field} after {trials.span(facts.epochs or facts.steps)} ({basis}):",
        values,
        ", ".join(
            f"{name} {value:.{trials.digits if name == facts.metric else 4}g}"
            for name, value in scores.items()
        ),
    ]
    return Finding("winner", "\n".join(lines), data)


def ties(trials: Trials, best: int) -> Iterator[Finding]:
    metric, (first, second) = trials.facts.metric, trials.standings.T
    tied = (first == first[best]) & trials.distinct
    if (number := int(tied.sum())) < 2:
        return
    wholly = int(np.sum(tied & (second == second[best])))
    text = f"{number:,} cells tie at {metric} {trials.score(best):.{trials.digits}g}. "
    if wholly < number:
        text += "The lowest loss breaks the tie"
        text += f", but {wholly:,} of them tie in that too. " if wholly > 1 else "."
    if wholly > 1:
        text += "The one shown is only the first when their values are sorted."
    yield Finding("ties", text, {"cells": number, "unbroken": wholly if wholly > 1 else 0})


def runners_up(trials: Trials) -> Iterator[Finding]:
    metric, order = trials.facts.metric, trials.contenders[1:4].tolist()
    if not order:
        return
    first = trials.standings[:, 0]
    lines = [
        f"{trials.describe(cell)}: {metric} {trials.score(cell):.{trials.digits}g}"
        + " (tied)" * bool(first[cell] == first[trials.contenders[0]])
        for cell in order
    ]
    rows = [{"hyperparams": trials.hyperparams(c), "score": trials.score(c)} for c in order]
    yield Finding("runners_up", "\n".join(["Runners-up:", *lines]), {"cells": rows})


def no_effect(trials: Trials) -> Iterator[Finding]:
    if names := [name for name in sorted(trials.varied) if _is_idle(trials, name)]:
        them = "it" if len(names) == 1 else "them"
        yield Finding(
            "no_effect",
            f"Changing {' or '.join(names)} changed no score.",
            {"axes": names},
            f"Check that training uses {them}, try values further apart, or leave {them} out.",
        )


def _is_idle(trials: Trials, name: str) -> bool:
    """Whether all cells that take this axis, and differ only on it, have the very same scores."""

    def same(one: np.ndarray, other: np.ndarray) -> bool:
        scores = (trials[score] for score in trials.facts.scores)
        return all(np.array_equal(x[one], x[other], equal_nan=True) for x in scores)

    takers = trials.takes(name)
    if (best := trials.best(takers)) is None:
        return False
    line = trials.line(best, name)
    if len(line) < 2 or not same(line[1:], line[:-1]):  # This spares most sweeps the sort below.
        return False
    cells = trials.cells
    rest = np.array([cells.codes(other) * (other != name) for other in cells.axes])
    order = np.lexsort(rest)
    paired = (np.diff(rest[:, order]) == 0).all(axis=0) & takers[order[1:]]
    return same(order[1:][paired], order[:-1][paired])


def partial(trials: Trials) -> Finding:
    status = trials["status"][trials.distinct]
    pending = int(np.sum(status == "pending"))
    return Finding(
        "partial",
        f"This result is partial: {pending:,} of {count(status.size, 'run')} "
        f"{'is' if pending == 1 else 'are'} pending.",
        {"pending": pending, "runs": status.size},
        "To carry on, make the same call with start=result.",
    )


def statuses(trials: Trials, *more: Trials) -> Finding:
    status = np.concatenate([part["status"][part.distinct].ravel() for part in (trials, *more)])
    counts = {name: int((status == name).sum()) for name in STATUSES}
    text = f"{counts['diverged']:,} of {status.size:,} runs diverged"
    if counts["pending"]:
        text = f"So far, {counts['complete']:,} of {status.size:,} runs have completed"
        text += f", {counts['pruned']:,} have been pruned" * bool(counts["pruned"])
        text += f" and {counts['diverged']:,} have diverged"
    elif counts["pruned"]:
        facts, own = trials.facts, trials.distinct
        # A sweep that was carried on has spent only its last call's steps.
        spent = max(facts.steps_spent, trials["steps_run"][own].sum())
        lengths = np.ceil((facts.epochs or facts.steps) * trials.paces[own] - 1e-6)
        share = spent / (lengths.sum() * len(trials.seeds))
        text += f" and {counts['pruned']:,} were pruned, at {share:.0%} of a full sweep's steps"
    return Finding("runs", text + ".", counts)


def seeds(trials: Trials, best: int) -> Iterator[Finding]:
    if len(trials.seeds) < 2:
        return
    scores, metric = trials[trials.facts.metric][best], trials.facts.metric
    others = trials.contenders[1:]
    close = others[alike(trials, best, others)].tolist()
    spread = float(scores.std(ddof=1))
    mean = f"{scores.mean():.{trials.digits}g}"
    text = f"Over seeds, the winner's {metric} is {mean} +/- {spread:.2g} (s.d.). "
    # A metric can be at its ceiling on every seed, so all that was recorded has to agree.
    recorded = [trials[name][trials.contenders] for name in trials.facts.scores]
    recorded += [trials["history"][[best]]] if "history" in trials.dataset else []
    if all(np.array_equal(x[:, 1:], x[:, :-1], equal_nan=True) for x in recorded):
        text += "The seeds changed nothing: for that, "
        text += (
            "use the key in init or step."
            if trials.facts.of_training
            else "give the problem init, batch_size or keys."
        )
    elif close:
        text += f"Paired by seed, {count(len(close), 'other cell')} cannot be told from it: "
        text += "; ".join(map(trials.describe, close[:2])) + ("; ..." if len(close) > 2 else ".")
    elif others.size:
        text += "Paired by seed, it beats every other cell."
    data = {
        "std": spread,
        "scores": scores.tolist(),
        "ties": [trials.hyperparams(c) for c in close],
    }
    yield Finding("seeds", text.rstrip(), data)


def paired_gaps(trials: Trials, best: int, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far each of `others` trails `best` on each seed, and the mean's margin at 95%."""
    from scipy.special import stdtrit  # Slow to load.

    scores, runs = trials[trials.facts.metric], len(trials.seeds)
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = (scores[others] - scores[best]) * (1 if trials.facts.mode == "min" else -1)
        return gaps, stdtrit(runs - 1, 0.975) * gaps.std(axis=1, ddof=1) / np.sqrt(runs)


def alike(trials: Trials, best: int, others: np.ndarray) -> np.ndarray:
    """Which of `others` a paired t-test, two-sided at 5%, cannot tell from `best`."""
    scores, (gaps, margin) = trials[trials.facts.metric], paired_gaps(trials, best, others)
    with np.errstate(over="ignore", invalid="ignore"):
        # One huge loss inflates the variance, and would excuse a cell that is always far off.
        always_far = gaps.min(axis=1) > 5 * scores[best].std(ddof=1)
        tied = trials.standings[others, 0] == trials.standings[best, 0]
        return np.asarray(tied | ((gaps.mean(axis=1) <= margin) & ~always_far))
