"""What a tuning found: the finalists' verdicts, and how far the trials bear them out."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optax_momentum._cells.grid import identity
from optax_momentum._results import cautions, comparisons, edges, report
from optax_momentum._results.failures import LOWER_RATES
from optax_momentum._results.findings import Finding, statuses
from optax_momentum._results.trials import Trials
from optax_momentum._results.words import count, digits

_FEW_TRIALS = 4  # For each axis that varies.
_LISTED = 8
# The finalists are too few to have edges or neighbours, or to show what an axis does.
_NEED_A_GRID = ("edge", "near_divergence", "no_effect", "nesterov", "axes")


class Stages(NamedTuple):
    probes: Trials | None
    trials: Trials | None
    checks: Trials | None
    finalists: Trials | None

    @property
    def finished(self) -> bool:
        pending = any(stage.any_seed("pending").any() for stage in self if stage)
        return self.finalists is not None and not pending


def find(stages: Stages, spent: int, budget: int) -> dict[str, Finding]:
    probes, trials, _, finalists = stages
    if stages.finished and trials and finalists:
        found = [*_verdicts(trials, finalists), *_cautions(trials, finalists)]
        found = [_reworded(finding, trials) for finding in found]
    else:
        text = "The search was stopped before its end, so no cell has won on fresh seeds."
        found = [Finding("unfinished", text, {}, "Pass it as start= to carry on.")]
    if trials and len(trials.seeds) > 1:
        text = (
            f"A learning_rate that suits seed {trials.seeds[0]} did harm on seed "
            f"{trials.seeds[1]}, so every trial ran on both."
        )
        found.append(Finding("seeds_differ", text, {"seeds": trials.seeds}))
    found.append(_spending(stages, spent, budget))
    found += [_probes(probes)] if probes else []
    found += [_trials(trials)] if trials else []
    return {finding.kind: finding for finding in found}


def _verdicts(trials: Trials, finalists: Trials) -> Iterator[Finding]:
    for kind, finding in report.find(finalists).items():
        if kind == "runs":
            counts = statuses(trials, finalists).data
            runs = trials["status"].size + finalists["status"].size
            text = f"{counts['diverged']:,} of {runs:,} runs diverged"
            text += f", and {counts['pruned']:,} stopped early" * bool(counts["pruned"])
            yield Finding(kind, f"{text}.", counts)
        elif kind == "momentum":
            ends = functools.partial(_open_ends, trials, finalists)
            yield from comparisons.momentum(finalists, ends)
        elif kind not in _NEED_A_GRID:
            yield finding


def trial_of(trials: Trials, finalists: Trials, finalist: int) -> int | None:
    """The trial that a finalist repeats, unless its rate has been lowered."""
    values = identity(finalists.hyperparams(finalist))
    cells = range(trials.cells.size)
    return next((cell for cell in cells if identity(trials.hyperparams(cell)) == values), None)


def _open_ends(trials: Trials, finalists: Trials, finalist: int, _: np.ndarray) -> list[edges.End]:
    """The ends that a finalist is at, among the finished trials on its side of γ = 0."""
    side = (trials.cells.momenta() == 0) == (finalists.cells.momenta(finalist) == 0)
    if (cell := trial_of(trials, finalists, finalist)) is not None:
        judged = ~trials.any_seed("pruned") | trials.any_seed("diverged")
        judged[cell] = True
        return edges.open_ends(trials, cell, side & judged)
    # Its rate was lowered from one that diverged, so only the way down can be open.
    rate = finalists.hyperparams(finalist)["learning_rate"]
    lowest = rate <= trials.cells.column("learning_rate")[side].min()
    return [edges.end(trials, "learning_rate", "low", rate)] if lowest else []


def _cautions(trials: Trials, finalists: Trials) -> Iterator[Finding]:
    if (best := finalists.best()) is not None and not finalists.stalled(best):
        if (cell := trial_of(trials, finalists, best)) is not None:
            yield from cautions.edge(trials, cell)
            yield from cautions.near_divergence(trials, cell)
        else:
            yield Finding(
                "backed_off",
                "The winner's learning_rate is lower than its trial's, which diverged on a fresh "
                "seed.",
                {},
                "Other seeds may need a lower one still: clip the gradient, or warm up.",
            )
    sizes = [len(axis) for axis in trials.cells.axes.values() if len(axis) > 1]
    if (tried := trials.cells.size) < min(_FEW_TRIALS * (len(sizes) + 1), math.prod(sizes)):
        text = f"With only {count(tried, 'trial')}, a much better cell may be untried."
        yield Finding("few_trials", text, {"trials": tried}, "Raise budget.")


def _reworded(finding: Finding, trials: Trials) -> Finding:
    """A sweep's finding, for a user who gave no grid."""
    text, next_step = finding.text, finding.next_step
    if finding.kind in ("winner", "ties", "no_progress"):
        text = text.replace(" cell", " finalist", 1)
    if finding.kind == "edge":
        text = "The winner is at the edge of the trials."
        next_step = str(next_step).replace("Try", "Use om.sweep to try")
    elif finding.data.get("edges"):
        next_step = str(next_step).replace("Add", "Raise budget, or use om.sweep to try", 1)
    elif next_step in (LOWER_RATES, comparisons.lower_rates(trials)):
        next_step = "Clip the gradient in the optimizer, or check the loss for NaN."
    return dataclasses.replace(finding, text=text, next_step=next_step)


def _spending(stages: Stages, spent: int, budget: int) -> Finding:
    probes, trials, checks, finalists = stages
    parts = [count(s.cells.size, noun) for s, noun in ((probes, "probe"), (trials, "trial")) if s]
    if checks:
        parts.append(count(checks["status"].size, "short check"))
    if finalists:
        seeds = count(len(finalists.seeds), "fresh seed")
        parts.append(f"{count(finalists.cells.size, 'finalist')} on {seeds}")
    listing = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "nothing yet"
    text = f"Spent {spent:,} of {budget:,} steps, on {listing}."
    return Finding("spent", text, {"steps": spent, "budget": budget})


def _probes(probes: Trials) -> Finding:
    rates, outcomes = probes.cells.column("learning_rate"), _outcomes(probes)
    title = f"Probes of {count(probes.facts.steps, 'step')} (learning_rate:{probes.facts.metric}):"
    line = "  ".join(f"{rates[cell]:.3g}:{outcomes[cell]}" for cell in np.argsort(rates))
    return Finding("probes", f"{title}\n{line}", _rows(probes))


def _trials(trials: Trials) -> Finding:
    seeds, outcomes = " and ".join(map(str, trials.seeds)), _outcomes(trials)
    lines = [f"Trials on seed {seeds}, from the best {trials.facts.metric}:"]
    lines += [f"{outcomes[cell]:<9} {trials.describe(cell)}" for cell in trials.ranked[:_LISTED]]
    lines += [f"... and {more} more."] if (more := trials.cells.size - _LISTED) > 0 else []
    return Finding("trials", "\n".join(lines), _rows(trials))


def _outcomes(trials: Trials) -> list[str]:
    """Each cell's score, or why it has none."""
    # Enough to tell the best from a middling one. Near ties would need many more.
    middling = trials.contenders[len(trials.contenders) // 2 :][:1]
    shown = digits(*map(trials.score, [*trials.contenders[:1], *middling]), least=3)
    return [
        next(
            (s for s in ("diverged", "pruned", "pending") if s in row),
            f"{trials.score(cell):.{shown}g}",
        )
        for cell, row in enumerate(trials["status"])
    ]


def _rows(trials: Trials) -> dict[str, list[dict[str, object]]]:
    cells = range(trials.cells.size)
    return {
        "cells": [{"hyperparams": trials.hyperparams(c), "score": trials.score(c)} for c in cells]
    }
