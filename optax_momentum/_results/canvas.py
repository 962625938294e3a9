"""Where pictures get their Matplotlib axes, which loads Matplotlib only when one is drawn."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def canvas(ax: "Axes | None") -> tuple[Any, Any]:
    """The figure and axes to draw on: those given, or new ones."""
    if ax is not None:
        if not hasattr(ax, "get_figure"):
            raise TypeError(f"ax must be Matplotlib axes, but is {ax!r}. Name the other arguments.")
        return ax.get_figure(root=True), ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Pictures need Matplotlib. Install optax_momentum's `plot` extra, or "
            "`pip install matplotlib`."
        ) from error
    return pyplot.subplots(figsize=(7, 5), layout="constrained")
