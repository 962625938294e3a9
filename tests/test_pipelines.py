"""`sgd_momentum` inside Optax's wrappers and other libraries, against `optax.sgd` in its place."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen
from flax.training.train_state import TrainState
from problems import import_nnx

import optax_momentum as om

pytestmark = pytest.mark.usefixtures("standard_promotion")
PARAMS = {"w": np.float32([1, -2]), "b": np.float32(0.5)}
X = np.float32([[1, 2], [3, -1]])


def both(build):
    """Calls `build` with our factory and with Optax's, and checks that they agree."""
    ours, theirs = build(om.sgd_momentum), build(optax.sgd)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-5, atol=1e-6)
    return ours


def descend(tx, params=PARAMS, spoil_step=None):
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(8):
        grads = jax.tree.map(jnp.sin, getattr(params, "fast", params))
        if step == spoil_step:
            grads["w"] = grads["w"] * jnp.nan
        extra = {"value": 1.0} if isinstance(tx, optax.GradientTransformationExtraArgs) else {}
        updates, state = update(grads, state, params, **extra)
        params = optax.apply_updates(params, updates)
    return params


PIPELINES = {
    "chain": lambda sgd: optax.chain(optax.clip_by_global_norm(0.5), sgd(0.1, 0.9)),
    "inject_hyperparams": lambda sgd: optax.inject_hyperparams(sgd)(0.1, lambda n: n / 10),
    "masked": lambda sgd: optax.masked(sgd(0.1, 0.9), {"w": True, "b": False}),
    "partition": lambda sgd: optax.partition(
        {"fast": sgd(0.1, 0.9), "slow": sgd(0.01, 0.5, True)}, {"w": "fast", "b": "slow"}
    ),
    "MultiSteps": lambda sgd: optax.MultiSteps(sgd(0.1, 0.9), 3),
    "reduce_on_plateau": lambda sgd: optax.chain(
        sgd(0.1, 0.9), optax.contrib.reduce_on_plateau(patience=2)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_wrappers(name):
    final = both(lambda sgd: descend(PIPELINES[name](sgd)))
    assert not np.allclose(final["w"], PARAMS["w"])


def test_apply_if_finite():
    final = both(lambda sgd: descend(optax.apply_if_finite(sgd(0.1, 0.9), 2), spoil_step=3))
    chex.assert_tree_all_finite(final)


def test_lookahead():
    params = optax.LookaheadParams.init_synced(PARAMS)
    both(lambda sgd: descend(optax.lookahead(sgd(0.1, 0.9), 3, 0.5, reset_state=True), params))


def test_map_params_reaches_the_velocity_alone():
    tx = om.sgd_momentum(0.1)
    state = optax.tree.map_params(tx, lambda v: v + 1, tx.init(PARAMS))
    assert (state.count, state.velocity["b"], state.velocity["w"].tolist()) == (0, 1, [1, 1])


def test_inject_hyperparams_in_half_precision():
    params = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        optax.inject_hyperparams(om.sgd_momentum)(0.1, 0.999).init(params)
    tx = optax.inject_hyperparams(om.sgd_momentum, hyperparam_dtype=jnp.float32)(1.0, 0.999)
    state = tx.update(params, tx.update(params, tx.init(params), params)[1], params)[1]
    np.testing.assert_allclose(state.inner_state.velocity, 1.999, rtol=1e-6)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_inject_hyperparams_with_real_and_complex_leaves(wrap):
    params = {"real": jnp.ones(()), "complex": jnp.array(1j)}
    tx = optax.inject_hyperparams(om.sgd_momentum)(0.5)
    updates, _ = wrap(tx.update)(params, tx.init(params), params)
    chex.assert_trees_all_equal_dtypes(updates, params)
    assert updates == {"real": -0.5, "complex": -0.5j}


def test_inject_hyperparams_with_an_accumulator_dtype():
    inject = optax.inject_hyperparams
    with pytest.raises(TypeError, match="static_args"):
        inject(om.sgd_momentum)(0.1, accumulator_dtype=jnp.bfloat16).init(PARAMS)
    tx = inject(om.sgd_momentum, "accumulator_dtype")(0.1, accumulator_dtype=jnp.bfloat16)
    assert tx.init(PARAMS).inner_state.velocity["w"].dtype == jnp.bfloat16


def test_flax_nnx():
    nnx = import_nnx()

    def build(sgd):
        model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, sgd(0.01, 0.9), wrt=nnx.Param)
        step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: jnp.sum(m(X) ** 2))(m)))
        for _ in range(3):
            step(model, optimizer)
        return model(X)

    both(build)


def test_flax_train_state():
    model = linen.Dense(1)

    def build(sgd):
        params = model.init(jax.random.key(0), X)
        state = TrainState.create(apply_fn=model.apply, params=params, tx=sgd(0.01, 0.9))
        for _ in range(3):
            grads = jax.grad(lambda p: jnp.sum(model.apply(p, X) ** 2))(state.params)
            state = state.apply_gradients(grads=grads)
        return state.params

    both(build)


def test_equinox():
    def build(sgd):
        model, tx = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)), sgd(0.01, 0.9)
        state = tx.init(eqx.filter(model, eqx.is_array))
        for _ in range(3):
            updates, state = tx.update(eqx.filter_grad(lambda m: m(X[0])[0] ** 2)(model), state)
            model = eqx.apply_updates(model, updates)
        return eqx.filter(model, eqx.is_array)

    both(build)


def test_orbax_round_trip(tmp_path):
    tx = om.sgd_momentum(0.1)
    state = tx.update(PARAMS, tx.init(PARAMS))[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", tx.init(PARAMS))
    assert isinstance(restored, om.MomentumState)
    chex.assert_trees_all_equal(tx.update(PARAMS, restored), tx.update(PARAMS, state), strict=True)
