"""Models from Flax linen and Equinox, through `sweep`."""

import equinox as eqx
import jax
import pytest
from flax import linen
from problems import X, Y, output_error

import optax_momentum as om

pytestmark = pytest.mark.usefixtures("standard_promotion")
RATES = {"learning_rate": [0.003, 0.01]}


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
        return output_error(out, batch[1]), state

    def evaluate(params, batch, key, state):
        return {
            "loss": output_error(
                Net().apply({"params": params, **state}, batch[0], False), batch[1]
            )
        }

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
        return output_error(jax.vmap(model)(batch[0], key=jax.random.split(key, len(Y))), batch[1])

    result = om.sweep(om.Problem(loss, model, data=(X, Y), stochastic=True), RATES, steps=60)
    best = result.best
    assert (best.params[0].p, best.params[1].activation) == (0.1, jax.nn.relu)
    assert best.loss < best.history[0] / 2
    assert "untrained" not in result.findings
