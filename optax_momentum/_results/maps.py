"""The map of a sweep's metric over two of its axes."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optax_momentum import theory
from optax_momentum._cells.grid import EFFECTIVE
from optax_momentum._results.canvas import canvas, heading
from optax_momentum._results.profiles import best_of_each
from optax_momentum._results.scales import UNSCORED, Scale, colour_scale
from optax_momentum._results.trials import Trials
from optax_momentum._results.words import show

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

WINNER = {"marker": "*", "s": 260, "color": "white", "edgecolors": "black", "zorder": 5}


class _Places(NamedTuple):
    """For each place on the map, the best cell there."""

    x: np.ndarray  # Indices into the axes.
    y: np.ndarray
    cell: np.ndarray
    score: np.ndarray  # NaN where no cell has one.
    why_not: np.ndarray


def draw_map(
    trials: Trials,
    ax: "Axes | None",
    x: str | None,
    y: str | None,
    curvature: float | None,
    select: dict[str, Any],
    mark_best: bool = True,
) -> tuple["Figure", Any]:
    title = [f"{name}={show(value)}" for name, value in select.items()]
    if "seed" in select:
        if (seed := select.pop("seed")) not in trials.seeds:
            raise ValueError(f"seed is {seed}, but this sweep ran on {trials.seeds}.")
        trials = Trials(trials.dataset.sel(seed=[seed])) if len(trials.seeds) > 1 else trials
    cells, facts, among = trials.cells, trials.facts, trials.matching(select)
    x, y = _choose_axes(trials, x, y, select, among)
    # An optimizer that does not take an axis would fill its whole length with one run.
    if (placed := among & trials.takes(x) & trials.takes(y or x)).any():
        absent = [name for name, own in trials.rivals.items() if (own & among & ~placed).any()]
        title, among = title + [f"without {', '.join(absent)}"] * bool(absent), placed
    others = [
        name
        for name in trials.varied
        if name not in (x, y, *select) and _varies(trials, name, among)
    ]
    title += [f"best over {', '.join(others)}"] * bool(others)
    title += [f"mean of {len(trials.seeds)} seeds"] * (len(trials.seeds) > 1)
    across = Scale(x, cells.axes[x])
    up = Scale(y, cells.axes[y]) if y else Scale("", np.array([""]))
    places = _reduce(trials, among, x, y)
    limits = [] if curvature is None else _stability_limits(trials, among, across, up, curvature)

    figure, ax_ = canvas(ax)
    from matplotlib import patheffects

    norm, open_end = colour_scale(places.score, facts.mode)
    style = {"norm": norm, "cmap": "viridis_r" if facts.mode == "min" else "viridis"}
    if norm.vmin is not None:  # A log scale would drop a loss of exactly 0.
        places = places._replace(score=np.maximum(places.score, norm.vmin))
    listed = cells.listed is not None
    colours = (_scatter if listed else _heat_map)(ax_, places, across, up, style)
    if np.isfinite(places.score).any():
        source = "" if facts.scored_on == "no" else f"{facts.scored_on} "
        bar = figure.colorbar(
            colours, ax=ax_, extend=open_end, label=f"final {source}{facts.metric}"
        )
        if bar.ax.get_yscale() == "log" and norm.vmax < 10 * norm.vmin:
            bar.ax.yaxis.set_major_formatter("{x:g}")
            bar.ax.yaxis.set_minor_formatter("{x:g}")
    for xs, ys, dashes, name in limits:
        outline = [patheffects.withStroke(linewidth=3, foreground="white")]
        ax_.plot(xs, ys, color="black", linestyle=dashes, label=name, path_effects=outline)
    if mark_best and (best := trials.best(among)) is not None:
        spot = places.cell == best
        ax_.scatter(
            across.places[places.x[spot]],
            up.places[places.y[spot]],
            label=best_label(trials, best, among),
            clip_on=False,
            **WINNER,
        )
    across.apply(ax_, "x", 0.04 * listed)
    up.apply(ax_, "y", 0.04 * listed)
    ax_.set_title(heading(trials, "; ".join(title)), fontsize="medium")
    if ax_.get_legend_handles_labels()[0]:
        add_legend(ax_)
    return figure, ax_


def best_label(trials: Trials, best: int, among: np.ndarray) -> str:
    score = f"{trials.score(best):.{trials.digits}g}"
    if trials.partial:
        return f"best so far: {score}"
    level = among & (trials.standings[:, 0] == trials.standings[best, 0])
    tied = len(np.unique(trials.original[level]))
    remark = f" ({tied:,} tie)" * (tied > 1) + ", no better than the start" * trials.stalled(best)
    return f"best: {score}{remark}"


def add_legend(ax: Any) -> None:
    """Below the map, where it hides no cell."""
    from matplotlib import transforms

    below = transforms.offset_copy(ax.transAxes, ax.get_figure(root=True), y=-32, units="points")
    ax.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
        ncols=3,
        frameon=False,
        fontsize="small",
        markerscale=0.8,
    )


def _varies(trials: Trials, name: str, among: np.ndarray) -> bool:
    codes = trials.cells.codes(name)[among & trials.takes(name)]
    return bool(codes.size and np.ptp(codes))


def _choose_axes(
    trials: Trials, x: str | None, y: str | None, select: dict[str, Any], among: np.ndarray
) -> tuple[str, str | None]:
    axes = trials.cells.axes
    for name in (x, y):
        if name is not None and name not in axes:
            raise ValueError(f"{name!r} is not an axis of this sweep, which has {list(axes)}.")
    if x is not None and x == y:
        raise ValueError(f"x and y are both {x!r}. Choose two different axes.")
    usual = ("learning_rate", EFFECTIVE, "momentum")
    spare = sorted(
        (name for name in axes if name not in (x, y) and (among & trials.takes(name)).any()),
        key=lambda n: (
            n in select or len(axes[n]) == 1,
            usual.index(n) if n in usual else len(usual),
        ),
    )[: (x is None) + (y is None)]
    if x is None:
        spare.sort(key=lambda name: (name == "momentum", name not in usual))
        x, y = (spare.pop(0), y) if spare else (y, None)
    assert x is not None
    return x, y or (spare[0] if spare else None)


def _reduce(trials: Trials, among: np.ndarray, x: str, y: str | None) -> _Places:
    xs = trials.cells.codes(x)
    ys = trials.cells.codes(y) if y else np.zeros_like(xs)
    bests = best_of_each(trials, xs * (ys.max() + 1) + ys, among)
    return _Places(xs[bests.cell], ys[bests.cell], bests.cell, bests.score, bests.why_not)


def _heat_map(ax: Any, places: _Places, across: Scale, up: Scale, style: dict[str, Any]) -> Any:
    from matplotlib import colors

    columns, rows = (np.argsort(np.argsort(scale.places)) for scale in (across, up))

    def mesh(values: np.ndarray, **style: Any) -> Any:
        image = np.full((len(rows), len(columns)), np.nan)
        image[rows[places.y], columns[places.x]] = values
        return ax.pcolormesh(across.edges(), up.edges(), image, rasterized=True, **style)

    scores = mesh(places.score, **style)
    for why, colour in UNSCORED.items():
        if (there := places.why_not == why).any():
            mesh(np.where(there, 1, np.nan), cmap=colors.ListedColormap([colour]))
            ax.scatter([], [], marker="s", s=90, color=colour, label=why)
    return scores


def _scatter(ax: Any, places: _Places, across: Scale, up: Scale, style: dict[str, Any]) -> Any:
    xs, ys = across.places[places.x], up.places[places.y]
    size = float(np.clip(30_000 / len(xs), 1, 90))
    for why, colour in UNSCORED.items():
        if (there := places.why_not == why).any():
            marker = "X" if why == "diverged" else "o"
            ax.scatter(xs[there], ys[there], size, colour, marker=marker, linewidths=0, label=why)
    scored = places.why_not == ""
    return ax.scatter(xs[scored], ys[scored], size, places.score[scored], linewidths=0, **style)


def _stability_limits(
    trials: Trials, among: np.ndarray, across: Scale, up: Scale, curvature: float
) -> list[tuple[np.ndarray, np.ndarray, str, str]]:
    rate, momentum = (up, across) if across.name == "momentum" else (across, up)
    if rate.name not in ("learning_rate", EFFECTIVE) or not (rate.log and momentum.flipped):
        raise ValueError(
            "curvature needs a map of a learning rate above 0 against a momentum below 1, but "
            f"this one is of {across.name!r} against {up.name!r}."
        )
    places = np.geomspace(momentum.edges()[0], momentum.edges()[-1], 200)
    momenta, axes = np.maximum(1 - places, -1), trials.cells.axes
    rules = set(trials.cells.column("nesterov")[among].tolist()) if "nesterov" in axes else {False}
    lines = []
    for nesterov in sorted(rules):
        limit = theory.max_learning_rate(momenta, curvature, nesterov)
        limit = limit / places if rate.name == EFFECTIVE else limit
        xs, ys = (limit, places) if rate is across else (places, limit)
        name = f"{'Nesterov ' * nesterov}stability limit"
        name += "" if trials.facts.default_optimizer else " of sgd_momentum"
        lines.append((xs, ys, ":" if nesterov else "--", name))
    return lines
