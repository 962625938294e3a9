import tracemalloc

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from problems import bowl, numpy_run

import optax_momentum as om


def final(learning_rate, momentum=0.9, nesterov=False, steps=3):
    return numpy_run(lambda p, _: p, 1, learning_rate, momentum, steps, nesterov)[-1] ** 2 / 2


@pytest.mark.parametrize(
    ("axis", "values", "dtype"),
    [
        ([0, 0.9], [0, 0.9], float),
        ((0.9, 0.1, 0.5), [0.9, 0.1, 0.5], float),
        (range(2), [0, 1], int),
        (np.float32([0.5, 0.25]), [0.5, 0.25], np.float32),
        (jnp.array([0.5, 0.25]), [0.5, 0.25], np.float32),
        (list(jnp.array([0.5, 0.25])), [0.5, 0.25], np.float32),
        ((x / 4 for x in (1, 2)), [0.25, 0.5], float),
        ({0.5, 0.25}, [0.25, 0.5], float),
        ([None, 0.9], [0, 0.9], float),
        (0.5, [0.5], float),
        (np.array(0.5), [0.5], float),
    ],
)
def test_axes_as_people_write_them(axis, values, dtype):
    result = om.sweep(bowl(), {"momentum": axis, "learning_rate": 0.1}, steps=3)
    data = result.dataset
    assert data["loss"].dims == ("momentum", "learning_rate")
    assert (data["momentum"].values.tolist(), data["momentum"].dtype) == (values, dtype)
    assert_allclose(data["loss"][:, 0], [final(0.1, m) for m in values], rtol=1e-5)
    assert all(type(value) in (int, float) for value in result.best.hyperparams.values())
    assert data.sel(result.best.cell)["loss"] == result.best.loss


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "grid is empty"),
        ([], "grid is empty"),
        ([0.1, 0.2], "dict of axes"),
        ({"learning_rate": []}, "'learning_rate' is empty"),
        ({"learning_rate": [0.1, 0.2, 0.1]}, "repeats the value 0.1"),
        ({"learning_rate": [0.1, np.nan]}, "'learning_rate' holds NaN"),
        ({"learning_rate": np.ones((2, 2))}, "one-dimensional"),
        ({"learning_rate": [0.1, -0.1]}, "learning_rate must be finite and at least 0"),
        ({"learning_rate": ["1e-3"]}, "learning_rate must be a number"),
        ({"learning_rate": [0.1, 1], "momentum": [0.9, 9]}, "momentum must be from -1 to 1"),
        ({"learning_rate": 0.1, "dampening": [0, 0.5]}, "convention='pytorch'"),
        ({"lr": [0.1]}, "Did you mean 'learning_rate'"),
        ({"learning_rate": 0.1, "momentun": 0.9}, "Did you mean 'momentum'"),
        ({"learning_rate": 0.1, "weight_decay": 0.9}, "Pass an optimizer="),
        ({"momentum": [0.1]}, "missing.*learning_rate"),
        ({"learning_rate": 0.1, "seed": [0, 1]}, "reserved.*seeds="),
        ({"learning_rate": 0.1, "effective_learning_rate": 1}, "not both"),
        ({"effective_learning_rate": 1, "momentum": [0, 1]}, "below 1"),
        ([{"learning_rate": 0.1}, {"momentum": 0.5}], r"grid\[1\] has no 'learning_rate'"),
        ([{"learning_rate": 0.1}] * 2, r"grid\[1\] repeats grid\[0\]"),
        ([{"learning_rate": [0.1, 0.2]}], "must be a scalar"),
    ],
)
def test_bad_grids_are_refused_before_the_loss_is_called(grid, message):
    with pytest.raises((ValueError, TypeError), match=message):
        om.sweep(om.Problem(pytest.fail, 1.0), grid, steps=1)


def test_a_list_of_cells_with_defaults_and_static_values():
    cells = [
        {"learning_rate": 0.1, "nesterov": True},
        {"learning_rate": 0.2, "momentum": 0},
        {"learning_rate": 0.1},
    ]
    data = om.sweep(bowl(), cells, steps=3).dataset
    assert data["loss"].dims == ("cell",)
    assert data["nesterov"].values.tolist() == [True, False, False]
    assert_allclose(data["loss"], [final(**cell) for cell in cells], rtol=1e-5)


def test_dampening_beside_the_classical_rule():
    cells = [
        {"learning_rate": 0.1, "convention": "classical", "dampening": 0},
        {"learning_rate": 0.1, "convention": "pytorch", "dampening": 1.0},
    ]
    assert_allclose(
        om.sweep(bowl(), cells, steps=2).dataset["loss"], [0.72**2 / 2, 0.81**2 / 2], rtol=1e-5
    )


def test_effective_learning_rate():
    result = om.sweep(bowl(), {"effective_learning_rate": [0.5], "momentum": [0.9, 0.8]}, steps=3)
    assert_allclose(result.dataset["loss"][0], [final(0.05, 0.9), final(0.1, 0.8)], rtol=1e-5)
    assert result.best.hyperparams == {"learning_rate": pytest.approx(0.1), "momentum": 0.8}
    assert result.best.cell == {"effective_learning_rate": 0.5, "momentum": 0.8}


def test_integer_and_object_axes_reach_the_optimizer_as_they_are(standard_promotion):
    def optimizer(learning_rate, length, clip):
        tx = om.sgd_momentum(optax.linear_schedule(learning_rate, 0, 3 * length))
        return optax.MultiSteps(optax.chain(optax.clip(clip), tx) if clip else tx, length)

    grid = {"learning_rate": [0.1, 0.3], "length": np.array([1, 2]), "clip": [None, 0.5]}
    result = om.sweep(bowl(), grid, steps=6, optimizer=optimizer)
    for cell in ({"length": 2, "clip": None}, {"length": 1, "clip": 0.5}):
        solo = om.train(bowl(), optimizer(0.3, **cell), steps=6)
        assert result.run(learning_rate=0.3, **cell).loss == pytest.approx(solo.loss, rel=1e-5)


def test_an_axis_of_arrays():
    masks = [np.arange(2000) < 1000, np.arange(2000) < 999, jnp.ones(2000, bool)]

    def optimizer(learning_rate, mask):
        return om.sgd_momentum(learning_rate * int(mask.sum()) / 2000)

    result = om.sweep(bowl(), {"learning_rate": 0.1, "mask": masks}, steps=2, optimizer=optimizer)
    assert result.best.cell["mask"] is masks[2]
    assert result.run(**result.best.cell).loss == result.best.loss
    assert result.run(mask=masks[1].copy()).loss > result.run(mask=masks[0]).loss


def test_a_number_that_yaml_read_as_a_string_is_named(standard_promotion):
    def optimizer(learning_rate, weight_decay):
        return optax.chain(optax.add_decayed_weights(weight_decay), om.sgd_momentum(learning_rate))

    for axis in ([0, "1e-4"], ["1e-4", "1e-3"]):
        grid = {"learning_rate": 0.1, "weight_decay": axis}
        with pytest.raises(TypeError, match=r"(?s)weight_decay.*'1e-4'"):
            om.sweep(bowl(), grid, steps=1, optimizer=optimizer)


class Unread(list):
    def __iter__(self):
        pytest.fail("The values were read.")

    def __len__(self):
        return 10**6


def test_what_could_never_fit_is_refused_before_it_is_read():
    with pytest.raises(MemoryError, match="1,000,000,000,000 runs"):
        om.sweep(bowl(), {"learning_rate": Unread(), "momentum": Unread()}, steps=1)
    tracemalloc.start()
    with pytest.raises(MemoryError, match="fewer cells or seeds"):
        om.sweep(bowl(), {"learning_rate": 0.1}, steps=1, seeds=2e9)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 1e7


def test_momentum_range():
    values = om.momentum_range(0.1, 0.999, 7)
    assert (values[0], values[-1]) == (0.1, 0.999)
    assert np.ptp(np.diff(np.log(1 - values))) < 1e-12
    for bad in ((0, 1, 5), (0.9, 0, 5), (0, 0.9, 1), (0, 0.9, 0)):
        with pytest.raises(ValueError, match=r"low|n must"):
            om.momentum_range(*bad)
