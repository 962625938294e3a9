import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from problems import quadratic

import optax_momentum as om
from optax_momentum import theory


def spectral_radius(rate, momentum, curvature, nesterov):
    """Of the matrix that takes (θ, v) one step."""
    velocity = np.array([rate * curvature, momentum])
    move = momentum * velocity + [rate * curvature, 0] if nesterov else velocity
    return np.abs(np.linalg.eigvals([[1, 0] - move, velocity])).max()


@settings(max_examples=200)
@given(st.floats(0, 2), st.floats(-1, 1), st.lists(st.floats(-1, 9), min_size=1), st.booleans())
def test_rate_is_the_spectral_radius(rate, momentum, curvatures, nesterov):
    expected = max(spectral_radius(rate, momentum, c, nesterov) for c in curvatures)
    assert_allclose(
        theory.convergence_rate(rate, momentum, curvatures, nesterov), expected, atol=1e-6
    )


@settings(max_examples=200)
@given(st.floats(-0.99, 0.99), st.floats(0.01, 100), st.booleans())
def test_limit_parts_the_stable_from_the_unstable(momentum, curvature, nesterov):
    limit = theory.max_learning_rate(momentum, curvature, nesterov)
    inside, outside = (
        spectral_radius(limit * f, momentum, curvature, nesterov) for f in (0.999, 1.001)
    )
    assert inside < 1 < outside


def test_optimum_beats_every_cell_of_a_fine_grid():
    assert_allclose(theory.optimal(1, 100), (4 / 121, (9 / 11) ** 2))
    rates = theory.convergence_rate(
        np.linspace(0, 0.04, 400)[:, None], np.linspace(0, 1, 300), [1, 100]
    )
    assert rates.shape == (400, 300)
    assert 9 / 11 <= rates.min() < 9 / 11 + 0.005
    assert theory.optimal([1, 2], [[4], [8], [9]])[0].shape == (3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.optimal(2, 1), "smallest curvature first"),
        (lambda: theory.optimal(0, 1), "low"),
        (lambda: theory.max_learning_rate(0.9, -1), "curvature"),
        (lambda: theory.max_learning_rate(9, 1), "momentum"),
        (lambda: theory.convergence_rate(0.1, 0.9, []), "empty"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("nesterov", [False, True])
def test_sweeps_agree(x64, nesterov):
    rates, momenta = np.geomspace(1e-3, 0.6, 60), np.array([0, 0.3, 0.6, 0.9, 0.95])
    grid = {"learning_rate": rates, "momentum": momenta, "nesterov": nesterov}
    data = om.sweep(quadratic([1, 10]), grid, steps=2000, history=2000).dataset.squeeze()
    first_failure = (~(data["loss"] < 5.5)).argmax("learning_rate").values
    expected = np.searchsorted(rates, theory.max_learning_rate(momenta, 10, nesterov))
    assert np.abs(first_failure - expected).max() <= 1

    predicted = theory.convergence_rate(rates[:, None], momenta, [1, 10], nesterov)
    for index in zip(*np.nonzero(predicted < 1), strict=True):
        curve = data["history"].values[index]
        curve = curve[: np.argmax(curve < 1e-250) or None]
        steps = np.arange(len(curve))[len(curve) // 2 :]
        slope = np.polyfit(steps, np.log(curve[steps]), 1)[0]
        assert_allclose(np.exp(slope / 2), predicted[index], rtol=0.01)
