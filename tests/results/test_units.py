"""Reports and pictures of runs in epochs, and of a `Training`."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import regression

import optax_momentum as om


def batched(batch_size):
    return regression(batch_size=batch_size)


def test_a_sweep_in_epochs_never_speaks_of_steps():
    grid = {"learning_rate": [0.001, 0.003], "momentum": [0, 0.8], "batch_size": [12, 23]}
    result = om.sweep(batched, grid, epochs=20)
    found = result.findings
    assert "after 20 epochs" in found["winner"].text
    assert found["still_improving"].next_step.startswith("Raise epochs")
    assert not any("step" in f"{finding.text} {finding.next_step}" for finding in found.values())
    assert 0 < found["momentum"].data["epochs"] < found["momentum"].data["baseline_epochs"] < 20
    ax = result.plot_history().axes[0]
    assert ax.get_xlabel() == "epoch"
    assert_allclose(ax.lines[0].get_xdata(), result.dataset["epoch"])


def test_an_overshoot_gets_the_same_advice_in_epochs_as_in_steps():
    problem, cell = regression(batch_size=12), {"learning_rate": 0.01, "momentum": 0.98}
    steps = om.sweep(problem, cell, steps=184).findings["overshoot"]
    epochs = om.sweep(problem, cell, epochs=96).findings["overshoot"]
    assert epochs.data["epoch"] == pytest.approx(steps.data["step"] * 12 / 23)
    assert epochs.next_step == steps.next_step
    assert "at epoch" in epochs.text


def test_prunings_share_counts_each_cell_at_its_own_length():
    grid = {"learning_rate": np.geomspace(1e-4, 0.01, 6), "momentum": 0, "batch_size": [1, 23]}
    result = om.sweep(batched, grid, epochs=40, prune=True)
    share = result.steps_spent / (6 * 40 * 23 + 6 * 40)
    assert f"at {share:.0%} of" in result.findings["runs"].text


def approach(size):
    """Its `nearness` rises towards 1, while its `loss` swings and falls without limit."""

    def step(state, batch, key):
        x, count = state
        loss = -count * (1 + jnp.sin(count) / 2) * 1e6
        return (x * (1 - size), count + 1), {"nearness": 1 - x**2, "loss": loss}

    return om.Training(lambda key: (1.0, 0.0), step)


def test_a_trainings_loss_is_no_measure_of_progress_unless_it_is_the_metric():
    result = om.sweep(approach, {"size": [0.001, 0.01]}, steps=50, metric="nearness", mode="max")
    assert not {"unbounded", "overshoot"} & set(result.findings)
    assert "training nearness was still rising" in result.findings["still_improving"].text
    ax = result.plot_history().axes[0]
    assert ax.get_ylabel() == "training nearness"
    assert_allclose(ax.lines[0].get_ydata(), result.best.train_history["nearness"])
    assert "unbounded" in om.sweep(approach, {"size": 0.01}, steps=50).findings


def shrink(size):
    return om.Training(
        lambda key: 1.0,
        lambda x, batch, key: (x * (1 - size), {}),
        evaluate=lambda x, batch, key: {"gap": x**2},
    )


@pytest.mark.parametrize(
    ("training", "sizes", "metric", "kind", "advice"),
    [
        (shrink, [0.0], "gap", "no_progress", "Check that step changes the state"),
        (shrink, [2.1, 2.2], "gap", "no_progress", "smaller in step"),
        (shrink, [1e9], "gap", "no_winner", "smaller in step"),
        (approach, [1e9], "nearness", "no_winner", "smaller in step"),
    ],
)
def test_advice_names_nothing_that_a_training_lacks(training, sizes, metric, kind, advice):
    result = om.sweep(training, {"size": sizes}, steps=20, metric=metric, mode="min")
    assert advice in result.findings[kind].next_step
    assert not any(word in str(result) for word in ("learning_rate", "params", "not finite"))


def test_a_training_with_no_loss_and_no_curve():
    result = om.sweep(shrink, {"size": [0.1, 0.5, 1.7]}, steps=3, metric="gap", mode="min")
    assert list(result.findings) == ["winner", "runners_up", "runs"]
    assert result.plot().axes[0].get_xlabel() == result.plot_axes().axes[0].get_xlabel() == "size"
    with pytest.raises(ValueError, match=r"has the curves \[\]"):
        result.plot_history()
    with pytest.raises(AttributeError, match=r"scores are \['gap'\]"):
        _ = result.best.loss
