"""The result of `tune`."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from optax_momentum._cells.grid import is_numeric
from optax_momentum._programs.arrays import PyTree
from optax_momentum._results import report, result, tuning_findings
from optax_momentum._results.findings import Finding
from optax_momentum._results.maps import WINNER, add_legend, draw_map
from optax_momentum._results.panels import draw_axes
from optax_momentum._results.result import Result
from optax_momentum._results.run import Run
from optax_momentum._search.ledger import STAGES
from optax_momentum._store import files
from optax_momentum._store.record import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PROGRESS = "tuning"
"""The note by which a record is known to be a tuning's."""
_USUAL = ("learning_rate", "momentum")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """Every run that `tune` made. Print it for the report.

    A stage is `None` if it was not needed, or if the search was stopped before it began.

    Attributes:
        probes: The short runs that found the scale of the learning rate.
        trials: The runs of the search. Those that were stopped early are `"pruned"`.
        checks: Short runs on fresh seeds, to catch any rate that is too high there.
        finalists: The best trials, run again at full length on fresh seeds.
        budget: The most training steps that could be spent, those of a `start` included.
        steps_spent: The training steps that the call took, over all runs.

    Examples:
        >>> om.tune(om.Problem(lambda theta: theta**2, 1.0), steps=20, budget=10).save("tuned.nc")
        >>> tuned = om.load("tuned.nc")
        >>> tuned.best.loss < 1e-3, tuned.steps_spent <= tuned.budget == 200
        (True, True)
    """

    probes: Result | None
    trials: Result | None
    checks: Result | None
    finalists: Result | None
    budget: int
    steps_spent: int
    _spent_before: int = 0

    @property
    def best(self) -> Run:
        """The winner among the finalists, with its mean scores over the fresh seeds.

        Until the final has ended, it is the best trial so far.
        """
        deciding = self.finalists if self._stages.finished else self.trials
        if deciding is None or deciding._trials.best() is None:
            failure = self.findings["no_winner" if self._stages.finished else "unfinished"]
            raise RuntimeError(f"There is no best run. {failure.text} {failure.next_step}")
        return deciding.best

    @functools.cached_property
    def findings(self) -> dict[str, Finding]:
        """The report as data, by kind."""
        return tuning_findings.find(self._stages, self._spent, self.budget)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draws the trials over η and γ, in the colours of their scores, and marks the finalists.

        Without those two axes it draws the first two that there are, and a single axis as a curve.
        """
        trials, finalists = self._searched()._trials, self._stages.finalists
        if len(trials.varied) < 2:
            return self.plot_axes(ax, names=[*trials.varied, *trials.cells.axes][:1])
        rates, momenta = (trials.cells.axes.get(n, np.array([""])) for n in _USUAL)
        usual = is_numeric(rates) and is_numeric(momenta) and rates.min() > 0 and momenta.max() < 1
        marked = bool(usual and finalists)
        x, y = _USUAL if usual else (None, None)
        figure, ax_ = draw_map(trials, ax, x, y, None, {}, mark_best=not marked)
        if not marked:
            return figure
        if self.probes:
            style = {"s": 60, "marker": "|", "color": "black", "zorder": 3}
            ax_.scatter(*_places(self.probes), label="short probe", **style)
        assert self.finalists is not None
        places = _places(self.finalists)
        ax_.scatter(*places, s=230, facecolors="none", edgecolors="black", label="finalist")
        if self._stages.finished and (best := self.finalists._trials.best()) is not None:
            ax_.scatter(*places[:, best], label="winner on fresh seeds", **WINNER)
        rates = np.concatenate(
            [_places(s)[0] for s in (self.probes, self.trials, self.finalists) if s]
        )
        ax_.set(xscale="log", xlim=(rates.min() / 1.5, rates.max() * 1.5))
        add_legend(ax_)
        return figure

    def plot_axes(
        self, ax: "Axes | Sequence[Axes] | None" = None, *, names: Sequence[str] | None = None
    ) -> "Figure":
        """Draws a panel for each axis, with the trials' scores and a line at the winner's value.

        Args:
            ax: Where to draw, with one for each panel. By default, on a new figure.
            names: The axes to draw. By default, all that have more than one value.
        """
        trials, finalists, chosen = self._searched()._trials, self._stages.finalists, None
        if self._stages.finished and finalists and (best := finalists.best()) is not None:
            chosen = tuning_findings.trial_of(trials, finalists, best)
        return draw_axes(trials, ax, names, chosen)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes every stage and the winner's parameters to one file, for `om.load`."""
        files.write(self._record, path)

    def __repr__(self) -> str:
        return report.render(self.findings.values())

    @property
    def _spent(self) -> int:
        return self._spent_before + self.steps_spent

    @functools.cached_property
    def _stages(self) -> tuning_findings.Stages:
        results = (getattr(self, stage) for stage in STAGES)
        return tuning_findings.Stages(*(found and found._trials for found in results))

    @property
    def _record(self) -> Record:
        """The stages are its parts. Programs that only read netCDF see the trials."""
        import xarray

        parts = {s: found._record for s in STAGES if (found := getattr(self, s))}
        progress = {
            "budget": self.budget,
            "steps_spent": self.steps_spent,
            "spent_before": self._spent_before,
        }
        dataset = self.trials.dataset if self.trials else xarray.Dataset()
        return Record(dataset, notes={PROGRESS: progress}, parts=parts)

    def _searched(self) -> Result:
        if self.trials is None:
            raise RuntimeError("There is nothing to draw: the search stopped before any trial.")
        return self.trials


def from_record(record: Record, like: PyTree = None) -> Tuning:
    """The tuning that a file holds, with its runs' parameters in the types of `like`."""
    stages = {
        stage: result.from_record(part, like if part.stacks else None)
        for stage, part in record.parts.items()
    }
    progress = record.notes[PROGRESS]
    return Tuning(
        **dict.fromkeys(STAGES) | stages,
        budget=progress["budget"],
        steps_spent=progress["steps_spent"],
        _spent_before=progress["spent_before"],
    )


def _places(stage: Result) -> np.ndarray:
    """Where a stage's cells are on the map."""
    return np.array([stage.dataset["learning_rate"], 1 - stage.dataset["momentum"]])
