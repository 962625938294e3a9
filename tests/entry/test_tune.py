import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import X, Y, quadratic, regression, squared_error

import optax_momentum as om
from optax_momentum._engine import wave

SPECTRUM = np.geomspace(1e-3, 1, 30)


@functools.cache
def noisy(scale=1.0):
    problem = om.Problem(
        lambda w, b: scale * squared_error(w, b), np.zeros(3), data=(X, Y), batch_size=4
    )
    return om.tune(problem, steps=60, budget=30)


def test_an_ill_conditioned_quadratic():
    tuned = om.tune(quadratic(SPECTRUM), steps=300)
    rates = np.linspace(0, 2.1, 20_000)[:, None]
    best_plain = (SPECTRUM * (1 - rates * SPECTRUM) ** 600).sum(axis=1).min() / 2
    assert tuned.best.loss < best_plain / 100
    assert tuned.findings["momentum"].data["helped"]
    assert tuned.findings["momentum"].data["baseline_score"] < 1.2 * best_plain
    diverged = int((tuned.trials.dataset["status"] == "diverged").sum())
    assert tuned.findings["runs"].data["diverged"] == diverged > 0
    assert not {"few_trials", "backed_off"} & set(tuned.findings)


def test_the_least_budget_finds_momentum_and_says_that_it_is_little():
    found = om.tune(quadratic(SPECTRUM), steps=300, budget=10).findings
    assert found["momentum"].data["score"] < found["momentum"].data["baseline_score"]
    assert found["momentum"].data["helped"] is None  # Plain SGD's best is its highest rate.
    assert found["few_trials"].next_step == "Raise budget."


def test_momentum_is_a_finalist_even_where_it_is_no_use():
    tuned = om.tune(om.Problem(jnp.square, 1.0), steps=200, budget=20)
    assert tuned.best.hyperparams["momentum"] == 0
    assert tuned.findings["momentum"].data["helped"] is False


@pytest.mark.parametrize(("budget", "lowered"), [(10, False), (30, True), (60, True)])
def test_finalists_that_diverge_on_fresh_seeds_get_lower_rates(budget, lowered):
    def init(key):  # The search's seed starts where the loss is far flatter than on the others.
        return jnp.where(jax.random.key_data(key)[-1] == 0, 1.0, 3 + jax.random.uniform(key))

    tuned = om.tune(om.Problem(lambda p: p**4, init=init), steps=100, budget=budget)
    assert "diverged" in tuned.checks.dataset["status"]
    assert tuned.best.loss < 0.1
    assert ("backed_off" in tuned.findings) == lowered
    assert tuned.steps_spent <= budget * 100


def test_no_winner_does_not_advise_tuning():
    problem = om.Problem(lambda p: p + jnp.where(p == 0, 0, jnp.nan), 0.0)
    with pytest.raises(RuntimeError, match=r"diverged\. Clip the gradient"):
        _ = om.tune(problem, steps=5, budget=10).best


@pytest.mark.parametrize(("state", "seeds"), [(0.0, 1), (jax.random.key(0), 2)])
def test_only_a_state_with_keys_needs_several_seeds(state, seeds):
    problem = om.Problem(lambda p, state: (p**2, state), (1.0, state), stateful=True)
    assert om.tune(problem, steps=5, budget=10).finalists.dataset.sizes["seed"] == seeds


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_scale_of_the_loss_does_not_matter(scale):
    spread = noisy().findings["seeds"].data["std"]
    assert noisy(scale).best.loss / scale == pytest.approx(noisy().best.loss, abs=spread)
    least = np.linalg.lstsq(X, Y)[1][0] / len(Y)
    assert noisy(scale).best.loss / scale < 1.15 * least


def test_finalists_include_plain_sgd_and_run_on_fresh_seeds():
    tuned = noisy()
    finalists = tuned.finalists.dataset
    assert 0 in finalists["momentum"]
    assert finalists.sizes["seed"] > 1
    assert tuned.trials.dataset["seed"].item() not in finalists["seed"]
    assert tuned.best.loss == pytest.approx(float(finalists["loss"].mean("seed").min()))


def test_the_report_and_picture_show_every_trial():
    tuned = noisy()
    report, ax = str(tuned), tuned.plot().axes[0]
    drawn = {tuple(point) for marks in ax.collections for point in marks.get_offsets().data}
    for part in (tuned.probes, tuned.trials):
        for rate, momentum in zip(
            part.dataset["learning_rate"].values, part.dataset["momentum"].values, strict=True
        ):
            assert f" {rate:.3g}:" in report
            assert (rate, 1 - momentum) in drawn
            assert ax.get_xlim()[0] < rate < ax.get_xlim()[1]
    assert f"Spent {tuned.steps_spent:,} of 1,800 steps" in report


@pytest.mark.parametrize(("steps", "budget"), [(1, 10), (7, 11), (50, 10), (20, 100)])
def test_the_budget_holds(monkeypatch, steps, budget):
    taken, advance = [], wave.Wave.advance
    monkeypatch.setattr(
        wave.Wave, "advance", lambda s, b, f: taken.append(len(s) * b.steps) or advance(s, b, f)
    )
    tuned = om.tune(regression(batch_size=4), steps=steps, budget=budget)
    assert tuned.steps_spent <= sum(taken) <= budget * steps
    assert tuned.best.step == steps


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_it_moves_on_when_the_curvature_misleads(factor):
    def optimizer(learning_rate, momentum):
        return optax.chain(optax.scale(factor), om.sgd_momentum(learning_rate, momentum))

    tuned = om.tune(quadratic([1, 10]), steps=50, optimizer=optimizer)
    assert tuned.best.loss < 1e-10
    assert "edge" not in tuned.findings


def test_data_that_is_sorted_is_not_taken_for_flat():
    problem = regression(data=(X, np.where(np.arange(len(Y)) < 8, 0, Y)), batch_size=2)
    assert om.tune(problem, steps=20, budget=10).best.loss < np.mean(problem.data[1] ** 2)


def test_another_metric():
    problem = om.Problem(jnp.square, 1.0, evaluate=lambda p: {"near": -jnp.abs(p - 0.5)})
    assert om.tune(problem, steps=20, metric="near", mode="max").best.params == pytest.approx(
        0.5, abs=0.03
    )


@pytest.mark.parametrize(
    ("loss", "start", "goal"),
    [
        (lambda p: jnp.abs(p - 300), 0.0, 10),
        (jnp.cos, 0.1, -0.999),
        (lambda p: jnp.abs(p) ** 1.5 + p, 0.0, -0.148),
    ],
)
def test_starts_with_no_useful_curvature(loss, start, goal):
    assert om.tune(om.Problem(loss, start), steps=50, budget=30).best.loss < goal


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (om.Problem(jnp.square, 0.0), {}, "flat at the starting point"),
        (om.Problem(jnp.log, 0.0), {}, "loss is -inf at the starting point"),
        (om.Problem(jnp.sqrt, 0.0), {}, "gradient is not finite"),
        (regression(), {"budget": 3}, "budget must be at least 10"),
        (regression(), {"metric": "accuracy"}, "needs a mode"),
        (regression(), {"optimizer": optax.adam}, "unexpected keyword argument 'momentum'"),
        (regression(), {"optimizer": lambda learning_rate, momentum, decay: 0}, "just those two"),
    ],
)
def test_what_cannot_be_tuned(problem, options, message):
    with pytest.raises(ValueError, match=message):
        om.tune(problem, steps=10, **options)
