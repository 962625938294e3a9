"""A Gaussian process: a guess at the badness of untried cells, and how sure it is.

A few dozen trials cannot settle its length scales or its noise. So those are drawn from a prior,
and the draws that explain the trials best are averaged, which takes no optimizer.
"""

import numpy as np

from optax_momentum._search.ranking import places

_DRAWS, _KEPT = 64, 6
_MOST_TRIALS = 200  # The cost is cubic, and the worst trials say least about the best.
_RATE_LENGTH, _OTHER_LENGTH = 0.9, 1.3  # How far a feature must move to change the badness.
_PRIOR_MEAN = 0.7  # Far from every trial, a cell is likely to be worse than their average.


def tamed(standings: np.ndarray, noisy: bool) -> np.ndarray:
    """Badness that a smooth model can fit, whatever the metric's scale and however runs failed.

    Ranks alone would blow up the luck among near ties. So noisy scores also count by their distance
    from the best, in units of the median's.
    """
    values, first = places(standings) / len(standings), standings[:, 0]
    finite = np.isfinite(first)
    if noisy and finite.any() and (unit := np.median(first[finite]) - first[finite].min()) > 0:
        with np.errstate(over="ignore"):
            values += np.log1p(((first - first[finite].min()) / unit).clip(0, 8))
    values = np.where(finite, values, values.max() + 0.2)
    return np.asarray((values - values.mean()) / (values.std() or 1))


class Surrogate:
    """Fits `badness` at `features`, whose first two are the effective rate and the memory.

    Where noise sets the best rate, good cells share η/(1 − γ). Where curvature does, they share η.
    So each draw has its own slant between the two.
    """

    def __init__(self, features: np.ndarray, badness: np.ndarray, noisy: bool) -> None:
        best, rng = np.argsort(badness, kind="stable")[:_MOST_TRIALS], np.random.default_rng(0)
        self._known, targets, size = features[best], badness[best] - _PRIOR_MEAN, features.shape[1]
        lengths = np.array([_RATE_LENGTH] + [_OTHER_LENGTH] * (size - 1))
        lengths = lengths * np.exp(rng.normal(0, 0.5, (_DRAWS, size)))
        self._maps = np.eye(size) / lengths[:, None]
        self._maps[:, 1, 0] = -(rng.random(_DRAWS) ** (3 if noisy else 1)) / lengths[:, 0]
        least, most = (0.1, 0.5) if noisy else (0.03, 0.3)  # Of the spread of the badness.
        self._noise = (least * (most / least) ** rng.random(_DRAWS)) ** 2
        noise = self._noise[:, None, None] * np.eye(len(best))
        factors = np.linalg.cholesky(self._covariance(self._known, self._known) + noise)
        whitened = np.linalg.solve(factors, targets)
        fit = -(whitened**2).sum(axis=1) / 2 - np.log(factors.diagonal(0, 1, 2)).sum(axis=1)
        kept = np.argsort(-fit)[:_KEPT]
        weights = np.exp(fit[kept] - fit.max())
        self._weights = weights / weights.sum()
        self._maps = self._maps[kept]
        self._noise = self._noise[kept]
        self._whiten, self._whitened = np.linalg.inv(factors[kept]), whitened[kept]

    def expected(self, features: np.ndarray) -> np.ndarray:
        """The badness that cells would have without their luck."""
        return self._mean(self._whiten @ self._covariance(self._known, features))

    def choose(
        self, features: np.ndarray, allowed: list[np.ndarray], daring: float, apart: float
    ) -> list[int]:
        """One promising row of `features` for each mask in `allowed`, while there are any.

        Promise is a low expected badness, or doubt, which counts `daring` times. Each choice lowers
        the doubt around it as if it had been run, so a batch spreads out. No two are
        within `apart` of each other.
        """
        explained = self._whiten @ self._covariance(self._known, features)
        mean, chosen = self._mean(explained), []
        open_ = np.ones(len(features), bool)
        for mask in allowed:
            variance = (1 - (explained**2).sum(axis=1)).clip(0)
            bound = np.where(
                mask & open_, mean - daring * np.sqrt(self._weights @ variance), np.inf
            )
            if bound[row := int(bound.argmin())] == np.inf:
                continue
            chosen.append(row)
            open_ &= np.abs(features - features[row]).max(axis=1) > apart
            shared = self._covariance(features[[row]], features)
            shared -= explained[:, None, :, row] @ explained
            shared /= np.sqrt(variance[:, row] + self._noise)[:, None, None]
            explained = np.concatenate([explained, shared], axis=1)
        return chosen

    def _mean(self, explained: np.ndarray) -> np.ndarray:
        return np.asarray(self._weights @ (self._whitened[:, None] @ explained)[:, 0] + _PRIOR_MEAN)

    def _covariance(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Matérn's 5/2, for each draw."""
        a, b = rows @ self._maps, columns @ self._maps
        squares = (a**2).sum(-1)[:, :, None] + (b**2).sum(-1)[:, None] - 2 * a @ b.swapaxes(1, 2)
        r = np.sqrt(5 * squares.clip(0))
        return np.asarray((1 + r + r**2 / 3) * np.exp(-r))
