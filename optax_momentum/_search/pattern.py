"""Where `tune` looks next: a lattice, then a pattern search around its best point.

A point is (log₁₀ η/(1 − γ), log₁₀ 1/(1 − γ)): the effective rate and the memory. Good cells form a
band along the second, where in η and γ they would form a thin, curved one.
"""

import dataclasses
import math

import numpy as np

_STRIDE = np.array([1 / 2, 2 / 3])  # Of the lattice.
_BLUR = np.array([0.15, 0.4])  # About how far a noisy score says something.
_APART = 0.5  # The least distance between noisy finalists, in those units.
_AROUND = np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)])


def as_cell(point: np.ndarray) -> dict[str, float]:
    """Rounded to three digits, so that what the report prints is what was run."""
    forgetting = float(f"{10 ** -point[1]:.3g}")
    return {
        "learning_rate": float(f"{10 ** point[0] * forgetting:.3g}"),
        "momentum": round(1 - forgetting, 6),
    }


@dataclasses.dataclass
class _Walk:
    """One pattern search: it steps to a better neighbour, or else looks closer."""

    stride: np.ndarray
    finest: float
    centre: int | None = None


class Search:
    """Ask for points, and tell their badness. Only the order of the scores matters.

    Args:
        rate: A good learning rate for plain SGD over a short run.
        steps: The length of a run.
        runs: How many points may be tried in all.
        noisy: Whether a score is partly luck.
    """

    def __init__(self, rate: float, steps: int, runs: int, noisy: bool) -> None:
        self.points, self.badness = np.zeros((0, 2)), np.zeros(0)
        self._start, self._runs, self._noisy = math.log10(rate), runs, noisy
        # A memory near the run's length would never get up to speed.
        self._longest = math.log10(min(1000, max(2, steps / 3)))
        self._walks = (
            _Walk(_STRIDE / 2, finest=0.05 if noisy else 0.02),
            _Walk(_STRIDE / 2 * [1, 0], finest=0.1 if noisy else 0.02),  # Plain SGD.
        )

    def ask(self) -> np.ndarray:
        """The next points to try, or none when the search is over."""
        left = self._runs - len(self.points)
        if not np.isfinite(self.badness).any():
            return self._lattice()[:left]
        proposed: list[np.ndarray] = []
        for walk in self._walks:
            proposed += self._step(walk, np.array([*self.points, *proposed]))
        return np.reshape(proposed, (-1, 2))[:left]

    def tell(self, points: np.ndarray, badness: np.ndarray) -> None:
        self.points = np.concatenate([self.points, points])
        self.badness = np.concatenate([self.badness, badness])

    def finalists(self, count: int) -> np.ndarray:
        """The best point without momentum and with it, then others, spread a little apart."""
        order = self._order()
        plain = self.points[order, 1] == 0
        chosen = [*order[plain][:1], *order[~plain][:1]]
        for index in [self.badness.argmin(), *order]:
            gaps = np.linalg.norm((self.points[chosen] - self.points[index]) / _BLUR, axis=1)
            if gaps.min() > (_APART if self._noisy else 0) and len(chosen) < count:
                chosen.append(index)
        return self.points[chosen]

    def _lattice(self) -> np.ndarray:
        """Around the probes' rate, or if every point so far has failed, below them all."""
        side = max(2, min(7, round(math.sqrt(0.45 * self._runs))))
        rates = _STRIDE[0] * np.arange(side)
        if len(self.points):
            rates += self.points[:, 0].min() - _STRIDE[0] * side
        else:
            rates += self._start - rates.mean()
        memories = np.linspace(0, min(2, side - 1, self._longest), side)
        # Plain SGD's limit is lower, so its row is too. That also staggers the lattice.
        return np.array([(r - _STRIDE[0] / 2 * (m == 0), m) for m in memories for r in rates])

    def _step(self, walk: _Walk, known: np.ndarray) -> list[np.ndarray]:
        order = self._order()
        order = order if walk.stride[1] else order[self.points[order, 1] == 0]
        best, rates = int(order[0]), self.points[order, 0]
        if best == walk.centre:
            walk.stride = walk.stride / 2
        elif walk.centre is not None and rates[0] in (rates.min(), rates.max()):
            walk.stride = np.minimum(walk.stride * 2, _STRIDE * 2)  # At the edge, so hurry on.
        walk.centre = best
        while walk.stride[0] >= walk.finest:
            fresh: list[np.ndarray] = []
            for point in self.points[best] + _AROUND * walk.stride:
                point[1] = min(point[1], self._longest) if point[1] > 0.02 else 0
                others = np.array([*known, *fresh])
                near = np.all(np.abs(others - point) <= 0.45 * walk.stride, axis=1)
                if not np.any(near & ((others[:, 1] == 0) == (point[1] == 0))):
                    fresh.append(point)
            if fresh:
                return fresh
            walk.stride = walk.stride / 2
        return []

    def _order(self) -> np.ndarray:
        """The points from best to worst. Failed ones come last, the lowest rate first."""
        ranks = np.unique(self.badness, return_inverse=True)[1].astype(float)
        if self._noisy:  # A lucky point among poor ones is not to be trusted.
            offsets = (self.points[:, None] - self.points) / _BLUR
            weights = np.exp(-(offsets**2).sum(axis=-1) / 2)
            ranks = np.maximum(ranks, weights @ ranks / weights.sum(axis=1))
        return np.lexsort((self.points[:, 0], np.where(np.isfinite(self.badness), ranks, np.inf)))
