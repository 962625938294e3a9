"""A training step of the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose
from problems import X, Y, squared_error

import optax_momentum as om

pytestmark = pytest.mark.usefixtures("standard_promotion")
DATA = {"data": (X, Y), "batch_size": 5, "eval_data": (X[:9], Y[:9])}
GRID = {"learning_rate": [0.01, 0.05, 1e4], "momentum": [0, 0.8]}


def init(key):
    return jax.random.normal(key, (3,))


def noisy_loss(w, batch, key):
    return squared_error(w + 0.1 * jax.random.normal(key, (3,)), batch)


def sgd(learning_rate, momentum):
    def step(state, batch, key):
        loss, grad = jax.value_and_grad(noisy_loss)(state["w"], batch, key)
        v = momentum * state["v"] + learning_rate * grad
        return {"w": state["w"] - v, "v": v}, {"loss": loss, "speed": jnp.abs(v).max()}

    def evaluate(state, batch, key):
        return {"loss": noisy_loss(state["w"], batch, key)}

    return om.Training(lambda key: {"w": init(key), "v": 0}, step, evaluate=evaluate, **DATA)


@pytest.mark.parametrize("prune", [False, True])
def test_a_hand_written_sgd_equals_the_same_problem(prune):
    problem = om.Problem(noisy_loss, init=init, stochastic=True, **DATA)
    options = {"steps": 70, "seeds": 3, "history": 8, "eval_history": True, "prune": prune}
    ours, theirs = om.sweep(sgd, GRID, **options), om.sweep(problem, GRID, **options)
    assert ours.dataset["status"].equals(theirs.dataset["status"])
    for name in ("loss", "history", "eval_loss"):
        assert_allclose(ours.dataset[name][:2], theirs.dataset[name][:2], rtol=1e-4)
    assert_allclose(ours.best.state["w"], theirs.best.params, rtol=1e-4)
    assert ours.dataset["train_speed"].dims == ours.dataset["history"].dims
    with pytest.raises(AttributeError, match="Use its state"):
        _ = ours.best.params


def test_train_carries_one_on():
    whole = om.train(sgd(0.01, 0.5), steps=20, seed=2)
    parts = om.train(sgd(0.01, 0.5), steps=13, start=om.train(sgd(0.01, 0.5), steps=7, seed=2))
    np.testing.assert_array_equal(parts.state["w"], whole.state["w"])
    assert len(whole.train_history["speed"]) == 20


def test_without_evaluate_the_scores_are_the_last_steps():
    def halving(factor):
        return om.Training(lambda key: 8, lambda x, *_: (x * factor, {"x": x, "big": x > 1}))

    result = om.sweep(halving, {"factor": [0.5, 0.25]}, steps=3, metric="x", mode="min")
    assert result.dataset["x"].values.tolist() == [2, 0.5]
    assert result.dataset["big"].values.tolist() == [1, 0]
    assert (result.best.state, "history" in result.dataset) == (0.125, False)
    run = om.train(halving(0.5), steps=3, path=True)
    assert (run.scores, run.path.params.tolist()) == ({"big": 1, "x": 2}, [8, 4, 2, 1])


def test_a_leaf_that_began_finite_shows_divergence_and_one_that_did_not_does_not():
    def growing(factor):
        def step(state, batch, key):
            return {"x": state["x"] * factor, "least": state["least"]}, {"loss": 1.0}

        return om.Training(lambda key: {"x": 1.0, "least": np.inf}, step)

    data = om.sweep(growing, {"factor": [1.0, 1e3]}, steps=50).dataset
    assert data["status"].values.tolist() == ["complete", "diverged"]
    assert data["steps_run"].values.tolist() == [50, 32]


def test_an_optimizer_inside_the_states_tree_gets_each_cells_rate():
    def training(learning_rate):
        def step(state, batch, key):
            return state.apply_gradients(grads=state.params), {"loss": state.params["w"] ** 2}

        tx = om.sgd_momentum(learning_rate)
        return om.Training(
            lambda _: TrainState.create(apply_fn=None, params={"w": 1.0}, tx=tx), step
        )

    result = om.sweep(training, {"learning_rate": [0.1, 0.2]}, steps=2, keep="all")
    ends = [result.run(learning_rate=rate).state.params["w"] for rate in (0.1, 0.2)]
    assert_allclose(ends, [0.72, 0.46], rtol=1e-6)


def still(state, batch, key):
    return state, {"loss": 0.0}


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda x, *_: x, {}, r"\(new_state, dict of scalars\) pair"),
        (lambda x, *_: (x, x), {}, "dict of named scalars"),
        (lambda x, *_: (x, {}), {}, "There are no scores"),
        (lambda x, *_: (x, {"loss": x}), {}, "'loss' must be a scalar"),
        (lambda x, *_: ([x], {"loss": 0}), {}, "state like the one it got"),
        (lambda x, *_: (x[1:], {"loss": 0}), {}, r"state is float32\[3\] before a step"),
        (still, {"data": X, "eval_data": X}, "Pass evaluate too"),
        ("step", {}, "step must be a function"),
    ],
)
def test_bad_trainings(step, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        om.train(om.Training(init, step, **options), steps=2)


def test_it_takes_no_optimizer():
    with pytest.raises(TypeError, match="Leave out tx"):
        om.train(om.Training(init, still), om.sgd_momentum(0.1), steps=1)
    with pytest.raises(ValueError, match="Leave optimizer out"):
        om.sweep(sgd, GRID, steps=1, optimizer=om.sgd_momentum)
    with pytest.raises(ValueError, match="'nesterov' is not an argument of the problem"):
        om.sweep(sgd, GRID | {"nesterov": True}, steps=1)
