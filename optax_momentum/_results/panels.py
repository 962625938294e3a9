"""The picture of each axis's profile, a panel an axis."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optax_momentum._cells.grid import is_numeric, labels
from optax_momentum._results.canvas import canvases, heading
from optax_momentum._results.maps import WINNER, best_label
from optax_momentum._results.profiles import Ranges, is_sampled, profile
from optax_momentum._results.scales import UNSCORED, Scale
from optax_momentum._results.trials import Trials

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_DOTS = 2000
_ROUND_MOMENTA = np.array([-0.9, 0, 0.5, 0.8, 0.9, 0.97, 0.99, 0.999, 0.9999])


class _Frame(NamedTuple):
    """The scores that the panels show. Worse ones are drawn at `worst`, as arrowheads."""

    best: float
    worst: float
    log: bool

    def at(self, share: float) -> float:
        """The score this share of the way from the best to the worst."""
        if self.log:
            return float(self.best * (self.worst / self.best) ** share)
        return self.best + share * (self.worst - self.best)

    def clip(self, scores: np.ndarray) -> np.ndarray:
        return np.clip(scores, min(self.best, self.worst), max(self.best, self.worst))


def draw_axes(
    trials: Trials,
    ax: "Axes | Sequence[Axes] | None",
    names: Sequence[str] | None,
    chosen: int | None = None,
) -> "Figure":
    """`chosen` is a cell that has won on other seeds."""
    facts, names = trials.facts, _read_names(trials, names)
    lines = {name: _lines(trials, name) for name in names}
    frame = _frame(trials, [found for own in lines.values() for found in own.values()])
    columns = len(names) if len(names) <= 3 else min(4, (len(names) + 1) // 2)
    size = (max(6, 3.2 * columns), 2.7 * -(-len(names) // columns) + 1)
    figure, panels = canvases(ax, len(names), columns, figsize=size, sharey=True)
    for name, panel in zip(names, panels, strict=True):
        places = _place(trials, panel, name)
        _draw(trials, panel, name, places, lines[name], frame)
        if chosen is not None:
            line = {"color": "black", "linestyle": "--", "linewidth": 1}
            x = places[trials.cells.codes(name, chosen)]
            panel.axvline(x, label="winner", **line)
    source = f"{facts.scored_on} ".removeprefix("no ")
    for panel in panels[:: columns if ax is None else len(panels)]:
        panel.set_ylabel(f"final {source}{facts.metric}")
    title = "The best at each value, over the other axes"
    title += f"; mean and range of {len(trials.seeds)} seeds" * (len(trials.seeds) > 1)
    keys = {
        label: handle
        for panel in panels
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if ax is None:
        figure.suptitle(heading(trials, title), fontsize="medium")
        style = {"loc": "outside lower center", "ncols": 2 * columns + 1, "frameon": False}
        figure.legend(keys.values(), keys, fontsize="small", markerscale=0.8, **style)
    else:  # The rest of the figure is the user's.
        panels[0].set_title(heading(trials), fontsize="small")
        panels[0].legend(keys.values(), keys, fontsize="small", markerscale=0.8)
    return figure


def _read_names(trials: Trials, names: Sequence[str] | None) -> list[str]:
    axes = [name for name in trials.cells.axes if trials.takes(name).any()]
    if names is None:
        return [name for name in axes if name in trials.varied] or axes
    names = [names] if isinstance(names, str) else list(names)
    if not names or not set(names) <= set(axes):
        raise ValueError(f"names must hold some of this sweep's axes, {axes}, but is {names}.")
    return names


def _lines(trials: Trials, name: str) -> dict[str, Ranges]:
    """A profile for each optimizer that takes the axis, by name, or else one that has no name."""
    takers = trials.takes(name)
    masks = {rival: own for rival, own in trials.rivals.items() if (own & takers).any()}
    sampled = is_sampled(trials, name)
    return {
        rival: profile(trials, name, own, int(np.clip(own.sum() // 8, 3, 10)) if sampled else None)
        for rival, own in (masks or {"": takers}).items()
    }


def _frame(trials: Trials, lines: list[Ranges]) -> _Frame:
    """All of the lines, unless a score is so poor that it would flatten the rest."""
    sign = 1 if trials.facts.mode == "min" else -1
    every = trials.badness[trials.contenders]
    drawn = sign * np.concatenate([line.bests.score for line in lines])
    every, drawn = every[np.isfinite(every)], drawn[np.isfinite(drawn)]
    if not drawn.size:
        return _Frame(0, sign, False)
    if log := bool(sign > 0 and every.min() >= 0 and every.max() > 0):
        floor = every[every > 0].min() / (1 if every.min() > 0 else 10)
        every, drawn = np.log(np.maximum(every, floor)), np.log(np.maximum(drawn, floor))
    best = every.min()
    behind = every[every > best]
    usual = np.quantile(behind, 0.5, method="lower") - best if behind.size else abs(best) / 10 or 1
    worst = drawn[drawn <= best + 5 * usual].max(initial=best + usual / 2)
    if log:
        return _Frame(np.exp(best), np.exp(min(worst, best + 200)), bool(worst - best > np.log(5)))
    return _Frame(sign * best, sign * worst, False)


def _draw(
    trials: Trials, ax: Any, name: str, places: np.ndarray, lines: dict[str, Ranges], frame: _Frame
) -> None:
    """Each line over faint dots for its cells, and beyond the worst score a mark where none is."""
    codes = trials.cells.codes(name)
    joined, sampled = is_numeric(trials.cells.axes[name]), is_sampled(trials, name)
    scores, rising = trials[trials.facts.metric], frame.worst > frame.best
    ax.set(yscale="log" if frame.log else "linear", ylim=sorted((frame.at(-0.1), frame.at(1.16))))
    for rival, found in lines.items():
        colour = f"C{list(trials.rivals).index(rival)}" if rival else "C0"
        cells = trials.contenders
        cells = cells[trials.rivals[rival][cells]] if rival else cells
        cells = cells[:: 1 + len(cells) // _MOST_DOTS]
        means = scores[cells].mean(axis=1, dtype=np.float64)
        inside = frame.clip(means) == means
        dots = {"s": 12, "color": colour, "alpha": 0.3, "linewidths": 0}
        ax.scatter(
            places[codes[cells[inside]]], means[inside], label=None if rival else "a cell", **dots
        )

        bests = found.bests
        xs, ys = places[codes[bests.cell]], frame.clip(bests.score)
        label = rival or ("best in each range" if sampled else "best at each value")
        style = {"linestyle": "-" if joined else "", "markersize": 5 if len(xs) < 30 else 0}
        ax.plot(xs, ys, marker="o", color=colour, label=label, **style)
        beyond = (ys == frame.worst) & ~np.isclose(bests.score, frame.worst, rtol=1e-6, atol=0)
        if beyond.any():
            arrow = {"marker": "^" if rising else "v", "color": colour, "s": 70, "zorder": 3}
            ax.scatter(xs[beyond], ys[beyond], label="off the scale", **arrow)
        if len(trials.seeds) > 1 and (known := bests.why_not == "").any():
            seeds = scores[bests.cell[known]]
            ax.vlines(xs[known], seeds.min(axis=1), seeds.max(axis=1), colour, linewidth=1)

        each = profile(trials, name, trials.rivals[rival] if rival else trials.takes(name)).bests
        for why, shade in UNSCORED.items():
            if (there := each.cell[each.why_not == why]).size:
                mark = {"marker": "X" if why == "diverged" else "s", "s": 55, "color": shade}
                rim = {"edgecolors": colour, "linewidths": 0.6 * bool(rival)}
                heights = np.full(len(there), frame.at(1.09))
                ax.scatter(places[codes[there]], heights, label=why, **mark, **rim)
    if (best := trials.best()) is None:
        ax.set_yticks([])
    elif name not in trials.ignored(best):
        label = best_label(trials, best, trials.distinct)
        ax.scatter(places[codes[best]], frame.best, label=label, **WINNER | {"s": 180})


def _place(trials: Trials, ax: Any, name: str) -> np.ndarray:
    """Sets up a panel's horizontal side, and gives the place there of each of the axis's values."""
    axis = trials.cells.axes[name]
    scale = Scale(name, np.array(labels(axis), object) if axis.dtype == object else axis)
    if not is_sampled(trials, name) or not np.isfinite(axis).all():
        scale.apply(ax, "x", 0.04, room=6)
        if axis.dtype.kind in "OU":
            long = sum(len(tick.get_text()) for tick in ax.get_xticklabels()) > 28
            ax.tick_params("x", labelrotation=30 * long)
        return scale.places
    # Samples are drawn on the scale on which they are the more evenly spread.
    if scale.log and _lopsided(np.log(scale.places)) <= _lopsided(axis):
        scale.apply(ax, "x", 0.04, room=6)
        if scale.flipped:
            low, high = sorted(ax.get_xlim())
            ticks = _ROUND_MOMENTA[(low <= 1 - _ROUND_MOMENTA) & (high >= 1 - _ROUND_MOMENTA)]
            if len(ticks) > 1:
                ax.set_xticks(1 - ticks, [f"{tick:g}" for tick in ticks])
        return scale.places
    pad = 0.05 * np.ptp(axis)
    ax.set(xlabel=scale.title, xlim=(axis.min() - pad, axis.max() + pad))
    return axis


def _lopsided(values: np.ndarray) -> float:
    """How far the mean is from the middle of the range, as a share of it."""
    return float(abs((values.mean() - values.min()) / np.ptp(values) - 0.5))
