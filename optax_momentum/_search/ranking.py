"""Which cell is better than which."""

import numpy as np


def badness(scores: np.ndarray, eligible: np.ndarray, mode: str) -> np.ndarray:
    """Each cell's mean over seeds, signed so that lower is better.

    It is infinite for a cell that cannot win: one whose score is NaN, or that is not `eligible`
    on every seed.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        mean = scores.mean(axis=-1) * (1 if mode == "min" else -1)
    return np.where(eligible.all(axis=-1) & ~np.isnan(mean), mean, np.inf)
