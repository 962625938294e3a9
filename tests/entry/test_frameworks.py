"""Models from Flax and Equinox, through `sweep`."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from problems import X, Y

import optax_momentum as om

pytestmark = pytest.mark.usefixtures("standard_promotion")
RATES = {"learning_rate": [0.003, 0.01]}


def error(out, y):
    return jnp.mean((out[:, 0] - y) ** 2)


def nnx_model(key):
    rngs = nnx.Rngs(key)
    return nnx.Sequential(
        nnx.Linear(3, 8, rngs=rngs),
        nnx.BatchNorm(8, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.Linear(8, 1, rngs=rngs),
    )


def nnx_problem(**start):
    graph = nnx.graphdef(nnx_model(0))

    def loss(params, batch, state):
        model = nnx.merge(graph, params, state)
        return error(model(batch[0]), batch[1]), nnx.split(model, nnx.Param, ...)[2]

    return om.Problem(loss, data=(X, Y), stateful=True, **start)


def split(model):
    return nnx.split(model, nnx.Param, ...)[1:]


def test_nnx_matches_its_own_training_loop():
    problem = nnx_problem(init=lambda key: split(nnx_model(key)))
    result = om.sweep(problem, RATES, steps=4, seeds=2, plan=om.Plan(tile=2))
    model, best = nnx_model(jax.random.key(0)), result.best
    optimizer = nnx.Optimizer(model, om.sgd_momentum(**best.hyperparams), wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: error(m(X), Y))(m)))
    for _ in range(4):
        step(model, optimizer)
    params, state = split(model)
    chex.assert_trees_all_close(best.params, params, atol=1e-5)
    chex.assert_trees_all_close(best.state["layers"][1], state["layers"][1], atol=1e-5)
    scored = result.dataset["loss"].sel(best.cell).values
    assert problem.loss(best.params, (X, Y), best.state)[0] == pytest.approx(scored[0], rel=1e-5)
    assert scored[0] != scored[1]


def test_nnx_dropout_differs_by_seed_and_step_from_given_params():
    problem = nnx_problem(params=split(nnx_model(0)))
    losses = om.sweep(problem, {"learning_rate": 0}, steps=3, seeds=2).dataset["history"]
    assert len(np.unique(losses)) == 6


def test_an_nnx_module_that_changes_itself_is_refused():
    problem = om.Problem(
        lambda model, batch: error(model(batch[0]), batch[1]), nnx_model(0), data=(X, Y)
    )
    with pytest.raises(ValueError, match="stateful=True"):
        om.sweep(problem, RATES, steps=1)


def test_linen():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.BatchNorm(not train, momentum=0.5)(linen.Dense(8)(x))
            return linen.Dense(1)(linen.Dropout(0.2)(x, not train))

    def init(key):
        variables = Net().init(key, X, False)
        return variables["params"], {"batch_stats": variables["batch_stats"]}

    def loss(params, batch, key, state):
        out, state = Net().apply(
            {"params": params, **state},
            batch[0],
            True,
            rngs={"dropout": key},
            mutable=["batch_stats"],
        )
        return error(out, batch[1]), state

    def evaluate(params, batch, key, state):
        return {"loss": error(Net().apply({"params": params, **state}, batch[0], False), batch[1])}

    problem = om.Problem(
        loss,
        init=init,
        data=(X, Y),
        batch_size=8,
        evaluate=evaluate,
        stochastic=True,
        stateful=True,
    )
    best = om.sweep(problem, RATES, steps=60).best
    assert best.loss < best.history[0] / 5
    assert evaluate(best.params, (X, Y), None, best.state)["loss"] == pytest.approx(
        best.loss, rel=1e-5
    )
    assert (best.state["batch_stats"]["BatchNorm_0"]["var"] != 1).all()


def test_equinox_settings_are_not_trained():
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.1), eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0))])

    def loss(model, batch, key):
        return error(jax.vmap(model)(batch[0], key=jax.random.split(key, len(Y))), batch[1])

    result = om.sweep(om.Problem(loss, model, data=(X, Y), stochastic=True), RATES, steps=60)
    best = result.best
    assert (best.params[0].p, best.params[1].activation) == (0.1, jax.nn.relu)
    assert best.loss < best.history[0] / 2
    assert "untrained" not in result.findings
