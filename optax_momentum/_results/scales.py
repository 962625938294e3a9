"""How a map places an axis's values, and how it colours scores."""

from typing import Any

import numpy as np

from optax_momentum._cells.grid import EFFECTIVE, is_numeric
from optax_momentum._results.words import show

UNSCORED = {"diverged": "#d98c8c", "pruned": "#d9d9d9", "pending": "#b5cde6", "no score": "#8c8c8c"}
_SYMBOLS = {
    "learning_rate": "learning rate η",
    "momentum": "momentum γ",
    EFFECTIVE: "effective learning rate η/(1 − γ)",
}


class Scale:
    """One side of a map.

    Momentum is placed at 1 − γ on a reversed log axis, so that it grows upwards. Other positive
    numbers go on a log axis, and what fits on neither is evenly spaced.

    Attributes:
        places: The position of each of the axis's values.
    """

    def __init__(self, name: str, values: np.ndarray) -> None:
        self.name, self.values, self.title = name, values, _SYMBOLS.get(name, name)
        self.flipped = name == "momentum" and is_numeric(values) and values.max() < 1
        self.log = self.flipped or (
            is_numeric(values) and 0 < values.min() <= values.max() < np.inf
        )
        if self.log:
            self.places = self.place(values.astype(float))
        else:
            ranks = np.argsort(np.argsort(values)) if is_numeric(values) else np.arange(len(values))
            self.places = ranks.astype(float)

    def place(self, values: Any) -> Any:
        return 1 - values if self.flipped else values

    def edges(self) -> np.ndarray:
        """The borders between the sorted places."""
        centres = np.sort(np.log(self.places) if self.log else self.places)
        gaps = np.diff(centres) if len(centres) > 1 else np.ones(1)
        edges = np.concatenate(
            [centres[:1] - gaps[0] / 2, centres + np.append(gaps, gaps[-1])[-len(centres) :] / 2]
        )
        return np.asarray(np.exp(edges) if self.log else edges)

    def apply(self, ax: Any, side: str, margin: float, room: int = 16) -> None:
        """Sets the scale, limits, ticks and label of the `"x"` or `"y"` side.

        `room` is how many labels would fit along it.
        """
        low, high = self.edges()[[0, -1]]
        if self.log:
            pad = (self.places.max() / self.places.min()) ** margin
            low, high = min(low, self.places.min() / pad), max(high, self.places.max() * pad)
        ax.set(
            **{
                f"{side}scale": "log" if self.log else "linear",
                f"{side}lim": (high, low) if self.flipped else (low, high),
                f"{side}label": self.title,
            }
        )
        axis = getattr(ax, f"{side}axis")
        decades = np.log10(self.places.max() / self.places.min()) if self.log else 0
        if self.flipped or len(self.values) <= 7 or decades < 2:
            shown = self._spaced(room)
            labels = [self._label(value) for value in self.values[shown].tolist()]
            axis.set_ticks(self.places[shown], labels)
            axis.set_ticks([], minor=True)

    def _spaced(self, room: int) -> np.ndarray:
        """Up to about nine of the values, far enough apart for their labels."""
        position = np.log(self.places) if self.log else self.places
        targets = np.linspace(position.min(), position.max(), 9)
        nearest = np.unique(np.abs(position - targets[:, None]).argmin(axis=1))
        if len(position) <= 12:
            nearest = np.arange(len(position))
        chosen: list[int] = []
        for index in nearest[np.argsort(-position[nearest])]:
            if not chosen or position[chosen[-1]] - position[index] > np.ptp(position) / room:
                chosen.append(index)
        return np.array(chosen)

    def _label(self, value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) and not 0.99 < value < 1 else show(value)


def colour_scale(scores: np.ndarray, mode: str) -> tuple[Any, str]:
    """A Matplotlib norm that the better half of the scores sets, and the colour bar's open end."""
    from matplotlib import colors

    scores = scores[np.isfinite(scores)]
    positive = scores[scores > 0]
    log = mode == "min" and positive.size > 0 and scores.min() >= 0
    sign = 1 if mode == "min" else -1
    values = np.unique(sign * (np.log(positive) if log else scores))
    if values.size < 2:
        return colors.Normalize(), "neither"
    best, middle = values[0], values[max(1, (values.size - 1) // 2)]
    # Scores that crowd at the top, as accuracies do, would leave no range for the rest.
    worst = min(values[int(0.95 * values.size)], middle + (1 if log else 3) * (middle - best))
    low, high = sorted((sign * best, sign * worst))
    end = "neither" if worst == values[-1] else "max" if mode == "min" else "min"
    if not log:
        return colors.Normalize(low, high), end
    low, high = np.exp(low), np.exp(high)
    return (colors.LogNorm if high > 3 * low else colors.Normalize)(low, high), end
