"""The order in which a grid is written decides nothing."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import bowl

import optax_momentum as om

AXES = {
    "learning_rate": [1e-3, 0.01, 0.1, 0.5, 1.0, 1e9],
    "momentum": [0, 0.5, 0.9],
    "unused": [1.0, 2.0],
}
# Both scores move in coarse steps, so that many cells tie in one of them or in both.
STAIRS = om.Problem(
    lambda theta: (theta - 1) ** 2 / 2,
    0.0,
    evaluate=lambda theta: {
        "accuracy": (theta > 0.5).astype(float),
        "loss": jnp.round(4 * jnp.abs(theta - 1)),
    },
)


def optimizer(learning_rate, momentum, unused):
    return om.sgd_momentum(learning_rate, momentum)


def rows(axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def outcome(grid, metric, prune):
    result = om.sweep(
        STAIRS,
        grid,
        steps=80,
        optimizer=optimizer,
        metric=metric,
        mode="min" if metric == "loss" else "max",
        prune=prune and om.Pruning(survivors=1),
        plan=om.Plan(tile=4, wave=12),  # Several waves, so that the kept weights change hands.
    )
    runs = [result.run(**cell) for cell in rows(AXES)]
    (star,) = [c for c in result.plot().axes[0].collections if c.get_label().startswith("best")]
    return {
        "winner": result.best.hyperparams,
        "params": float(result.best.params),
        "ends": [(run.status, run.step) for run in runs],
        "findings": {kind: finding.data for kind, finding in result.findings.items()},
        "star": star.get_offsets().tolist(),
    }


@functools.cache
def as_written(metric, prune):
    return outcome(AXES, metric, prune)


@st.composite
def permuted(draw):
    axes = {name: draw(st.permutations(AXES[name])) for name in draw(st.permutations(list(AXES)))}
    return draw(st.permutations(rows(axes))) if draw(st.booleans()) else axes


@pytest.mark.parametrize("prune", [False, True])
@given(grid=permuted(), metric=st.sampled_from(["loss", "accuracy"]))
def test_permuting_a_grid_changes_neither_the_winner_nor_what_is_pruned(grid, metric, prune):
    expected = as_written(metric, prune)
    assert outcome(grid, metric, prune) == expected
    assert expected["findings"]["ties"]["unbroken"] > 1
    assert (expected["findings"]["runs"]["pruned"] > 0) == prune


@pytest.mark.parametrize("direction", [1, -1])
def test_pruning_on_an_accuracy_that_has_not_moved_yet(direction):
    problem = om.Problem(STAIRS.loss, 0.0, evaluate=lambda p: {"accuracy": (p > 0.5).astype(float)})
    grid = {"learning_rate": np.geomspace(1e-4, 1e-2, 32)[::direction], "momentum": 0}
    result = om.sweep(problem, grid, steps=640, metric="accuracy", mode="max", prune=True)
    assert result.best.hyperparams["learning_rate"] == pytest.approx(0.01)
    assert result.findings["runs"].data["pruned"] == 28


def test_cells_that_tie_in_everything_are_not_pruned():
    def warm_up(learning_rate):  # Nothing moves until after the last rung.
        return om.sgd_momentum(lambda count: jnp.where(count < 50, 0, learning_rate), 0)

    grid = {"learning_rate": np.geomspace(1e-4, 0.1, 12)}
    result = om.sweep(bowl(), grid, steps=80, optimizer=warm_up, prune=True)
    assert result.best.hyperparams["learning_rate"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    "values",
    [
        ["b", "a", "c"],
        [None, 2.0, "auto"],
        [optax.linear_schedule(1, 0, steps) for steps in (5, 3, 9)],
        [functools.partial(max, floor) for floor in (2, 1)],
    ],
)
def test_values_of_any_kind_tie_the_same_way_in_any_order(values):
    def winner(axis):
        grid = {"learning_rate": 0.1, "momentum": 0, "unused": axis}
        return om.sweep(bowl(), grid, steps=2, optimizer=optimizer).best.hyperparams

    assert winner(values) == winner(values[::-1])
