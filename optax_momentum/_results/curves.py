"""Pictures of a sweep's curves."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from optax_momentum._results.canvas import canvas
from optax_momentum._results.dataset import Trials

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_history(
    trials: Trials, ax: "Axes | None", cells: Iterable[Mapping[str, Any]] | None, curve: str
) -> "Figure":
    curves = [name for name, data in trials.dataset.items() if trials.facts.unit in data.dims]
    if curve not in curves:
        raise ValueError(
            f"This sweep has the curves {curves}, and no {curve!r}. Sweep with a history above 0, "
            "and with eval_history=True for the scores."
        )
    if cells is None:
        best, plain = trials.best(), trials.best_plain()
        baseline = "best plain SGD: " if trials.facts.default_optimizer else "best at γ = 0: "
        lines = {plain: baseline, best: "best: "} if best is not None else {trials.ranked[0]: ""}
        chosen = {cell: prefix for cell, prefix in reversed(lines.items()) if cell is not None}
    else:
        masks = map(trials.matching, [cells] if isinstance(cells, Mapping) else cells)
        chosen = {int(trials.ranked[mask[trials.ranked]][0]): "" for mask in masks}
    figure, ax_ = canvas(ax)
    for cell, prefix in chosen.items():
        ending = "".join(f" ({s})" for s in ("diverged", "pruned") if s in trials["status"][cell])
        (line,) = ax_.plot(
            *trials.curve(cell, curve), label=prefix + trials.describe(cell) + ending
        )
        if len(trials.seeds) > 1:
            band = trials[curve][cell].min(axis=0), trials[curve][cell].max(axis=0)
            ax_.fill_between(trials.points, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    drawn = {cell: trials.curve(cell, curve)[1] for cell in chosen}
    values = np.concatenate([np.zeros(0), *drawn.values()])
    if curve in ("history", "eval_loss") and (values > 0).any() and values.min() >= 0:
        ax_.set_yscale("log")
        ceiling = 1e3 * max(v[0] for v in drawn.values() if v.size)
        if values.max() > ceiling > 0:  # A run on its way to infinity would flatten the rest.
            ax_.set_ylim(values[values > 0].min() / 2, ceiling)
    name = curve.replace("eval_", f"{trials.facts.scored_on} ".removeprefix("no "), 1)
    ax_.set(xlabel=trials.facts.unit, ylabel="training loss" if curve == "history" else name)
    ax_.legend(fontsize="small")
    return figure
