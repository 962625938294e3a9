import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from problems import X, Y, regression, squared_error

import optax_momentum as om


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": lambda key: 0.0}, "exactly one of params"),
        ({"data": (X, Y[:-1])}, r"data\[0\] has 23, data\[1\] has 22"),
        ({"data": (X, [1.0, 2.0])}, r"data\[1\]\[0\] is a scalar"),
        ({"data": (X, np.array(["a"] * 23))}, r"data\[1\] must be an array of numbers"),
        ({"data": (X[:0], Y[:0])}, "no examples"),
        ({"data": iter([(X, Y)])}, "data=lambda seed"),
        ({"eval_data": (X, Y[:1])}, "leaves of eval_data"),
        ({"batch_size": 24}, "batch_size is 24, but data has only 23"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"data": None, "batch_size": 2}, "batch_size is given, but data is not"),
        ({"data": lambda seed: [], "batch_size": 2}, "Leave batch_size out"),
        ({"evaluate": "accuracy"}, "evaluate must be a function"),
    ],
)
def test_bad_problems(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        regression(**options)


@pytest.mark.parametrize(
    "data",
    [
        (jnp.asarray(X), jnp.asarray(Y)),
        [X.astype(float), Y.astype(float)],
        (np.asfortranarray(X), Y),
        (pd.DataFrame(X), pd.Series(Y)),
    ],
)
def test_data_as_users_hold_it(data):
    def loss(data):
        problem = regression(data=data, batch_size=4, eval_batch_size=10)
        return om.train(problem, om.sgd_momentum(0.01), steps=5).loss

    assert loss(data) == pytest.approx(loss((X, Y)), rel=1e-6)


@pytest.mark.parametrize("convert", [np.array, jnp.array])
@pytest.mark.parametrize("rates", [[0.01], [0.01, 0.1, 0.2]])
def test_the_callers_arrays_are_left_alone(convert, rates):
    given = jax.tree.map(convert, (np.ones(3, np.float32), X, Y, np.array(rates)))
    before = jax.tree.map(np.array, given)
    params, x, y, axis = given
    om.sweep(om.Problem(squared_error, params, data=(x, y)), {"learning_rate": axis}, steps=3)
    jax.tree.map(np.testing.assert_array_equal, given, before)
