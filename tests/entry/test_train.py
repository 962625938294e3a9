import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from problems import X, Y, bowl, quadratic, regression, squared_error

import optax_momentum as om

TX = om.sgd_momentum(0.1)


@pytest.mark.parametrize("loop", ["scan", "host"])
def test_path_and_history(loop):
    tx = optax.chain(optax.clip(99.0), TX)
    run = om.train(om.Problem(jnp.square, 10.0), tx, steps=3, path=True, plan=om.Plan(loop=loop))
    assert run.path.steps.tolist() == [0, 1, 2, 3]
    assert_allclose(run.path.params, [10, 8, 4.6, 0.62], rtol=1e-5)
    assert_allclose(run.path.velocity, [0, 2, 3.4, 3.98], rtol=1e-5)
    assert_allclose(run.history, [100, 64, 21.16], rtol=1e-5)
    assert (run.status, run.step, run.state, run.zigzag) == ("complete", 3, None, None)
    assert run.loss == pytest.approx(0.62**2, rel=1e-4)


@pytest.mark.parametrize("loop", ["scan", "host"])
def test_a_diverged_run_stops_where_it_did(loop):
    run = om.train(bowl(), om.sgd_momentum(11, 0), steps=1e3, path=True, plan=om.Plan(loop=loop))
    assert (run.status, run.step, run.opt_state.count) == ("diverged", 20, 20)
    assert_allclose([run.params, run.path.params[-1]], 1e20, rtol=1e-5)
    assert np.isnan(run.loss)
    assert np.isfinite(run.history).sum() == 20
    with pytest.raises(ValueError, match="diverged"):
        om.train(bowl(), TX, steps=1, start=run)


def test_zigzag_fires_in_a_ravine_and_momentum_calms_it():
    def zigzag(*cell):
        return om.train(quadratic([1, 100]), om.sgd_momentum(*cell), steps=60, zigzag=True).zigzag

    assert zigzag(0.0195, 0) > 0.9
    assert zigzag(0.005, 0) == 0
    assert zigzag(0.003, 0.9) < 0.3


def test_scores_at_the_last_few_points():
    run = om.train(om.Problem(jnp.square, 10.0), TX, steps=3, eval_history=2)
    assert_allclose(run.eval_history["loss"], [np.nan, 64, 21.16], rtol=1e-5)


def stream(seed):
    return ((X[i % 4 :: 4][:5], Y[i % 4 :: 4][:5]) for i in itertools.count(seed))


@pytest.mark.parametrize("data", [{"data": (X, Y), "batch_size": 5}, {"data": stream}])
def test_n_steps_and_then_m_equal_n_plus_m(data):
    def loss(w, batch, key, state):
        return squared_error(w + 0.1 * jax.random.normal(key, (3,)), batch), state + w.sum()

    def optimizer(learning_rate):
        return om.sgd_momentum(lambda step: learning_rate / (1 + step.astype(float)))

    problem = om.Problem(loss, (np.zeros(3), 0.0), stochastic=True, stateful=True, **data)
    tx = optimizer(0.05)
    whole = om.train(problem, tx, steps=19, seed=3)
    parts = om.train(problem, tx, steps=12, start=om.train(problem, tx, steps=7, seed=3))
    chex.assert_trees_all_equal(*((r.params, r.state, r.opt_state, r.loss) for r in (parts, whole)))
    assert (parts.step, parts.seed) == (19, 3)
    assert parts.history.tolist() == whole.history[7:].tolist()
    best = om.sweep(
        problem, {"learning_rate": [1e-4, 0.05]}, steps=7, seeds=[3], optimizer=optimizer
    ).best
    assert_allclose(om.train(problem, tx, steps=12, start=best).params, whole.params, rtol=1e-5)


def test_bad_arguments(standard_promotion):
    run = om.train(regression(), TX, steps=1)
    with pytest.raises(ValueError, match=r"start.opt_state.*kind of optimizer"):
        om.train(regression(), optax.adam(0.1), steps=1, start=run)
    with pytest.raises(ValueError, match="other shapes"):
        om.train(quadratic(), TX, steps=1, start=run)
    with pytest.raises(TypeError, match="start must be a run"):
        om.train(regression(), TX, steps=1, start=run.params)
    with pytest.raises(TypeError, match="tx must be an Optax transformation"):
        om.train(regression(), om.sgd_momentum, steps=1)
