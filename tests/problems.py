"""Small problems that many tests train, and a float64 NumPy loop to check them against."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_momentum as om

CURVATURES = np.float32([1, 10])
_rng = np.random.default_rng(0)
X = _rng.normal(size=(23, 3)).astype(np.float32)
Y = (X @ [1, -2, 0.5] + 0.3 * _rng.normal(size=23)).astype(np.float32)
_MANY = _rng.normal(size=(256, 3)).astype(np.float32)
EXACT = (_MANY, _MANY @ np.float32([1, -2, 0.5]))


def bowl():
    return om.Problem(lambda theta: theta**2 / 2, 1.0)


def quadratic(curvatures=CURVATURES):
    curvatures = np.asarray(curvatures)
    return om.Problem(
        lambda p: jnp.sum(curvatures.astype(p.dtype) * p**2) / 2, np.ones(len(curvatures))
    )


def squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def output_error(out, y):
    return jnp.mean((out[:, 0] - y) ** 2)


def regression(**options):
    return om.Problem(squared_error, np.zeros(3, np.float32), **{"data": (X, Y)} | options)


def numpy_run(gradient, start, learning_rate, momentum, steps, nesterov=False):
    """The parameters before each step and after the last. `gradient` takes them and the step."""
    path, velocity = [np.asarray(start, np.float64)], 0
    for step in range(steps):
        push = learning_rate * gradient(path[-1], step)
        velocity = momentum * velocity + push
        path.append(path[-1] - (momentum * velocity + push if nesterov else velocity))
    return np.array(path)


def regression_gradient(w, x=X, y=Y):
    return 2 * x.T.astype(float) @ (x @ w - y) / len(y)


def optax_loop(loss, params, tx, steps, extras=lambda params, value, grad: {}):
    """A plain training loop, with no `jit`. Returns the parameters and the optimizer's state."""
    state = tx.init(params)
    for _ in range(steps):
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grad, state, params, **extras(params, value, grad))
        params = optax.apply_updates(params, updates)
    return params, state


def assert_same_bits(one, other):
    """Two results have identical variables and winners."""
    assert one.dataset.equals(other.dataset)
    np.testing.assert_array_equal(one.best.params, other.best.params)


def import_nnx():
    """Flax 0.12.12's NNX cannot be imported on JAX 0.12.2. On older JAX, a failure is an error."""
    if jax.__version_info__ >= (0, 12):
        return pytest.importorskip("flax.nnx", exc_type=ImportError)
    return importlib.import_module("flax.nnx")
