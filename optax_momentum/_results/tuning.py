"""The result of `tune`."""

import dataclasses
import functools
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from optax_momentum._results import cautions, comparisons, edges, report
from optax_momentum._results.dataset import Trials, count, digits, show
from optax_momentum._results.failures import LOWER_RATES
from optax_momentum._results.findings import Finding, statuses
from optax_momentum._results.maps import WINNER, add_legend, draw_map
from optax_momentum._results.result import Result
from optax_momentum._results.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FEW_TRIALS = 12


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """Every run that `tune` made. Print it for the report.

    Attributes:
        probes: The short runs of plain SGD that found the range.
        trials: The full-length runs of the search, on the seed that `tune` was given.
        checks: Short runs of the best of those on fresh seeds, to catch any that diverge there.
            It is `None` where seeds cannot matter.
        finalists: The best trials, run again at full length on fresh seeds.
        budget: The most training steps that could be spent.
    """

    probes: Result
    trials: Result
    checks: Result | None
    finalists: Result
    budget: int

    @property
    def best(self) -> Run:
        """The winner among the finalists, with its mean scores over the fresh seeds."""
        if self.finalists._trials.best() is None:
            failure = self.findings["no_winner"]
            raise RuntimeError(f"There is no best run. {failure.text} {failure.next_step}")
        return self.finalists.best

    @property
    def steps_spent(self) -> int:
        """The training steps taken by all runs together."""
        stages = (self.probes, self.trials, self.checks, self.finalists)
        return sum(stage.steps_spent for stage in stages if stage)

    @functools.cached_property
    def findings(self) -> dict[str, Finding]:
        """The report as data, by kind."""
        probes, trials, finalists = (r._trials for r in (self.probes, self.trials, self.finalists))
        found = [_reworded(f, trials) for f in (*self._verdict(), *self._cautions())]
        checked = self.checks.dataset["status"].size if self.checks else 0
        spent = (
            f"Spent {self.steps_spent:,} of {self.budget:,} steps, on "
            f"{count(probes.cells.size, 'probe')}, {count(trials.cells.size, 'trial')}, "
            + f"{count(checked, 'short check')}, "
            * bool(checked)
            + f"and {count(finalists.cells.size, 'finalist')} on "
            f"{count(len(finalists.seeds), 'fresh seed')}."
        )
        found += [
            Finding("spent", spent, {"steps": self.steps_spent, "budget": self.budget}),
            _listing("probes", probes, f"Probes of {count(probes.facts.steps, 'step')}"),
            _listing("trials", trials, f"Trials on seed {trials.seeds[0]}"),
        ]
        return {finding.kind: finding for finding in found}

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draws every trial in the colour of its score, and marks the probes and finalists."""
        figure, ax_ = draw_map(self.trials._trials, ax, None, None, None, {}, mark_best=False)
        probes, finalists = (
            np.array([r.dataset["learning_rate"], 1 - r.dataset["momentum"]])
            for r in (self.probes, self.finalists)
        )
        ax_.scatter(*probes, s=60, marker="|", color="black", label="short probe", zorder=3)
        ax_.scatter(*finalists, s=230, facecolors="none", edgecolors="black", label="finalist")
        if (best := self.finalists._trials.best()) is not None:
            ax_.scatter(*finalists[:, best], label="winner on fresh seeds", **WINNER)
        rates = np.concatenate([self.trials.dataset["learning_rate"], probes[0], finalists[0]])
        ax_.set(xscale="log", xlim=(rates.min() / 1.5, rates.max() * 1.5))
        add_legend(ax_)
        return figure

    def __repr__(self) -> str:
        return report.render(self.findings.values())

    def _verdict(self) -> Iterator[Finding]:
        """The finalists' findings. They are too few to have edges or neighbours."""
        for kind, finding in self.finalists.findings.items():
            if kind == "runs":
                yield statuses(self.trials._trials, self.finalists._trials)
            elif kind == "momentum":
                yield from comparisons.momentum(self.finalists._trials, self._open_ends)
            elif kind not in ("edge", "near_divergence", "no_effect"):
                yield finding

    def _open_ends(self, finalist: int, _: np.ndarray) -> list[edges.End]:
        """The ends that a finalist is at, among the trials on its side of γ = 0."""
        trials, values = self.trials._trials, self.finalists._trials.hyperparams(finalist)
        side = (trials.cells.momenta() == 0) == (values["momentum"] == 0)
        for cell in np.flatnonzero(side).tolist():
            if trials.hyperparams(cell) == values:
                return edges.open_ends(trials, cell, side)
        # Its rate was lowered from one that diverged, so only the way down can be open.
        rate = values["learning_rate"]
        lowest = rate <= trials.cells.column("learning_rate")[side].min()
        return [edges.end(trials, "learning_rate", "low", rate)] if lowest else []

    def _cautions(self) -> Iterator[Finding]:
        trials, finalists = self.trials._trials, self.finalists._trials
        tried = [trials.hyperparams(cell) for cell in range(trials.cells.size)]
        if (best := finalists.best()) is not None and not finalists.stalled(best):
            if (winner := finalists.hyperparams(best)) in tried:
                yield from cautions.edge(trials, tried.index(winner))
                yield from cautions.near_divergence(trials, tried.index(winner))
            else:
                yield Finding(
                    "backed_off",
                    "The winner's learning_rate is lower than its trial's, which diverged on a "
                    "fresh seed.",
                    {},
                    "Other seeds may need a lower one still: clip the gradient, or warm up.",
                )
        if len(tried) < _FEW_TRIALS:
            text = f"With only {count(len(tried), 'trial')}, a much better cell may be untried."
            yield Finding("few_trials", text, {"trials": len(tried)}, "Raise budget.")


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


def _listing(kind: str, trials: Trials, title: str) -> Finding:
    """Every cell's score, on a line for each momentum."""
    metric, rates, momenta = (
        trials.facts.metric,
        trials.cells.column("learning_rate"),
        trials.cells.momenta(),
    )
    # Enough to tell the best from a middling one. Near ties would need many more.
    middling = trials.contenders[len(trials.contenders) // 2 :][:1]
    shown = digits(*map(trials.score, [*trials.contenders[:1], *middling]), least=3)
    lines = [f"{title} (momentum | learning_rate:{metric}):"]
    for momentum in np.unique(momenta).tolist():
        cells = sorted(np.flatnonzero(momenta == momentum).tolist(), key=lambda cell: rates[cell])
        scores = (
            "diverged" if trials.any_seed("diverged")[c] else f"{trials.score(c):.{shown}g}"
            for c in cells
        )
        pairs = (f"{rates[c]:.3g}:{score}" for c, score in zip(cells, scores, strict=True))
        line = f"{show(momentum):<7}| {'  '.join(pairs)}"
        lines += textwrap.wrap(line, report.WIDTH - 2, subsequent_indent=f"{'':<7}| ")
    rows = [
        {"hyperparams": trials.hyperparams(cell), "score": trials.score(cell)}
        for cell in range(trials.cells.size)
    ]
    return Finding(kind, "\n".join(lines), {"cells": rows})
