import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from problems import numpy_run

import optax_momentum as om


def descend(tx, gradient, start, steps):
    def step(carry, count):
        params, state = carry
        updates, state = tx.update(gradient(params, count), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    start = jnp.asarray(start, float)
    return np.asarray(jax.lax.scan(step, (start, tx.init(start)), jnp.arange(steps))[1])


def table(*values):
    return lambda count: jnp.array(values, float)[count]


def ones(params, _):
    return jnp.ones_like(params)


def test_bowl():
    path = descend(om.sgd_momentum(0.1), lambda p, _: 2 * p, 10, 50)
    assert_allclose(path[:5], [8, 4.6, 0.62, -3.086, -5.8042], rtol=1e-5)
    assert_allclose(path[-1], -0.304984, rtol=1e-4)


@pytest.mark.parametrize("momentum", [0, None])
@pytest.mark.parametrize("nesterov", [False, True])
def test_no_momentum_is_plain_descent(momentum, nesterov):
    path = descend(om.sgd_momentum(0.1, momentum, nesterov), lambda p, _: 2 * p, 10, 50)
    assert_allclose(path, 10 * 0.8 ** np.arange(1, 51), rtol=1e-5)
    assert_allclose(path[-1], 1.42725e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("rate", "momentum", "steps"), [(2 / 101, 0, 691), (4 / 121, (9 / 11) ** 2, 93)]
)
def test_ravine(x64, rate, momentum, steps):
    path = descend(
        om.sgd_momentum(rate, momentum), lambda p, _: p * np.array([1.0, 100]), [1, 1], 800
    )
    outside = np.linalg.norm(path, axis=1) >= 1e-6 * np.sqrt(2)
    assert np.flatnonzero(outside)[-1] + 2 == steps


def test_one_push_coasts_a_known_distance():
    path = descend(om.sgd_momentum(0.1), lambda _, count: (count == 0).astype(float), 0, 200)
    assert_allclose(path[-1], -1, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"learning_rate": table(1, 0.1, 0)}, [-1, -2, -2.9]),
        ({"learning_rate": table(1, 0.1, 0), "convention": "pytorch"}, [-1, -1.19, -1.19]),
        ({"convention": "pytorch", "dampening": 0.9}, [-1, -2]),
        ({"convention": "pytorch", "dampening": 0.5, "momentum": 0}, [-1, -2, -3]),
        ({"momentum": table(0.9, 0.5, 0)}, [-1, -2.5, -3.5]),
        ({"momentum": table(0.9, 0, 0.5)}, [-1, -2, -3.5]),
        ({"dampening": 0, "nesterov": True}, [-1.9]),
    ],
)
def test_constant_gradient(options, expected):
    tx = om.sgd_momentum(**{"learning_rate": 1} | options)
    assert_allclose(descend(tx, ones, 0, len(expected)), expected, rtol=1e-6)


@pytest.mark.parametrize("convention", ["classical", "pytorch"])
def test_nesterov(convention):
    tx = om.sgd_momentum(0.1, nesterov=True, convention=convention)
    assert_allclose(descend(tx, lambda p, _: p, 1, 3), [0.81, 0.5751, 0.327321], rtol=1e-6)


def test_weight_decay_recipes():
    def path(*links):
        return descend(optax.chain(*links), lambda p, _: 0 * p, 1, 2)

    pytorch = om.sgd_momentum(0.1, convention="pytorch")
    assert_allclose(path(optax.add_decayed_weights(0.1), pytorch), [0.99, 0.9711], rtol=1e-6)
    keras = om.sgd_momentum(0.1), optax.add_decayed_weights(-0.1 * 0.1)
    assert_allclose(path(*keras), [0.99, 0.9801], rtol=1e-6)
    assert path(om.sgd_momentum(0.1), optax.add_decayed_weights(0.1))[-1] > 1


def test_a_schedule_after_us_is_pytorchs_rule_and_optax_can_express_ours():
    rates = table(1, 0.1, 0.5)
    after = optax.chain(om.sgd_momentum(1.0), optax.scale_by_schedule(rates))
    assert_allclose(descend(after, ones, 0, 3), descend(optax.sgd(rates, 0.9), ones, 0, 3))
    theirs = optax.chain(optax.scale_by_learning_rate(rates), optax.trace(0.9))
    assert_allclose(descend(theirs, ones, 0, 3), descend(om.sgd_momentum(rates), ones, 0, 3))


@given(
    st.floats(0, 0.5), st.floats(-1, 1), st.booleans(), st.sampled_from(["classical", "pytorch"])
)
def test_matches_a_numpy_loop(rate, momentum, nesterov, convention):
    with jax.enable_x64(True):
        tx = om.sgd_momentum(rate, momentum, nesterov, convention=convention)
        ours = descend(tx, lambda p, _: jnp.sin(p), 2, 12)
    theirs = numpy_run(lambda p, _: np.sin(p), 2, rate, momentum, 12, nesterov)
    assert_allclose(ours, theirs[1:], atol=1e-11)


def test_vmap_over_hyperparameters():
    def update(rate, momentum):
        tx = om.sgd_momentum(rate, momentum)
        return tx.update(1.0, tx.update(1.0, tx.init(0.0))[1])[0]

    moves = jax.jit(jax.vmap(update))(jnp.array([0.1, 1]), jnp.array([0.5, 0.9]))
    assert_allclose(moves, [-0.15, -1.9], rtol=1e-6)


@pytest.mark.parametrize("convention", ["classical", "pytorch"])
def test_gradients_through_a_run_match_finite_differences(x64, convention):
    def final(hyper):
        tx = om.sgd_momentum(*hyper, nesterov=True, convention=convention)

        def step(_, carry):
            updates, state = tx.update(jnp.sinh(carry[0]), carry[1])
            return carry[0] + updates, state

        return jax.lax.fori_loop(0, 20, step, (jnp.ones(()), tx.init(jnp.ones(()))))[0]

    at, final = np.array([0.05, 0.8]), jax.jit(final)
    differences = [(final(at + h) - final(at - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    assert_allclose(jax.grad(final)(at), differences, rtol=1e-6)


def test_bfloat16_velocity_does_not_stall():
    tx, gradient = om.sgd_momentum(1, 0.99), jnp.ones((), jnp.bfloat16)
    state = jax.lax.fori_loop(0, 1000, lambda _, s: tx.update(gradient, s)[1], tx.init(gradient))
    assert_allclose(state.velocity, 99.996, atol=1e-3)


def test_float16_velocity_does_not_underflow():
    tx, gradient = om.sgd_momentum(1e-4), jnp.float16(1e-4)
    assert_allclose(tx.update(gradient, tx.init(gradient))[1].velocity, 1e-8, rtol=1e-3)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("rate", [0.5, np.float64(0.5), np.float32(0.5), table(0.5, 0.5)])
@pytest.mark.parametrize(
    ("dtype", "accumulator", "velocity"),
    [
        ("bfloat16", None, "float32"),
        ("float16", None, "float32"),
        ("float8_e4m3fn", None, "float32"),
        ("float8_e5m2", None, "float32"),
        ("float32", None, "float32"),
        ("float32", "bfloat16", "bfloat16"),
        ("complex64", None, "complex64"),
    ],
)
def test_types_never_change(wide, rate, dtype, accumulator, velocity):
    with jax.enable_x64(wide):
        tx = om.sgd_momentum(
            rate, convention="pytorch", dampening=0.5, accumulator_dtype=accumulator
        )
        params = jnp.ones(2, dtype)
        state = tx.init(params)
        updates, new_state = tx.update(params, state)
    assert (updates.dtype, state.velocity.dtype) == (dtype, velocity)
    assert jax.tree.map(jax.typeof, new_state) == jax.tree.map(jax.typeof, state)
    assert updates.tolist() == [-0.5, -0.5]


def test_complex_gradients_are_not_conjugated():
    tx = om.sgd_momentum(1)
    assert tx.update(jnp.array(1 + 2j), tx.init(0j))[0] == -1 - 2j


def test_a_missing_gradient_keeps_its_velocity():
    tx = om.sgd_momentum(1)
    state, moves = tx.init({"a": 0.0, "b": [0.0]}), []
    tree = jax.tree.structure(state)
    for gradient in ([1.0], None, [1.0]):
        updates, state = tx.update({"a": 1.0, "b": gradient}, state)
        moves.append(updates["b"])
        assert jax.tree.structure(state) == tree
    assert moves == [[-1], None, [pytest.approx(-1.9)]]


@pytest.mark.parametrize("wide", [False, True])
def test_a_weak_parameter_traces_once(wide):
    tx, traces = om.sgd_momentum(0.1), []

    @jax.jit
    def step(params, state):
        traces.append(None)
        updates, state = tx.update(jax.grad(jnp.square)(params), state)
        return params + updates, state

    with jax.enable_x64(wide):
        carry = 10.0, tx.init(10.0)
        for _ in range(3):
            carry = step(*carry)
    assert len(traces) == 1
    assert float(carry[0]) == pytest.approx(0.62, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": -0.1}, r"learning_rate.*-0\.1"),
        ({"learning_rate": float("nan")}, "learning_rate.*nan"),
        ({"learning_rate": float("inf")}, "learning_rate.*inf"),
        ({"learning_rate": np.array([0.1, 0.2])}, "om.sweep"),
        ({"learning_rate": [0.1, 0.2]}, "om.sweep"),
        ({"learning_rate": "1e-3"}, "learning_rate must be a number"),
        ({"learning_rate": None}, "learning_rate must be a number"),
        ({"momentum": 9}, "momentum.*-1 to 1.*9"),
        ({"momentum": True}, "momentum must be a number"),
        ({"momentum": np.float16(0.9)}, "hyperparam_dtype"),
        ({"nesterov": "False"}, "nesterov"),
        ({"convention": "torch"}, "convention"),
        ({"dampening": 0.1}, "convention='pytorch'"),
        ({"dampening": 0.1, "convention": "pytorch", "nesterov": True}, "nesterov=False"),
        ({"dampening": 2, "convention": "pytorch"}, "dampening.*0 to 1"),
        ({"accumulator_dtype": "int32"}, "accumulator_dtype"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        om.sgd_momentum(**{"learning_rate": 0.1} | options)


@pytest.mark.parametrize(
    ("rate", "gradient", "message"),
    [
        (0.1, np.ones(2, int), r"params\['w'\].*integer"),
        (0.1, np.zeros(2, jax.dtypes.float0), "float0"),
        (0.1, np.ones((3, 2)), "shape"),
        (0.1, np.ones(2, complex), "complex"),
        (lambda _: jnp.ones(2), np.ones(2), "schedule must be a scalar"),
    ],
)
def test_bad_updates(rate, gradient, message):
    tx = om.sgd_momentum(rate)
    with pytest.raises((ValueError, TypeError), match=message):
        tx.update({"w": gradient}, tx.init({"w": np.ones(2)}))


def test_a_traced_vector_is_refused():
    with pytest.raises(ValueError, match=r"om.sweep"):
        jax.jit(lambda rate: om.sgd_momentum(rate).init(0.0))(jnp.ones(2))
