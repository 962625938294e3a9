"""Sweeps that found nothing worth having, and the likeliest cause of each."""

from collections.abc import Iterator

import numpy as np

from optax_momentum._results.findings import Finding
from optax_momentum._results.trials import ROUNDING, Trials
from optax_momentum._results.words import digits

LOWER_RATES = "Try a learning_rate 10 to 100 times lower, or let om.tune find the range."
_MEND_DATA = "Remove or fill in such values, or mask them in the loss."
_CHECK_SIGN = "Check its sign, and that every term in it has a lower bound."
_RUNAWAY = 1e6  # A loss this many times its starting size below 0 is taken to have no floor.


def no_winner(trials: Trials) -> Finding:
    facts, status = trials.facts, trials["status"]
    opening = "No cell completed" + " on every seed" * (len(trials.seeds) > 1)
    if (status == "complete").all(axis=1).any():
        text = f"{facts.metric} is not finite in any cell."
        fix = "Check evaluate, or choose another metric."
    elif _began_badly(trials):
        text = f"{opening}: the {facts.metric} is not finite at the start."
        fix = "Check the data and the starting parameters for NaN."
        if facts.scored_on == "validation":
            fix = "Check eval_data, the data and the starting parameters for NaN."
    elif _ran_away(trials):
        text, fix = f"{opening}: the loss fell without limit.", _CHECK_SIGN
    elif (status == "pruned").all():
        text, fix = f"{opening}: all had been pruned in start.", "Leave start out."
    elif (status == "pruned").all(axis=1).any():
        text = f"{opening}: all that survived pruning diverged later."
        fix = "Prune later or less, with om.Pruning's first and survivors."
    elif any(np.isscalar(x) and x == 0 for x in trials.cells.axes.get(trials.rate_axis, ())):
        text = f"{opening}: the runs diverged, even at {trials.rate_axis}=0."
        fix = "Check the data, and the loss's gradient, for NaN."
    else:
        text, fix = f"{opening}: the runs diverged.", _slow_down(trials)
    if facts.bad_data:
        text = f"{text} {_bad_values(trials)}"
        fix = f"{_MEND_DATA} If they are meant to be there: {fix[0].lower()}{fix[1:]}"
    return Finding("no_winner", text, {"bad_data": facts.bad_data}, fix)


def no_progress(trials: Trials, best: int) -> Iterator[Finding]:
    """A winner that is no better than its starting point is no success."""
    if not trials.stalled(best):
        return
    facts, start, score = trials.facts, trials.start(best), trials.score(best)
    curve = trials.descent(best)[1]
    tail = curve[-max(1, len(curve) // 5) :]
    # A minibatch's loss goes up and down with no learning at all.
    margin = 2 * tail.std() if facts.noisy and len(curve) > 1 else 0
    learned = len(curve) > 1 and tail.mean() < curve[0] - margin - ROUNDING * abs(curve[0])
    unmoved = _unmoved(trials)
    shown = digits(start, score)
    text = f"{facts.metric} began at {start:.{shown}g}, and the best ended at {score:.{shown}g}."
    if unmoved:
        text = f"{facts.metric} stayed at {start:.4g} in every run."
    if unmoved and facts.of_training:
        fix = "Check that step changes the state, and that evaluate depends on what it changes."
    elif unmoved and not _differ_in_loss(trials) and (facts.noisy or not learned):
        fix = (
            "The gradient may be zero: check that the loss depends on params, and not only through "
            "argmax, rounding or stop_gradient. If it does, start elsewhere or raise "
            f"{trials.rate_axis}."
        )
    elif unmoved:
        fix = (
            f"Raise {facts.unit}s or {trials.rate_axis}, or check that evaluate depends on params."
        )
    elif learned:
        fix = (
            "Its training loss did fall, so it may overfit, or the score may measure something "
            f"else: check mode, evaluate and eval_data, or lower {facts.unit}s."
        )
    else:
        fix = _slow_down(trials)
    data = {"start": start, "score": score, "unchanged": unmoved}
    yield Finding("no_progress", f"No cell beat the start: {text}", data, fix)


def bad_data(trials: Trials, best: int) -> Iterator[Finding]:
    """NaN in data can be meant, and every cell sees the same data. So a sound winner clears it."""
    spoiled = any(not np.isfinite(trials[name][best]).all() for name in trials.facts.scores)
    if trials.facts.bad_data and (spoiled or trials.stalled(best)):
        yield Finding(
            "bad_data", _bad_values(trials), {"values": trials.facts.bad_data}, _MEND_DATA
        )


def unbounded(trials: Trials, best: int) -> Iterator[Finding]:
    """Looks for a loss that is well below 0, and falls as fast as ever."""
    curve = trials.descent(best)[1]
    steady = False
    if (fifth := len(curve) // 5) > 0:
        first, second, last = curve[-3 * fifth :].reshape(3, fifth).mean(axis=1)
        steady = last < -abs(curve[0]) and second - last >= 0.9 * (first - second) > 0
        steady &= second - last > 0.1 * (curve[0] - last)
    if _ran_away(trials) or (steady and curve[0] - curve[-1] > abs(curve[0])):
        yield Finding(
            "unbounded",
            "The loss may have no minimum: it went far below 0 with no sign of levelling off.",
            {},
            f"{_CHECK_SIGN} If all is well, raise {trials.facts.unit}s.",
        )


def _slow_down(trials: Trials) -> str:
    if trials.facts.of_training and trials.rate_axis not in trials.facts.axes:
        return "Try updates 10 to 100 times smaller in step, and check their sign."
    return LOWER_RATES


def _bad_values(trials: Trials) -> str:
    found = trials.facts.bad_data
    return f"Some data is not finite: {'; '.join(found[:3])}{'; ..' * (len(found) > 3)}."


def _began_badly(trials: Trials) -> bool:
    if trials.facts.of_training and trials["steps_run"].any() and _has_no_start(trials):
        return False
    if "start_score" in trials.dataset:
        return not np.isfinite(trials["start_score"]).all(axis=1).any()
    return not trials["steps_run"].any()  # Files without it stopped a run at its first bad loss.


def _has_no_start(trials: Trials) -> bool:
    """Scores that are the last step's dict do not exist before the first step."""
    name = "history" if trials.facts.metric == "loss" else f"train_{trials.facts.metric}"
    return name not in trials.curves or bool(np.isfinite(trials[name][..., 0]).any())


def _ran_away(trials: Trials) -> bool:
    if "history" not in trials.curves or not trials.facts.descends:
        return False
    curves = trials["history"]
    # Only finite values count, since one batch can give −inf for other reasons.
    lowest = curves.min(axis=-1, initial=0, where=np.isfinite(curves))
    return bool((lowest / _RUNAWAY < -np.maximum(1, np.abs(curves[..., 0]))).any())


def _unmoved(trials: Trials) -> bool:
    """Whether every run ended with the score that it began with."""
    start, end = trials["start_score"], trials[trials.facts.metric]
    return bool(np.allclose(end, start, rtol=ROUNDING, atol=0))


def _differ_in_loss(trials: Trials) -> bool:
    losses = trials.standings[trials.contenders, 1]
    return bool((losses != losses[0]).any())
