"""Pictures of a sweep's curves."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from optax_momentum._results.canvas import canvas, heading
from optax_momentum._results.trials import Trials
from optax_momentum._results.words import curve_title

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_history(
    trials: Trials, ax: "Axes | None", cells: Iterable[Mapping[str, Any]] | None, curve: str | None
) -> "Figure":
    facts, curve = trials.facts, curve or _usual_curve(trials)
    if curve not in trials.curves:
        raise ValueError(
            f"This sweep has the curves {trials.curves}, and no {curve!r}. Sweep with a history "
            "above 0, and with eval_history=True for the scores."
        )
    if cells is None:
        chosen = _usual_cells(trials)
    else:
        masks = map(trials.matching, [cells] if isinstance(cells, Mapping) else cells)
        chosen = {_foremost(trials, mask): "" for mask in masks}
    figure, ax_ = canvas(ax)
    for cell, prefix in chosen.items():
        endings = (s for s in ("diverged", "pruned", "pending") if s in trials["status"][cell])
        label = prefix + trials.describe(cell) + "".join(f" ({ending})" for ending in endings)
        points, means = trials.curve(cell, curve)
        marker = "o" if len(points) == 1 else None
        (line,) = ax_.plot(points, means, marker=marker, label=textwrap.fill(label, 80))
        if len(seeds := trials.seed_curves(cell, curve)) > 1:
            band = seeds.min(axis=0), seeds.max(axis=0)
            ax_.fill_between(trials.points, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    drawn = {cell: trials.curve(cell, curve)[1] for cell in chosen}
    values = np.concatenate([np.zeros(0), *drawn.values()])
    costs = ["history", "eval_loss"]
    costs += [f"train_{facts.metric}", f"eval_{facts.metric}"] * (facts.mode == "min")
    if curve in costs and (values > 0).any() and values.min() >= 0:
        ax_.set_yscale("log")
        ceiling = 1e3 * max(v[0] for v in drawn.values() if v.size)
        if values.max() > ceiling > 0:  # A run on its way to infinity would flatten the rest.
            ax_.set_ylim(values[values > 0].min() / 2, ceiling)
    ax_.set(xlabel=facts.unit, ylabel=curve_title(curve, facts.scored_on))
    if trials.partial:
        ax_.set_title(heading(trials), fontsize="medium")
    ax_.legend(fontsize="small")
    return figure


def _usual_curve(trials: Trials) -> str:
    if trials.facts.descends and "history" in trials.curves:
        return "history"
    if trials.metric_curve:
        return trials.metric_curve
    return "history" if "history" in trials.curves or not trials.curves else trials.curves[0]


def _usual_cells(trials: Trials) -> dict[int, str]:
    """The cells to draw, each with the start of its label."""
    if (best := trials.best()) is None:
        return {_foremost(trials, trials.distinct): ""}
    when = " so far" * trials.partial
    chosen = {best: f"best{when}: "}
    for own in trials.rivals.values():
        if (cell := trials.best(own)) is not None:
            chosen.setdefault(cell, f"best{when} with ")
    if (plain := trials.best_plain()) is not None:
        noun = "plain SGD" if trials.facts.default_optimizer else "at γ = 0"
        chosen.setdefault(plain, f"best {noun}{when}: ")
    return chosen


def _foremost(trials: Trials, among: np.ndarray) -> int:
    """The best of some cells, or while none has finished the one that has got furthest."""
    waiting = np.flatnonzero(among & trials.undecided)
    if waiting.size and trials.best(among) is None:
        progress = trials["steps_run"][waiting].max(axis=1) / trials.paces[waiting]
        return int(waiting[progress.argmax()])
    return int(trials.ranked[among[trials.ranked]][0])
