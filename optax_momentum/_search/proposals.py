"""Which points `tune` tries next, and which of the tried ones go to the final."""

import numpy as np

from optax_momentum._search.surrogate import Surrogate
from optax_momentum._search.terrain import Terrain

_CANDIDATES = 600
_PLAIN_EVERY = 4  # One trial in so many has no momentum, so that the baseline is tuned too.
_LEAST_MEMORY = 0.1  # Less momentum than this is plain SGD in all but name.
_APART = {True: 0.08, False: 0.004}  # The least distance between trials, by whether luck counts.
_FINALISTS_APART = 0.2
_DARING = 1.0
_STRIDE = 0.4


def opening(
    terrain: Terrain, rate: float, count: int, noisy: bool, rng: np.random.Generator
) -> np.ndarray:
    """A Latin hypercube, around the effective rate that did best in short runs of plain SGD."""

    def hypercube(count: int) -> np.ndarray:
        strata = np.stack([rng.permutation(count) for _ in terrain.names], axis=1)
        return np.asarray((strata + rng.uniform(0.25, 0.75, strata.shape)) / max(1, count))

    plain = 0 if terrain.memory is None else max(1, count // _PLAIN_EVERY)
    points = np.concatenate([hypercube(plain), hypercube(count - plain)])
    memories = np.zeros(count)
    if terrain.memory is not None:
        least, most = 0.3, min(terrain.longest, 1.5 if noisy else 2)
        memories[plain:] = least + (most - least) * points[plain:, terrain.memory]
        points[:, terrain.memory] = memories
    if terrain.rate is not None:
        # A long run wants a lower rate than a short one, and momentum makes a higher one stable.
        offsets = 1.2 * points[:, terrain.rate] - 0.8 + memories * (0.25 if noisy else 0.8)
        points[:, terrain.rate] = rate + offsets
    return terrain.inside(points)


def following(
    terrain: Terrain,
    tried: np.ndarray,
    badness: np.ndarray,
    count: int,
    noisy: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Up to `count` new points that a model of the trials so far finds promising."""
    known = terrain.features(tried)
    model = Surrogate(known, badness, noisy)
    order = np.argsort(model.expected(known) if noisy else badness, kind="stable")
    candidates = _candidates(terrain, tried[order], noisy, rng)
    features = terrain.features(candidates)
    new = np.ones(len(candidates), bool)
    for row in known:
        new &= np.abs(features - row).max(axis=1) > _APART[noisy]
    plain, turns = terrain.plain(candidates), range(len(tried), len(tried) + count)
    allowed = [new] * count
    if terrain.memory is not None and (new & plain).any():
        allowed = [new & (plain == (turn % _PLAIN_EVERY == 1)) for turn in turns]
    return candidates[model.choose(features, allowed, _DARING, _APART[noisy])]


def finalists(
    terrain: Terrain,
    tried: np.ndarray,
    badness: np.ndarray,
    completed: np.ndarray,
    count: int,
    noisy: bool,
) -> np.ndarray:
    """The best point without momentum and with it, the best by its own score, and then others.

    Those lie a little apart, since the final could not tell near neighbours from each other.
    """
    features, plain = terrain.features(tried), terrain.plain(tried)
    top = np.lexsort((badness, ~completed))[0]
    if noisy:  # A lucky trial among poor ones is not to be trusted.
        badness = Surrogate(features, badness, noisy).expected(features)
    order = np.lexsort((features[:, 0], badness, ~completed))
    chosen = [*order[plain[order]][:1], *order[~plain[order]][:1]]
    chosen += [top] * (top not in chosen and len(chosen) < count and bool(completed[top]))
    for row in order[completed[order]]:
        gap = np.linalg.norm(features[chosen] - features[row], axis=1).min()
        if len(chosen) < count and gap > _FINALISTS_APART * noisy:
            chosen.append(row)
    return tried[[row for row in order if row in chosen]]


def _candidates(
    terrain: Terrain, ranked: np.ndarray, noisy: bool, rng: np.random.Generator
) -> np.ndarray:
    """Random steps of all sizes from the best points, and from the best without momentum."""
    points = ranked[rng.choice([0, 0, 1, 2], _CANDIDATES) % len(ranked)]
    plain, baselines = np.arange(_CANDIDATES) % _PLAIN_EVERY == 0, ranked[terrain.plain(ranked)]
    if terrain.memory is not None and baselines.size:
        points[:: 2 * _PLAIN_EVERY] = baselines[0]
    sizes = np.exp(rng.uniform(np.log(_APART[noisy]), np.log(_STRIDE), (_CANDIDATES, 1)))
    points += sizes * rng.normal(size=points.shape).clip(-2, 2)
    if terrain.memory is not None:
        points[:, terrain.memory] = points[:, terrain.memory].clip(_LEAST_MEMORY) * ~plain
        if terrain.rate is not None and baselines.size:
            points[plain, terrain.rate] = _bisected(baselines[:, terrain.rate])
    return terrain.inside(points)


def _bisected(rates: np.ndarray) -> float:
    """The middle of the wider gap beside the first of `rates`, or a step beyond if it is at an end.

    Plain SGD is often best just short of diverging, and a smooth model shies away from that cliff.
    """
    best = rates[0]
    below = rates[rates < best].max(initial=best - 2 * _STRIDE)
    above = rates[rates > best].min(initial=best + 2 * _STRIDE)
    return float(best + (above if above - best >= best - below else below)) / 2
