"""Flax NNX models, through `sweep`."""

import chex
import jax
import numpy as np
import pytest
from problems import X, Y, import_nnx, output_error

import optax_momentum as om

nnx = import_nnx()
pytestmark = pytest.mark.usefixtures("standard_promotion")
RATES = {"learning_rate": [0.003, 0.01]}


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
        return output_error(model(batch[0]), batch[1]), nnx.split(model, nnx.Param, ...)[2]

    return om.Problem(loss, data=(X, Y), stateful=True, **start)


def split(model):
    return nnx.split(model, nnx.Param, ...)[1:]


def test_nnx_matches_its_own_training_loop():
    problem = nnx_problem(init=lambda key: split(nnx_model(key)))
    result = om.sweep(problem, RATES, steps=4, seeds=2, plan=om.Plan(tile=2))
    model, best = nnx_model(jax.random.key(0)), result.best
    optimizer = nnx.Optimizer(model, om.sgd_momentum(**best.hyperparams), wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: output_error(m(X), Y))(m)))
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


def test_of_a_whole_module_only_the_params_are_trained():
    model = nnx_model(0)
    model.eval()
    problem = om.Problem(lambda m, batch: output_error(m(batch[0]), batch[1]), model, data=(X, Y))
    norm = om.sweep(problem, RATES, steps=4).best.params.layers[1]
    assert (norm.mean[...] == 0).all()
    assert (norm.var[...] == 1).all()
    assert (norm.scale[...] != 1).all()


def test_an_nnx_module_that_changes_itself_is_refused():
    problem = om.Problem(
        lambda model, batch: output_error(model(batch[0]), batch[1]), nnx_model(0), data=(X, Y)
    )
    with pytest.raises(ValueError, match="stateful=True"):
        om.sweep(problem, RATES, steps=1)
