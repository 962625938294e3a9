"""What momentum does on a quadratic, in closed form.

Every function broadcasts its arguments and computes in NumPy float64. The results are exact on
quadratics under a constant learning rate, and only a guide elsewhere.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["convergence_rate", "max_learning_rate", "optimal"]

_Floats = NDArray[np.float64]


def convergence_rate(
    learning_rate: ArrayLike,
    momentum: ArrayLike,
    curvatures: ArrayLike,
    nesterov: ArrayLike = False,
) -> _Floats:
    """The factor by which the distance to the minimum shrinks each step, in the long run.

    Along a direction of curvature λ, the error follows z² − tz + d = 0, where t = 1 + γ − ηλ and
    d = γ for heavy ball, and t = (1 + γ)(1 − ηλ) and d = γ(1 − ηλ) for Nesterov. The rate is the
    largest root in size, over all directions. Above 1, the run diverges. The loss shrinks by its
    square.

    Args:
        learning_rate: η.
        momentum: γ.
        curvatures: One or more eigenvalues of the Hessian. They are reduced over, not broadcast.
        nesterov: Whether the rule is Nesterov's.

    Examples:
        >>> print(convergence_rate(0.1, [0.0, 0.81], curvatures=[1, 2]))
        [0.9 0.9]
    """
    spectrum = _floats(curvatures).ravel()
    if not spectrum.size:
        raise ValueError("curvatures is empty. Give at least one eigenvalue of the Hessian.")
    rate, gamma = _floats(learning_rate), _floats(momentum)
    worst = np.zeros(())
    # Stable polynomials form a convex set, and t and d are linear in λ: the extremes decide.
    for curvature in (spectrum.min(), spectrum.max()):
        shrink = 1 - rate * curvature
        determinant = np.where(nesterov, gamma * shrink, gamma)
        trace = shrink + determinant
        root = np.sqrt(trace**2 - 4 * determinant + 0j)
        worst = np.maximum(worst, np.abs(np.abs(trace) + root) / 2)
    return worst


def max_learning_rate(
    momentum: ArrayLike, curvature: ArrayLike, nesterov: ArrayLike = False
) -> _Floats:
    """The η from which runs no longer converge, given the largest curvature L.

    It is 2(1 + γ)/L for heavy ball, and 2(1 + γ)/((1 + 2γ)L) for Nesterov.

    Examples:
        >>> print(max_learning_rate([0.0, 0.5], curvature=10))
        [0.2 0.3]
    """
    gamma, largest = _floats(momentum), _positive("curvature", curvature)
    if not np.all(np.abs(gamma) <= 1):
        raise ValueError(f"momentum must be from -1 to 1, but is {gamma}.")
    # Under a negative γ, Nesterov's determinant can reach 1 first.
    with np.errstate(divide="ignore", over="ignore"):
        by_trace = np.where(gamma > -0.5, 2 * (1 + gamma) / (1 + 2 * gamma), np.inf)
        by_determinant = np.where(gamma < 0, 1 - 1 / gamma, np.inf)
    return np.where(nesterov, np.minimum(by_trace, by_determinant), 2 * (1 + gamma)) / largest


def optimal(low: ArrayLike, high: ArrayLike) -> tuple[_Floats, _Floats]:
    """Polyak's `(learning_rate, momentum)`: the fastest heavy ball for curvatures in a range.

    With μ = `low` and L = `high`, η = 4/(√L + √μ)² and γ = ((√L − √μ)/(√L + √μ))². Its rate is √γ.

    Examples:
        >>> print(*optimal(1, 9))
        0.25 0.25
    """
    small, large = np.sqrt(_positive("low", low)), np.sqrt(_positive("high", high))
    if np.any(small > large):
        raise ValueError(
            f"low ({low!r}) is above high ({high!r}). Give the smallest curvature first."
        )
    return 4 / (large + small) ** 2, ((large - small) / (large + small)) ** 2


def _floats(value: ArrayLike) -> _Floats:
    return np.asarray(value, np.float64)


def _positive(name: str, value: ArrayLike) -> _Floats:
    array = _floats(value)
    if not np.all(np.isfinite(array) & (array > 0)):
        raise ValueError(f"{name} must be a positive, finite curvature, but is {array}.")
    return array
