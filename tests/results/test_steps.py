"""Pictures of one parameter and its velocity."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from problems import CURVATURES, bowl, numpy_run, quadratic

import optax_momentum as om


def test_theta_and_its_velocity():
    run = om.train(quadratic(), om.sgd_momentum(0.05, 0.9), steps=20, path=True)
    theta = numpy_run(lambda p, _: CURVATURES * p, np.ones(2), 0.05, 0.9, 20)[:, 1]
    above, below = om.plot_steps({"heavy": run}, index=1).axes
    assert above.lines[0].get_label() == "heavy"
    assert_allclose(above.lines[0].get_xydata().T, [np.arange(21), theta], atol=1e-5)
    assert_allclose(below.lines[0].get_ydata(), -np.diff(theta, prepend=1), atol=1e-5)


def test_a_path_in_a_bowl_of_one_parameter_lies_on_the_bowl():
    run = om.train(bowl(), om.sgd_momentum(0.1, 0.9), steps=20, path=True)
    ax = om.plot_paths(bowl(), run).axes[0]
    for line in ax.lines:
        assert_allclose(line.get_ydata(), line.get_xdata() ** 2 / 2, rtol=1e-5)
    assert_allclose(ax.lines[1].get_xdata(), run.path.params)
    assert ax.get_ylim()[0] < 0 < 0.5 < ax.get_ylim()[1]


@pytest.mark.parametrize(
    ("tx", "path", "options", "message"),
    [
        (om.sgd_momentum(0.1), False, {}, "path=True"),
        (optax.sgd(0.1), True, {}, "no velocity"),
        (om.sgd_momentum(0.1), True, {"index": 1}, "index must be below 1"),
    ],
)
def test_bad_arguments(tx, path, options, message):
    with pytest.raises(ValueError, match=message):
        om.plot_steps(om.train(bowl(), tx, steps=2, path=path), **options)
