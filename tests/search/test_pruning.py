import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal
from problems import assert_same_bits, quadratic, regression

import optax_momentum as om

GRID = {"learning_rate": np.geomspace(1e-4, 0.3, 12), "momentum": [0, 0.5, 0.9, 0.99]}


def sweep(**options):
    options = {"plan": om.Plan(tile=4)} | options
    return om.sweep(regression(batch_size=8), GRID, steps=320, seeds=2, **options)


@pytest.fixture(scope="module")
def pruned():
    return sweep(prune=True)


def test_survivors_are_the_full_sweeps_runs(pruned):
    full, data = sweep(), pruned.dataset
    done = data["status"] == "complete"
    assert_array_equal(data["history"].where(done), full.dataset["history"].where(done))
    assert_array_equal(data["loss"], full.dataset["loss"].where(done))
    assert pruned.steps_spent == data["steps_run"].sum() < 0.4 * full.steps_spent
    assert pruned.best.loss <= np.nanquantile(full.dataset["loss"].mean("seed"), 0.15)
    assert "pruned" not in full.dataset["status"]


def test_pruned_cells_say_so(pruned):
    data = pruned.dataset
    cut = (data["status"] == "pruned").values
    assert set(data["steps_run"].values[cut]) <= {10, 20, 40, 80, 160}
    assert np.isfinite(data["last_score"].values[cut]).all()
    assert (data["history"].notnull() == (data["step"] < data["steps_run"])).all()
    assert pruned.findings["runs"].data["pruned"] == cut.sum() > 60
    assert "complete" in data["status"].sel(momentum=0)


def test_high_momentum_gets_its_grace(pruned):
    ends = pruned.dataset["steps_run"].where(pruned.dataset["status"] == "pruned")
    assert ends.sel(momentum=0.99).min() == 160
    assert ends.sel(momentum=0.9).min() == 10


@pytest.mark.parametrize(
    ("cells", "waiting", "kept"),
    [(600, 0, 300), (600, 120, 180), (600, 400, 100), (100, 40, 32), (40, 10, 20)],
)
def test_cells_in_their_grace_take_places(cells, waiting, kept):
    momenta = np.where(np.arange(cells) < waiting, 0.99, 0.5)
    standings = np.stack([np.arange(cells), np.zeros(cells)], axis=1)
    losers = om.Pruning().losers(0, 10, standings, np.ones(cells, bool), momenta)
    assert_array_equal(losers, np.arange(waiting + kept, cells))


def test_grace_saves_a_slow_starter():
    grid = {"effective_learning_rate": np.geomspace(0.05, 30, 12), "momentum": [0, 0.5, 0.98]}

    def winner(prune):
        return om.sweep(quadratic([1e-4, 1]), grid, steps=640, prune=prune).best.cell

    assert winner(om.Pruning(grace=6, survivors=12)) == winner(False)
    assert winner(om.Pruning(grace=0, survivors=1)) != winner(False)


def test_when_every_survivor_diverges_the_report_blames_pruning():
    problem = om.Problem(lambda p: (0.01 * p[0] ** 2 + p[1] ** 2) / 2, np.array([1, 1e-15]))
    grid = {"learning_rate": np.linspace(0.1, 2.6, 100), "momentum": 0}
    result = om.sweep(problem, grid, steps=640, prune=om.Pruning(survivors=4.0))
    assert "Prune later" in result.findings["no_winner"].next_step


@pytest.mark.parametrize("bad", [{"first": 1}, {"grace": -1}, {"survivors": 0}, {"survivors": 4.5}])
def test_bad_settings(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        om.Pruning(**bad)


def test_survivors_that_do_not_fit_are_replayed(pruned):
    tight = sweep(prune=True, plan=om.Plan(tile=4, wave=8))
    assert_same_bits(tight, pruned)
    rungs = np.array([10, 20, 40, 80, 160])
    ends = tight.dataset["steps_run"].values.ravel()
    assert tight.steps_spent == ends.sum() + (rungs * (rungs < ends[:, None])).sum()


def test_schedules_keep_their_length_and_a_metric_its_direction(standard_promotion):
    def optimizer(learning_rate):
        return om.sgd_momentum(optax.linear_schedule(learning_rate, 0, 100), 0.5)

    problem = regression(
        evaluate=lambda w, batch: {"fit": -((batch[0] @ w - batch[1]) ** 2).mean()}
    )
    grid = {"learning_rate": np.geomspace(1e-5, 1e-2, 12)}
    best = om.sweep(
        problem, grid, steps=100, optimizer=optimizer, prune=True, metric="fit", mode="max"
    ).best
    assert best.hyperparams == {"learning_rate": 1e-2}
    assert best.loss == pytest.approx(om.train(problem, optimizer(1e-2), steps=100).loss, rel=1e-4)


@pytest.mark.parametrize(
    ("steps", "rungs"), [(5, []), (15, [10]), (1000, [16, 32, 63, 125, 250, 500])]
)
def test_rungs(steps, rungs):
    assert om.Pruning().rungs(steps) == rungs


def test_a_part_of_a_grid_that_was_all_pruned_is_not_said_to_have_diverged():
    problem, rates = om.Problem(lambda p: p**2, 1.0), np.geomspace(1e-4, 0.1, 12)
    options = {"steps": 80, "prune": True}
    whole = om.sweep(problem, {"learning_rate": rates, "momentum": 0.5}, **options)
    part = om.sweep(problem, {"learning_rate": rates[:4], "momentum": 0.5}, start=whole, **options)
    assert "all had been pruned in start" in part.findings["no_winner"].text
