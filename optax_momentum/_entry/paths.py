"""`plot_paths`: runs over the contours of their loss."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from optax_momentum._results.canvas import canvas
from optax_momentum._results.run import Run
from optax_momentum._training.data import as_arrays
from optax_momentum._training.objective import Objective
from optax_momentum._training.problem import Problem, check_problem

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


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

    Example:
        >>> problem = om.Problem(lambda p: p[0] ** 2 + 10 * p[1] ** 2, np.ones(2))
        >>> run = om.train(problem, om.sgd_momentum(0.02), steps=30, path=True)
        >>> om.plot_paths(problem, run).savefig("path.png")
    """
    check_problem(problem)
    objective = Objective(problem)
    origin, parameters = objective.arrays(0), objective.parameters
    trained = parameters.trained(origin["params"])
    start, unravel = ravel_pytree(trained)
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
        places = np.hstack([np.reshape(x, (len(x), -1)) for x in leaves]).astype(float)
        paths[name] = places[np.isfinite(places).all(axis=1)]
    low, high = _frame(list(paths.values())) if extent is None else np.reshape(extent, (2, 2)).T
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 200).T), axis=-1)
    data, key = jax.device_put(as_arrays("data", problem.data, {})), jax.random.key(0)

    def height(place: jax.Array) -> jax.Array:
        there = parameters.replace(origin["params"], unravel(place))
        return objective.loss(there, origin["state"], data, key).loss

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
        name + f"[{index}]" * (leaf.size > 1)
        for name, leaf in zip(parameters.names, trained, strict=True)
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
