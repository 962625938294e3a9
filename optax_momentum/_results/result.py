"""The result of a sweep."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from optax_momentum._engine.plan import Plan
from optax_momentum._results import report
from optax_momentum._results.curves import draw_history
from optax_momentum._results.dataset import Trials
from optax_momentum._results.failures import no_winner
from optax_momentum._results.findings import Finding
from optax_momentum._results.maps import draw_map
from optax_momentum._results.run import Model, Run
from optax_momentum._store import files

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Models = Callable[[int, int], Model | None]  # From the indices of a cell and a seed.


class Result:
    """Every run of a sweep. Print it for the report.

    Attributes:
        dataset: The scores, statuses and curves, as an `xarray.Dataset` over the grid's axes.
    """

    def __init__(self, dataset: "xarray.Dataset", models: Models | None = None) -> None:
        self.dataset = dataset
        self._trials, self._models = Trials(dataset), models

    @functools.cached_property
    def best(self) -> Run:
        """The winning run. Over seeds, it has their mean scores and the first one's parameters."""
        cell = self._trials.best()
        if cell is None:
            finding = no_winner(self._trials)
            raise RuntimeError(f"There is no best run. {finding.text} {finding.next_step}")
        return self._run(cell, 0, slice(None))

    @functools.cached_property
    def findings(self) -> dict[str, Finding]:
        """The report as data, by kind. A kind that does not apply is absent."""
        return report.find(self._trials)

    @property
    def plan(self) -> Plan:
        """How the sweep ran."""
        return Plan(**self._trials.facts.plan)

    @property
    def steps_spent(self) -> int:
        """The training steps taken by all runs together."""
        return self._trials.facts.steps_spent

    def run(self, *, seed: int | None = None, **cell: Any) -> Run:
        """The run with these values on the axes, on `seed` or else the first seed."""
        seeds = self._trials.seeds
        if seed is not None and seed not in seeds:
            raise ValueError(f"seed is {seed}, but this sweep ran on {seeds}.")
        found = np.flatnonzero(self._trials.matching(cell))
        if len(found) > 1:
            raise ValueError(f"{len(found)} cells match. Give each of {self._trials.facts.axes}.")
        index = 0 if seed is None else seeds.index(seed)
        return self._run(int(found[0]), index, slice(index, index + 1))

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        x: str | None = None,
        y: str | None = None,
        curvature: float | None = None,
        **select: Any,
    ) -> "Figure":
        """Draws the metric over two axes: a heat map of a grid, or a scatter of a list of cells.

        Args:
            ax: Where to draw. By default, on a new figure.
            x: The horizontal axis. By default, the learning rate.
            y: The vertical axis. By default, the momentum.
            curvature: Draw the stability limit of a quadratic with this largest curvature, such as
                `om.curvature(problem)`.
            **select: One value for any further axis, or for `seed`. Otherwise each place shows the
                best over further axes, of the mean over seeds.
        """
        return draw_map(self._trials, ax, x, y, curvature, select)[0]

    def plot_history(
        self,
        ax: "Axes | None" = None,
        *,
        cells: Iterable[Mapping[str, Any]] | None = None,
        curve: str = "history",
    ) -> "Figure":
        """Draws loss against step.

        Args:
            ax: Where to draw. By default, on a new figure.
            cells: For each line, values on some axes; the best cell that has them is drawn. By
                default, the winner and the best plain SGD.
            curve: The dataset's variable to draw, such as `"eval_loss"`.
        """
        return draw_history(self._trials, ax, cells, curve)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the dataset as netCDF, atomically. No run's parameters are saved."""
        files.write(self.dataset, path)

    def __repr__(self) -> str:
        return report.render(self.findings.values())

    def _run(self, cell: int, seed: int, scored: slice) -> Run:
        trials = self._trials
        names = trials.facts.scores
        curves = {
            n: f"eval_{n}"
            for n in names
            if "step" in getattr(self.dataset.get(f"eval_{n}"), "dims", ())
        }
        return Run(
            status=str(trials["status"][cell, seed]),
            step=int(trials["steps_run"][cell, seed]),
            seed=trials.seeds[seed],
            scores={name: float(trials[name][cell, scored].mean()) for name in names},
            history=trials["history"][cell, seed] if "history" in self.dataset else np.zeros(0),
            history_steps=trials.points,
            eval_history={name: trials[curve][cell, seed] for name, curve in curves.items()},
            hyperparams=trials.hyperparams(cell),
            cell={"cell": cell} if "cell" in self.dataset.dims else trials.cells.values(cell),
            untrained=tuple(trials.facts.untrained),
            _model=self._models(cell, seed) if self._models else None,
        )


def load(path: str | os.PathLike[str]) -> Result:
    """Reads what `result.save` wrote. It has the report and pictures, but no run's parameters."""
    return Result(files.read(path))
