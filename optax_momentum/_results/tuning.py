"""The result of `tune`."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from optax_momentum._one_run.run import Run
from optax_momentum._results import cautions, report
from optax_momentum._results.dataset import Trials, count, show
from optax_momentum._results.findings import Finding
from optax_momentum._results.maps import WINNER, add_legend, draw_map
from optax_momentum._results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """Every run that `tune` made. Print it for the report.

    Attributes:
        probes: The short runs of plain SGD that found the range.
        trials: The full-length runs of the search, on the seed that `tune` was given.
        finalists: The best of those, run again on fresh seeds.
        budget: The most training steps that could be spent.
    """

    probes: Result
    trials: Result
    finalists: Result
    budget: int

    @property
    def best(self) -> Run:
        """The winner among the finalists, with its mean scores over the fresh seeds."""
        return self.finalists.best

    @property
    def steps_spent(self) -> int:
        """The training steps taken by all runs together."""
        return self.probes.steps_spent + self.trials.steps_spent + self.finalists.steps_spent

    @functools.cached_property
    def findings(self) -> dict[str, Finding]:
        """The report as data, by kind."""
        probes, trials, finalists = (r._trials for r in (self.probes, self.trials, self.finalists))
        # The finalists are too few to have edges or neighbours; the trials are asked instead.
        found = [
            f for f in self.finalists.findings.values() if f.kind not in ("edge", "near_divergence")
        ]
        if finalists.best() is not None:
            cell = int(trials.matching(self.best.hyperparams).argmax())
            found += cautions.edge(trials, cell)
        spent = (
            f"Spent {self.steps_spent:,} of {self.budget:,} steps, on {probes.cells.size} probes, "
            f"{trials.cells.size} trials, and {finalists.cells.size} finalists on "
            f"{count(len(finalists.seeds), 'fresh seed')}."
        )
        found += [
            Finding("spent", spent, {"steps": self.steps_spent, "budget": self.budget}),
            _listing("probes", probes, f"Probes of {probes.facts.steps:,} steps"),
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
        low, high = ax_.get_xlim()
        ax_.set_xlim(min(low, probes[0].min() / 1.5), max(high, probes[0].max() * 1.5))
        add_legend(ax_)
        return figure

    def __repr__(self) -> str:
        return report.render(self.findings.values())


def _listing(kind: str, trials: Trials, title: str) -> Finding:
    """Every cell's score, on a line for each momentum."""
    metric, rates, momenta = (
        trials.facts.metric,
        trials.cells.column("learning_rate"),
        trials.cells.momenta(),
    )
    lines = [f"{title} (momentum | learning_rate:{metric}):"]
    for momentum in np.unique(momenta).tolist():
        cells = sorted(np.flatnonzero(momenta == momentum).tolist(), key=lambda cell: rates[cell])
        scores = (
            "diverged" if trials.any_seed("diverged")[c] else f"{trials.score(c):.3g}"
            for c in cells
        )
        pairs = (f"{rates[c]:.3g}:{score}" for c, score in zip(cells, scores, strict=True))
        lines.append(f"{show(momentum):<7}| {'  '.join(pairs)}")
    rows = [
        {"hyperparams": trials.hyperparams(cell), "score": trials.score(cell)}
        for cell in range(trials.cells.size)
    ]
    return Finding(kind, "\n".join(lines), {"cells": rows})
