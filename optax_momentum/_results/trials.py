"""A result's dataset as the report and the pictures read it."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from optax_momentum._cells.grid import EFFECTIVE, Cells, identity, labels, plain
from optax_momentum._cells.recipe import OPTIMIZER
from optax_momentum._results.dataset import Facts
from optax_momentum._results.words import count, digits, show
from optax_momentum._search import ranking

if TYPE_CHECKING:
    import xarray

ROUNDING = 1e-6  # Two programs that compute one float32 score can differ by this share of it.


class Trials:
    """A dataset as flat arrays over (cell, seed), whether it came from a grid or a list."""

    def __init__(self, dataset: "xarray.Dataset") -> None:
        self.dataset, self.facts = dataset, Facts.from_attrs(dataset.attrs)
        self.seeds: list[int] = dataset["seed"].values.tolist() if "seed" in dataset.dims else [0]
        unit = self.facts.unit
        self.points: np.ndarray = dataset[unit].values if unit in dataset.dims else np.zeros(0, int)

    @functools.cached_property
    def cells(self) -> Cells:
        axes: dict[str, Any] = {name: self.dataset[name].values for name in self.facts.axes}
        return Cells.from_columns(axes) if "cell" in self.dataset.dims else Cells(axes)

    def __getitem__(self, name: str) -> np.ndarray:
        variable = self.dataset[name]
        curve = (len(self.points),) if self.facts.unit in variable.dims else ()
        return variable.values.reshape(-1, len(self.seeds), *curve)

    @functools.cached_property
    def badness(self) -> np.ndarray:
        """For each cell: lower is better, and infinity cannot win."""
        complete = self["status"] == "complete"
        return ranking.badness(self[self.facts.metric], complete, self.facts.mode)

    @functools.cached_property
    def standings(self) -> np.ndarray:
        """For each cell, the row that ranks it."""
        facts, complete = self.facts, self["status"] == "complete"
        scores = {name: self[name] for name in facts.scores}
        return ranking.standing(scores, complete, facts.metric, facts.mode)

    @functools.cached_property
    def ranked(self) -> np.ndarray:
        """Every cell, from best to worst."""
        return ranking.ranked(self.cells, self.standings)

    @functools.cached_property
    def contenders(self) -> np.ndarray:
        """The distinct cells that can win, from best to worst."""
        able = self.ranked[: np.sum(self.badness < np.inf)]
        return able[self.distinct[able]]

    @functools.cached_property
    def rivals(self) -> dict[str, np.ndarray]:
        """A mask of each optimizer's cells, if the sweep had a dict of them."""
        if not self.facts.ignored:
            return {}
        names, codes = self.cells.axes[OPTIMIZER].tolist(), self.cells.codes(OPTIMIZER)
        return {name: codes == code for code, name in enumerate(names)}

    @functools.cached_property
    def original(self) -> np.ndarray:
        """For each cell, the one that stands for all that share its runs."""
        if not any(self.facts.ignored.values()):
            return np.arange(self.cells.size)
        codes = np.stack([self.cells.codes(n) * self.takes(n) for n in self.cells.axes], axis=1)
        _, first, group = np.unique(codes[self.ranked], True, True, axis=0)
        return self.ranked[first][group][np.argsort(self.ranked)]

    @functools.cached_property
    def distinct(self) -> np.ndarray:
        """A mask that counts cells which share their runs once."""
        return np.asarray(self.original == np.arange(self.cells.size))

    @functools.cached_property
    def partial(self) -> bool:
        return bool(self.any_seed("pending").any())

    @functools.cached_property
    def undecided(self) -> np.ndarray:
        """A mask of the cells that may yet win, once their runs finish."""
        return self.any_seed("pending") & ~self.any_seed("diverged") & ~self.any_seed("pruned")

    @property
    def varied(self) -> list[str]:
        """The axes with more than one value."""
        return [name for name, axis in self.cells.axes.items() if len(axis) > 1]

    def takes(self, name: str) -> np.ndarray:
        """A mask of the cells whose training gets this axis."""
        mask = np.ones(self.cells.size, bool)
        for rival, own in self.rivals.items():
            mask[own] = name not in self.facts.ignored.get(rival, ())
        return mask

    def ignored(self, cell: int) -> list[str]:
        """The axes that a cell's training does not get."""
        if not self.rivals:
            return []
        return self.facts.ignored.get(str(self.cells.column(OPTIMIZER, cell)), [])

    def kin(self, cell: int) -> np.ndarray:
        """A mask of the cells with the same optimizer as this one."""
        own = (mask for mask in self.rivals.values() if mask[cell])
        return next(own, np.ones(self.cells.size, bool))

    @functools.cached_property
    def digits(self) -> int:
        """How many digits it takes to tell the leading cells' scores apart."""
        leaders = self.contenders[:4]
        untied = np.unique(self.standings[leaders, 0], return_index=True)[1]
        return digits(*map(self.score, leaders[untied]))

    @property
    def rate_axis(self) -> str:
        """The name under which this sweep's user would change the learning rate."""
        return EFFECTIVE if EFFECTIVE in self.facts.axes else "learning_rate"

    def best(self, among: np.ndarray | None = None) -> int | None:
        """The winner of the cells that a mask picks, if any of them can win."""
        if among is None:
            return ranking.winner(self.cells, self.standings)
        return ranking.winner(self.cells, self.standings[among], np.flatnonzero(among))

    def best_plain(self) -> int | None:
        return self.best((self.cells.momenta() == 0) & self.takes("momentum"))

    def any_seed(self, status: str) -> np.ndarray:
        return np.asarray((self["status"] == status).any(axis=1))

    def score(self, cell: int) -> float:
        return float(self[self.facts.metric][cell].mean())

    def start(self, cell: int) -> float:
        """The metric before the first step, or NaN if the dataset does not have it."""
        if "start_score" not in self.dataset:
            return np.nan
        with np.errstate(invalid="ignore"):
            return float(self["start_score"][cell].mean())

    def stalled(self, cell: int) -> bool:
        """Whether a cell is known to have ended no better than it began."""
        start = self.start(cell)
        gain = (start - self.score(cell)) * (1 if self.facts.mode == "min" else -1)
        return bool(np.isfinite(start) and gain <= ROUNDING * abs(start))

    def line(self, cell: int, name: str) -> np.ndarray:
        """The cells that differ from `cell` on no axis but this one."""
        line = np.arange(self.cells.size)
        for other in self.cells.axes.keys() - {name}:
            line = line[self.cells.codes(other, line) == self.cells.codes(other, cell)]
        return line

    @property
    def curves(self) -> list[str]:
        return [str(name) for name, x in self.dataset.items() if self.facts.unit in x.dims]

    @property
    def metric_curve(self) -> str | None:
        """The curve of the metric, if one was recorded."""
        metric = self.facts.metric
        names = (f"eval_{metric}", "history" if metric == "loss" else f"train_{metric}")
        return next((name for name in names if name in self.curves), None)

    def seed_curves(self, cell: int, name: str) -> np.ndarray:
        """A cell's curve on each seed, or if it is unfinished on those that got furthest."""
        steps, unfinished = self["steps_run"][cell], "pending" in self["status"][cell]
        return np.asarray(self[name][cell][(steps == steps.max()) | (not unfinished)])

    def curve(self, cell: int, name: str | None = "history") -> tuple[np.ndarray, np.ndarray]:
        """The points at which a cell's curve is known, and its mean over seeds there."""
        if name is None or name not in self.curves:
            return np.zeros(0, int), np.zeros(0)
        with np.errstate(invalid="ignore", over="ignore"):
            mean = self.seed_curves(cell, name).mean(axis=0, dtype=np.float64)
        return self.points[np.isfinite(mean)], mean[np.isfinite(mean)]

    def descent(self, cell: int) -> tuple[np.ndarray, np.ndarray]:
        """A cell's training loss, or an empty curve where that is no measure of progress."""
        return self.curve(cell, "history" if self.facts.descends else None)

    @property
    def paces(self) -> np.ndarray:
        """For each cell, the steps in one unit of the curves' dimension."""
        if self.facts.epochs is None:
            return np.ones(self.cells.size)
        return self["steps_per_epoch"][:, 0]

    def span(self, length: float) -> str:
        """A length of training, such as "1,000 steps" or "2.5 epochs"."""
        if self.facts.epochs is None:
            return count(int(length), "step")
        return f"{self.moment(length)} epoch{'s' * (self.moment(length) != '1')}"

    def moment(self, point: float) -> str:
        """A point of the curves' dimension."""
        whole = self.facts.epochs is None or point >= 1000
        return f"{round(point):,}" if whole else f"{point:.3g}"

    def hyperparams(self, cell: int) -> dict[str, Any]:
        return self.cells.arguments(cell, self.facts.default_optimizer)

    def matching(self, values: Mapping[str, Any]) -> np.ndarray:
        """A mask of the cells with these values. A float may be rounded as the report prints it."""
        mask = np.ones(self.cells.size, bool)
        for name, value in values.items():
            if name == "cell" and self.cells.listed is not None:
                mask &= np.arange(self.cells.size) == value
                continue
            if name not in self.cells.axes:
                raise ValueError(
                    f"{name!r} is not an axis of this sweep, which has {self.facts.axes}."
                )
            axis, wanted = self.cells.axes[name], identity(plain(value))
            hits = np.array([identity(x) == wanted for x in axis.tolist()])
            if not hits.any() and axis.dtype.kind == "f" and not isinstance(value, str):
                hits = np.isclose(axis, value, rtol=1e-3, atol=0)
                if hits.sum() > 1:
                    hits[hits] = [float(self.shown(name, x)) == value for x in axis[hits].tolist()]
            if hits.sum() != 1:
                raise ValueError(
                    f"{name}={value!r} is not one of the axis's values: "
                    f"{', '.join(map(show, axis[:12].tolist()))}{', ...' * (len(axis) > 12)}."
                )
            mask &= hits[self.cells.codes(name)]
        if not mask.any():
            raise ValueError(f"No cell has all of {dict(values)}.")
        return mask

    def named(self, cell: int, values: dict[str, Any]) -> dict[str, Any]:
        """Those of a cell's `values` that it takes, with labels in the place of objects."""
        axes = {n: axis for n, axis in self.cells.axes.items() if axis.dtype == object}
        values = values | {n: labels(axis)[self.cells.codes(n, cell)] for n, axis in axes.items()}
        return {name: value for name, value in values.items() if name not in self.ignored(cell)}

    def describe(self, cell: int, without: str | None = None) -> str:
        """A cell's values, without the axes that are the same in all."""
        values = self.named(cell, self.cells.values(cell))
        values = {name: value for name, value in values.items() if name != without}
        varied = {n: v for n, v in values.items() if len(self.cells.axes[n]) > 1} or values
        return ", ".join(f"{name}={self.shown(name, value)}" for name, value in varied.items())

    def shown(self, name: str, value: Any) -> str:
        """A value, with the digits that tell it from its neighbours on its axis."""
        axis = self.cells.axes.get(name)
        if axis is None or axis.dtype.kind != "f" or not isinstance(value, float):
            return show(value)
        below, above = axis[axis < value], axis[axis > value]
        near = float(below.max(initial=-np.inf)), float(above.min(initial=np.inf))
        return show(value, digits(value, *near))
