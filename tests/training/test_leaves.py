"""Every leaf is trained or carried as a plain Optax loop would, or is refused by its path."""

import dataclasses
import functools
import types
from typing import NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from problems import EXACT, bowl, optax_loop, squared_error

import optax_momentum as om

pytestmark = pytest.mark.usefixtures("standard_promotion")
TX = om.sgd_momentum(0.1)
RATES = {"learning_rate": [0.1, 0.2]}


@dataclasses.dataclass
class Layer:
    w: object


@dataclasses.dataclass(slots=True)
class Called:
    w: object

    def __call__(self, x):
        return self.w * x


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    w: object


class Named(NamedTuple):
    w: object


@pytest.mark.parametrize(
    "hidden",
    [
        Layer(np.ones(3)),
        Layer(1.0),
        Layer([Layer(jnp.ones(3))]),
        Called(np.ones(3)),
        types.SimpleNamespace(w=np.ones(3)),
        functools.partial(jnp.dot, np.ones(3)),
        pd.Series([1.0, 2.0]),
    ],
    ids=lambda hidden: type(hidden).__name__,
)
def test_numbers_that_jax_cannot_see_are_refused(hidden):
    problem = om.Problem(lambda p: p["b"] ** 2, {"layer": hidden, "b": 0.0})
    with pytest.raises(TypeError, match=r"params\['layer'\] is a \w+ that holds numbers"):
        om.sweep(problem, RATES, steps=1)


@pytest.mark.parametrize("integer", [0, np.int32(0), np.zeros(2, int), jnp.array([0, 0])])
def test_an_integer_is_refused_as_by_jax_grad(integer):
    problem = om.Problem(lambda p: p["w"] + jnp.sum(p["b"]), {"w": 1.0, "b": integer})
    with pytest.raises(TypeError, match=r"params\['b'\] must not be integer.*0\.0 for 0"):
        om.train(problem, TX, steps=1)


def test_settings_and_masks_pass_through():
    params = {"w": np.ones(3), "on": np.array([1, 0, 1], bool), "f": jnp.square, "none": None}
    problem = om.Problem(lambda p: p["f"](p["w"] * p["on"]).sum() / 2, params | {"name": "a"})
    final = om.sweep(problem, RATES, steps=2).best.params
    assert_allclose(final["w"], [0.46, 1, 0.46], rtol=1e-6)
    assert (final["f"], final["none"], final["name"]) == (jnp.square, None, "a")
    assert final["on"].tolist() == [True, False, True]


def test_a_loss_may_branch_on_a_flag_among_its_parameters():
    problem = om.Problem(
        lambda p: p["w"] ** 2 if p["square"] else p["w"], {"w": 1.0, "square": True}
    )
    run = om.train(problem, TX, steps=1)
    assert (run.params["square"], run.loss) == (True, pytest.approx(0.64))


def test_an_equinox_modules_integers_pass_through():
    class Model(eqx.Module):
        w: jax.Array
        index: jax.Array
        power: int

    model = Model(jnp.ones(2), jnp.array([1]), 2)
    result = om.sweep(
        om.Problem(lambda m: m.w[m.index].sum() ** m.power / 2, model), RATES, steps=2
    )
    assert_allclose(result.best.params.w, [1, 0.46], rtol=1e-6)
    assert result.findings["untrained"].data == {"leaves": [".index"]}


def test_a_tuple_of_plain_numbers_is_all_trained():
    run = om.train(om.Problem(lambda p: (p[0] ** 2 + p[1] ** 2) / 2, (-1.0, 1)), TX, steps=2)
    assert_allclose(run.params, [-0.72, 0.72], rtol=1e-6)


@pytest.mark.parametrize("zero", [0, 0.0, np.int32(0), False])
def test_optimizer_state_may_change_its_type_and_shape_in_the_first_step(zero):
    def optimizer(learning_rate):
        def update(grad, velocity, params=None):
            velocity = 0.5 * velocity + learning_rate * grad
            return -velocity, velocity

        return optax.GradientTransformation(lambda params: zero, update)

    problem = om.Problem(lambda p: (p**2).sum() / 2, np.float32([1, 2]))
    best = om.sweep(problem, {"learning_rate": 0.1}, steps=5, optimizer=optimizer).best
    expected = optax_loop(problem.loss, problem.params, optimizer(0.1), 5)
    assert_allclose([best.params, best.opt_state], expected, rtol=1e-6)


def test_a_models_state_may_too():
    problem = om.Problem(lambda p, state: (p**2 / 2, state + p), (1.0, 0), stateful=True)
    assert om.train(problem, TX, steps=3).state == pytest.approx(1 + 0.9 + 0.72)


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (None, lambda grad, state: grad, "state like the one it got, but opt_state"),
        ("cold", lambda grad, state: "warm", "opt_state changes in a step"),
        (Layer(0.0), lambda grad, state: Layer(state.w + grad), "opt_state is a Layer"),
    ],
)
def test_optimizer_state_that_cannot_be_carried_is_refused(first, later, message):
    tx = optax.GradientTransformation(lambda p: first, lambda g, s, p=None: (-g, later(g, s)))
    with pytest.raises((TypeError, ValueError), match=message):
        om.train(bowl(), tx, steps=2)


def test_a_constant_mask_of_infinities_trains():
    def loss(p):
        return -jax.nn.log_softmax(p["logits"] + p["mask"])[0]

    params = {"logits": jnp.zeros(3), "mask": jnp.array([0, 0, -jnp.inf])}
    result = om.sweep(om.Problem(loss, params), RATES, steps=70)
    assert (result.dataset["status"] == "complete").all()
    expected, _ = optax_loop(loss, params, result.best.optimizer, 70)
    chex.assert_trees_all_close(result.best.params, expected, rtol=1e-4)


def test_one_bad_loss_ends_nothing_if_the_optimizer_skips_it():
    x, y = EXACT[0], EXACT[1].copy()
    y[17] = np.nan
    problem = om.Problem(squared_error, np.zeros(3), data=(x, y), batch_size=16, eval_data=EXACT)
    run = om.train(problem, optax.apply_if_finite(om.sgd_momentum(0.02), 5), steps=300)
    assert run.opt_state.total_notfinite in (18, 19)
    assert_allclose(run.params, [1, -2, 0.5], atol=1e-4)


LEAVES = st.sampled_from(
    [1.5, np.float32([1, -2]), np.ones((2, 2)), jnp.array(0.5), np.zeros(0), 1 + 2j, None, 3, "a"]
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3),
        st.dictionaries(st.sampled_from("abc"), inner, min_size=1),
        *(st.builds(kind, inner) for kind in (Named, Registered, Layer)),
    ),
    max_leaves=4,
)


def numbers(node):
    """Every number that a loss could reach, whether or not JAX can."""
    if isinstance(node, Layer | Registered):
        return numbers(node.w)
    if isinstance(node, dict | list | tuple):
        items = [node[key] for key in sorted(node)] if isinstance(node, dict) else node
        return [x for item in items for x in numbers(item)]
    return [] if node is None or isinstance(node, str) else [jnp.asarray(node)]


@settings(max_examples=20)
@given(TREES)
def test_a_sweep_over_any_tree_equals_a_plain_loop_or_refuses(tree):
    def loss(leaves):
        return sum((i + 1) * jnp.sum(jnp.abs(x - 0.25) ** 2) for i, x in enumerate(leaves))

    params = {"tree": tree, "z": 1.0}
    try:
        best = om.sweep(om.Problem(lambda p: loss(numbers(p)), params), RATES, steps=3).best
    except TypeError as error:
        assert "params['tree']" in str(error)  # noqa: PT017
        assert "Layer" in repr(tree) or "3" in repr(tree)
        return
    conjugate = optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads))
    start = [x * 1.0 for x in numbers(params)]
    expected, _ = optax_loop(loss, start, optax.chain(conjugate, best.optimizer), 3)
    chex.assert_trees_all_close(numbers(best.params), expected, rtol=1e-4, atol=1e-5)


def test_half_precision_weights_that_overflow_have_diverged():
    problem = om.Problem(lambda w: jnp.exp(-w).sum(), jnp.zeros(2, jnp.float16))
    result = om.sweep(problem, {"learning_rate": [0.01, 1e4]}, steps=50)
    assert result.dataset["status"].values.tolist() == ["complete", "diverged"]
    assert np.isfinite(result.best.params).all()
