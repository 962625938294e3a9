"""Pictures of runs over time: loss against step, and paths over a loss's contours."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from optax_momentum._results.canvas import canvas
from optax_momentum._results.dataset import Trials
from optax_momentum._results.run import Run
from optax_momentum._training.objective import Objective, starting_model
from optax_momentum._training.problem import Problem, check_problem

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_history(
    trials: Trials, ax: "Axes | None", cells: Iterable[Mapping[str, Any]] | None, curve: str
) -> "Figure":
    curves = [name for name, data in trials.dataset.items() if "step" in data.dims]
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
    ax_.set(xlabel="step", ylabel="training loss" if curve == "history" else name)
    ax_.legend(fontsize="small")
    return figure


def plot_paths(
    problem: Problem,
    runs: Run | Mapping[str, Run],
    ax: "Axes | None" = None,
    *,
    extent: tuple[float, float, float, float] | None = None,
) -> "Figure":
    """Draws runs' paths over the contours of a loss of two parameters.

    Args:
        problem: The problem that was trained. The contours are of its loss on all of its data.
        runs: A run from `om.train(..., path=True)`, or a dict of them by label.
        ax: Where to draw. By default, on a new figure.
        extent: The left, right, bottom and top. By default, a box around the paths.
    """
    check_problem(problem)
    model = starting_model(problem, 0)
    objective = Objective(problem, *model)
    point = objective.flatten(*model)
    start, unravel = ravel_pytree(point.params)
    if start.size != 2 or np.iscomplexobj(start) or callable(problem.data):
        raise ValueError(
            "plot_paths needs a loss of two real parameters, on arrays or no data, but this one "
            f"has {start.size} of dtype {start.dtype}."
        )
    paths = {}
    for name, run in ({"": runs} if isinstance(runs, Run) else runs).items():
        if run.path is None:
            raise ValueError(f"The run {name!r} has no path. Train it with path=True.")
        leaves = jax.tree.leaves(run.path.params)
        paths[name] = np.hstack([np.reshape(x, (len(x), -1)) for x in leaves]).astype(float)
    low, high = _frame(list(paths.values())) if extent is None else np.reshape(extent, (2, 2)).T
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 200).T), axis=-1)
    loss = objective.loss(problem.data)

    def height(place: jax.Array) -> jax.Array:
        there = point._replace(params=unravel(place))
        return loss(loss.consts, there, problem.data, np.uint32(0), np.int32(0))[0]

    heights = np.asarray(
        jax.lax.map(height, grid.reshape(-1, 2).astype(start.dtype), batch_size=200)
    )
    figure, ax_ = canvas(ax)
    # Quantiles give evenly spread contours at any scale, and squaring crowds them at the bottom.
    levels = np.unique(np.nanquantile(heights, np.linspace(0.05, 0.97, 14) ** 2))
    ax_.contour(
        *np.moveaxis(grid, -1, 0),
        heights.reshape(200, 200),
        levels,
        colors="0.8",
        linewidths=0.8,
        linestyles="solid",
    )
    for name, path in paths.items():
        (line,) = ax_.plot(*path.T, marker=".", markersize=4, linewidth=1, label=name)
        ax_.plot(*path[-1], marker="o", color=line.get_color(), markeredgecolor="black", zorder=4)
        ax_.plot(*path[0], marker="s", color="black", zorder=4)
    names = [
        f"params{slot.name}{f'[{index}]' * (leaf.size > 1)}"
        for slot, leaf in zip(
            [s for s in objective.params.slots if s.role == "trained"], point.params, strict=True
        )
        for index in range(leaf.size)
    ]
    ax_.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), xlabel=names[0], ylabel=names[1])
    if any(paths):
        ax_.legend(fontsize="small")
    return figure


def _frame(paths: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The corners of a box around the paths, but for their flight to infinity."""
    points = np.concatenate(paths)
    reach = np.linalg.norm(np.clip(points - points[0], -1e100, 1e100), axis=1)
    scale = max(
        np.linalg.norm(points[0]),
        min(np.linalg.norm(p[min(1, len(p) - 1)] - p[0]) * len(p) for p in paths),
    )
    points = points[reach <= 20 * scale]
    low, high = points.min(axis=0), points.max(axis=0)
    margin = 0.12 * np.where(high > low, high - low, max(np.max(high - low), 1))
    return low - margin, high + margin
