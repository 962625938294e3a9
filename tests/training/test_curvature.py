import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from problems import X, Y, bowl, quadratic, regression

import optax_momentum as om


@pytest.mark.parametrize(
    "spectrum",
    [
        [3.0],
        [-9, 2],
        np.linspace(-50, 7, 300),
        np.linspace(-5, -1, 40),
        np.linspace(-5, 0, 40),
        np.zeros(40),
        np.ones(40),
        1e-9 * np.arange(40),
        np.append(np.linspace(0, 1, 2_000_000), 5),
    ],
)
def test_most_positive_eigenvalue(spectrum):
    scale = np.abs(spectrum).max()
    assert om.curvature(quadratic(spectrum)) == pytest.approx(max(spectrum), abs=1e-4 * scale)


def test_one_python_float():
    assert om.curvature(bowl()) == 1


def test_a_network_against_its_dense_hessian():
    rng = np.random.default_rng(1)
    params = {"in": rng.normal(size=(3, 9)), "out": rng.normal(size=9)}

    def loss(p, batch):
        return jnp.mean((jnp.tanh(batch[0] @ p["in"]) @ p["out"] - batch[1]) ** 2)

    flat, unravel = ravel_pytree(params)
    expected = np.linalg.eigvalsh(jax.jit(jax.hessian(lambda v: loss(unravel(v), (X, Y))))(flat))[
        -1
    ]
    problem = om.Problem(loss, params | {"name": "net"}, data=(X, Y), batch_size=10)
    assert om.curvature(problem) == pytest.approx(expected, rel=1e-4)


def test_streams_and_the_batch_limit():
    expected = np.linalg.eigvalsh(2 * X[:5].T @ X[:5] / 5)[-1]
    one_example = om.curvature(regression(batch_size=1), batches=1)
    assert np.isclose(2 * (X[1:] ** 2).sum(axis=1), one_example, rtol=1e-5).sum() == 1
    endless = regression(data=lambda _: iter(lambda: (X[:5], Y[:5]), None))
    assert om.curvature(endless) == pytest.approx(expected, rel=1e-5)


def test_complex_parameters():
    # In the real and imaginary parts, the Hessian is [[2, 3], [3, 10]].
    problem = om.Problem(lambda z: z.real**2 + 5 * z.imag**2 + 3 * z.real * z.imag, 1j)
    assert om.curvature(problem) == pytest.approx(11)


def test_a_start_that_is_not_finite():
    with pytest.raises(ValueError, match="loss is nan at the starting point"):
        om.curvature(om.Problem(jnp.log, -1.0))
