import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import X, Y, bowl, regression, squared_error

import optax_momentum as om

RATES = {"learning_rate": [0.1, 0.2]}


def test_two_steps_in_the_bowl():
    result = om.sweep(bowl(), RATES, steps=2, keep="all")
    assert_allclose(
        [result.run(learning_rate=r).params for r in (0.1, 0.2)], [0.72, 0.46], rtol=1e-6
    )
    assert result.best.hyperparams == {"learning_rate": 0.2}
    assert_allclose(result.best.opt_state.velocity, 0.34, rtol=1e-6)


def test_a_diverged_run_never_wins():
    result = om.sweep(bowl(), {"learning_rate": [10, 0.1]}, steps=200)
    assert result.dataset["status"].values.tolist() == ["diverged", "complete"]
    assert result.best.hyperparams == {"learning_rate": 0.1}
    with pytest.raises(AttributeError, match="were not kept"):
        _ = result.run(learning_rate=10).params


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (om.Problem(lambda p: 1e9 * p**2, 1.0), "diverged.*lower"),
        (om.Problem(jnp.sqrt, -1.0), "not finite at the start"),
    ],
)
def test_no_winner(problem, message):
    result = om.sweep(problem, RATES, steps=20)
    assert "No cell completed" in str(result)
    with pytest.raises(RuntimeError, match=message):
        _ = result.best


def test_another_metric():
    problem = om.Problem(
        bowl().loss, 1.0, evaluate=lambda p: {"height": jnp.where(p > 0.8, jnp.nan, p)}
    )
    grid = {"learning_rate": [0.01, 0.1, 0.2]}
    best = om.sweep(problem, grid, steps=2, metric="height", mode="max").best
    assert best.hyperparams == {"learning_rate": 0.1}
    assert best.scores["height"] == best.params


@pytest.mark.parametrize("wave", [1, 99])
def test_the_winner_over_seeds(wave):
    def init(key):
        return jax.random.normal(key, (3,))

    problem = om.Problem(squared_error, init=init, data=(X, Y), batch_size=2)
    grid, seeds = {"learning_rate": np.geomspace(1e-3, 0.03, 6)}, [5, 1, 9]
    result = om.sweep(problem, grid, steps=30, seeds=seeds, plan=om.Plan(tile=2, wave=wave))
    data, best = result.dataset, result.best
    assert data["loss"].dims == ("learning_rate", "seed")
    assert data["seed"].values.tolist() == seeds
    assert best.loss == pytest.approx(float(data["loss"].mean("seed").min()))
    assert (data["history"][:, :, 0].std("learning_rate") < 1e-6).all()  # Cells are paired.
    solos = [
        om.train(problem, om.sgd_momentum(**best.hyperparams), steps=30, seed=s) for s in seeds
    ]
    assert_allclose(data["loss"].sel(best.cell), [run.loss for run in solos], rtol=1e-4)
    assert_allclose(best.params, solos[0].params, rtol=1e-4)
    assert best.seed == 5


def test_a_cell_that_diverges_on_one_seed_cannot_win():
    def init(key):  # The curvature, which is not trained, is 1 on seed 0 and 100 on seed 1.
        return 1.0, np.uint32(1 + 99 * jax.random.key_data(key)[-1])

    problem = om.Problem(lambda p: p[1].astype(float) * p[0] ** 2 / 2, init=init)
    result = om.sweep(problem, {"learning_rate": [0.001, 1], "momentum": 0}, steps=50, seeds=2)
    assert result.dataset["status"][1, 0].values.tolist() == ["complete", "diverged"]
    assert result.best.hyperparams["learning_rate"] == 0.001
    assert result.best.params[1] == 1


@pytest.mark.parametrize(
    ("history", "points"), [(0, None), (1, [9]), (4, [0, 3, 6, 9]), (99, range(10))]
)
def test_history_points(history, points):
    data = om.sweep(
        bowl(), {"learning_rate": 0.5, "momentum": 0}, steps=10, history=history
    ).dataset
    if points is None:
        assert "history" not in data
    else:
        assert data["step"].values.tolist() == list(points)
        assert_allclose(data["history"][0, 0], 0.25 ** np.array(points) / 2)


def test_scores_during_training():
    problem = regression(batch_size=4, eval_data=(X[:9], Y[:9]), evaluate=lambda w, _: {"w": w[0]})
    result = om.sweep(
        problem, {"learning_rate": [0.01, 1e9]}, steps=10, history=4, eval_history=True
    )
    path = om.train(problem, om.sgd_momentum(0.01), steps=10, path=True).path.params[[0, 3, 6, 9]]
    assert result.dataset["eval_w"].dims == result.dataset["history"].dims
    assert_allclose(result.best.eval_history["w"], path[:, 0], rtol=1e-5)
    assert_allclose(
        result.dataset["eval_loss"][0], ((path @ X[:9].T - Y[:9]) ** 2).mean(1), rtol=1e-5
    )
    assert np.isnan(result.dataset["eval_loss"][1, -1])


def test_scores_at_the_last_points_only():
    every, last = (
        om.sweep(bowl(), RATES, steps=9, eval_history=n).dataset["eval_loss"] for n in (True, 2)
    )
    assert last.equals(every.where(every["step"] >= 7))


def test_a_data_frame_has_a_row_for_each_run():
    result = om.sweep(bowl(), RATES | {"nesterov": [False, True]}, steps=2, seeds=[4, 2])
    frame = result.to_dataframe()
    assert list(frame)[:5] == ["learning_rate", "nesterov", "seed", "status", "loss"]
    assert len(frame) == 8
    for row in frame.itertuples():
        cell = {"learning_rate": row.learning_rate, "nesterov": row.nesterov}
        assert row.loss == result.run(seed=row.seed, **cell).loss
    assert om.concat([om.sweep(bowl(), RATES, steps=2)]).to_dataframe()["seed"].tolist() == [0, 0]


def test_a_result_can_cross_processes():
    result = om.sweep(
        bowl(), RATES, steps=2, optimizer=lambda learning_rate: om.sgd_momentum(learning_rate)
    )
    assert result.best.optimizer is not None
    assert pickle.loads(pickle.dumps(result)).best.params == result.best.params


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"metric": "accuracy"}, "needs a mode"),
        ({"metric": "accuracy", "mode": "max"}, r"the scores are \['loss'\]"),
        ({"mode": "best"}, "mode must be"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"seeds": [-1]}, "seeds must be at least 0"),
        ({"history": -1}, "history"),
        ({"history": 0, "eval_history": True}, "history of at least 1"),
        ({"keep": True}, "keep"),
        ({"memory": "2GB"}, "memory must be a number of bytes"),
        ({"plan": {"tile": 2}}, "om.Plan"),
        ({"optimizer": om.sgd_momentum(0.1)}, "optimizer must be a function"),
        ({"optimizer": lambda learning_rate: None}, "must be an Optax transformation"),
        ({"problem": lambda params: params**2}, r"om.Problem\(loss, params\)"),
        ({"problem": 3}, "must be an om.Problem"),
        ({"problem": lambda learning_rate: 3}, "must return an om.Problem"),
        ({"epochs": 1}, "exactly one of steps and epochs"),
        ({"steps": None, "epochs": 1}, "epochs needs data"),
        ({"steps": None, "epochs": 0}, "epochs must be a number above 0"),
        ({"seeds": jax.random.PRNGKey(42)}, r"PRNG key.*seeds=\[42\]"),
        ({"seeds": jax.random.key(42)}, "PRNG key"),
        ({"progress": print}, "progress must be.*callback"),
        ({"callback": True}, "callback must be a function"),
        ({"start": "sweep.nc"}, "start must be a result"),
        ({"optimizer": {}}, "dict of optimizers"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        om.sweep(**{"problem": bowl(), "grid": RATES, "steps": 1} | options)
