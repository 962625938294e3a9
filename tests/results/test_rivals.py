"""A dict of optimizers: each one's best, and cells that share a run."""

import numpy as np
import optax
import pytest
import scipy.stats
from problems import bowl, quadratic, regression

import optax_momentum as om

pytestmark = pytest.mark.usefixtures("standard_promotion")

RAVINE = quadratic([1, 100])
RATES = [0.001, 0.004, 0.015, 0.06]


def plain(learning_rate):
    return om.sgd_momentum(learning_rate, 0)


def tuned(learning_rate):
    return om.sgd_momentum(learning_rate, 0.75)


def sweep(problem, rates, momenta, steps, other, **options):
    grid = {"learning_rate": rates, "momentum": momenta}
    optimizers = {"sgd": om.sgd_momentum, "other": other}
    return om.sweep(problem, grid, steps=steps, optimizer=optimizers, **options)


@pytest.fixture(scope="module")
def shared():
    """The optimizer that takes no momentum wins."""
    return sweep(RAVINE, RATES, [0.3, 0, 0.1], 100, tuned)


def test_cells_that_share_a_run_count_once(shared):
    found = shared.findings
    assert found["winner"].text.startswith("Best of 16 cells")
    assert "optimizer=other, learning_rate=0.015\n" in found["winner"].text
    assert not {"ties", "no_effect", "edge"} & set(found)
    scores = [shared.best.loss] + [cell["score"] for cell in found["runners_up"].data["cells"]]
    assert len(set(scores)) == 4
    assert found["runs"].text == "4 of 16 runs diverged."
    assert shared.run(optimizer="other", learning_rate=0.015).params is not None


def test_momentum_is_judged_within_an_optimizer_that_takes_it(shared):
    data = shared.findings["momentum"].data
    assert data["hyperparams"]["optimizer"] == data["baseline_hyperparams"]["optimizer"] == "sgd"
    assert data["helped"] is True
    scores = shared.dataset["loss"].sel(optimizer="sgd").min("learning_rate").sortby("momentum")
    assert shared.findings["axes"].data["momentum"]["scores"] == scores.values.tolist()


def test_momentum_is_not_judged_across_two_optimizers_that_take_it():
    def faster(learning_rate, momentum):
        return om.sgd_momentum(learning_rate, 0.75 + momentum / 4)

    data = sweep(RAVINE, RATES, [0, 0.9], 100, faster).findings["momentum"].data
    assert data["hyperparams"]["optimizer"] == data["baseline_hyperparams"]["optimizer"] == "other"


def test_an_axis_is_not_idle_because_those_that_take_it_diverged():
    result = sweep(bowl(), [1e9], [0, 0.5], 50, lambda learning_rate: plain(0.5))
    assert "no_effect" not in result.findings
    assert result.findings["optimizers"].data["sgd"]["score"] is None
    assert result.findings["optimizers"].next_step == "For sgd: add lower values of learning_rate."


def test_pictures_do_not_spread_one_run_over_an_axis(shared):
    ax = shared.plot().axes[0]
    assert ax.get_title() == "without other"
    assert ax.collections[0].get_array().min() > shared.best.loss
    assert shared.plot(optimizer="other").axes[0].get_ylabel() != "momentum γ"
    _, rates, momenta = shared.plot_axes().axes
    assert [line.get_label() for line in rates.lines] == ["sgd", "other"]
    assert [line.get_label() for line in momenta.lines] == ["sgd"]
    labels = [line.get_label() for line in shared.plot_history().axes[0].lines]
    assert labels[0] == "best: optimizer=other, learning_rate=0.015"
    assert all("optimizer=sgd" in label for label in labels[1:])


@pytest.mark.parametrize(
    ("rates", "behind", "advice"),
    [
        (RATES, True, None),
        (RATES[:3], None, "For other: add learning_rate above 0.015."),
        (RATES[2:3], None, "For other: add values of learning_rate."),
    ],
)
def test_an_optimizer_has_lost_only_if_it_had_its_chance(rates, behind, advice):
    result = sweep(RAVINE, rates, [0.75], 100, plain)
    found = result.findings["optimizers"]
    assert list(found.data) == ["sgd", "other"]
    assert (found.data["other"]["behind"], found.next_step) == (behind, advice)
    assert found.data["other"]["score"] == result.dataset["loss"].sel(optimizer="other").min()


def test_the_margin_is_that_of_a_paired_t_test():
    result = sweep(regression(batch_size=4), [0.001, 0.03, 0.3, 3], [0.5], 40, optax.adam, seeds=4)
    first, second = result.findings["optimizers"].data.values()
    ours, theirs = (result.dataset["loss"].sel(row["hyperparams"]) for row in (first, second))
    test = scipy.stats.ttest_rel(theirs, ours)
    interval = [second["gap"] - second["margin"], second["gap"] + second["margin"]]
    np.testing.assert_allclose(interval, test.confidence_interval(), rtol=1e-3)
    assert second["behind"] is (True if test.pvalue < 0.05 else None)


def test_one_noisy_seed_gives_no_verdict():
    result = sweep(regression(batch_size=4), [0.001, 0.03, 3], [0.5], 40, plain)
    found = result.findings["optimizers"]
    assert [row["behind"] for row in found.data.values()] == [False, None]
    assert "seeds=3" in found.next_step


def test_each_optimizers_best_outlasts_pruning():
    def slow(learning_rate):
        return plain(learning_rate / 1000)

    rates = np.geomspace(1e-3, 0.015, 8)
    prune = om.Pruning(survivors=1)
    result = sweep(RAVINE, rates, [0.99, 0.5, 0], 160, slow, prune=prune)
    own = result.dataset.sel(optimizer="other", momentum=0)
    assert own["status"].values.tolist() == ["pruned"] * 7 + ["complete"]
    assert own["steps_run"].min() == 10  # It does not get the grace of a momentum that it lacks.
    assert result.findings["optimizers"].data["other"]["behind"] is None
