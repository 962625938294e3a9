import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import assert_same_bits, bowl, quadratic

import optax_momentum as om
from optax_momentum._engine import wave
from optax_momentum._engine.devices import Devices
from optax_momentum._entry import sweep as entry

RATES = {"learning_rate": np.geomspace(0.01, 0.5, 64)}
LARGE = quadratic(np.linspace(0.1, 1, 25_000))  # 200 kB a run, and 13 MB in all.


def test_live_arrays_stay_within_the_budget(monkeypatch):
    def held():
        return sum(array.nbytes for array in jax.live_arrays())

    peaks, advance = [], wave.Wave.advance
    monkeypatch.setattr(wave.Wave, "advance", lambda *args: peaks.append(held()) or advance(*args))
    gc.collect()
    before = held()
    tight = om.sweep(LARGE, RATES, steps=3, memory=4e6, plan=om.Plan(tile=2, threads=2))
    assert 0 < max(peaks) - before < 4e6
    assert_same_bits(tight, om.sweep(LARGE, RATES, steps=3, plan=om.Plan(tile=2, threads=2)))
    assert max(peaks) - before > 12e6


def wide_scoring(**options):
    x = np.linspace(0, 1, 4000, dtype=np.float32)[:, None]

    def loss(p, x):
        return jnp.mean(jnp.sort(jnp.tanh(x @ p[:1]), axis=1) @ p[1:].T)

    return om.Problem(loss, np.full((3, 250), 0.01), data=x, batch_size=2, **options)


def test_scoring_is_narrowed_and_then_refused():
    grid, plan = {"learning_rate": np.geomspace(1e-3, 1e-2, 8)}, om.Plan(tile=8, threads=1)
    narrow = om.sweep(wide_scoring(), grid, steps=2, memory=1e7, plan=plan)
    assert narrow.plan.score_tile == 1
    with pytest.raises(MemoryError, match=r"memory is 1 MB.*mostly for scoring.*eval_batch_size"):
        om.sweep(wide_scoring(), grid, steps=2, memory=1e6, plan=plan)
    batched = om.sweep(wide_scoring(eval_batch_size=400), grid, steps=2, memory=1e6, plan=plan)
    assert_allclose(batched.dataset["loss"], narrow.dataset["loss"], rtol=1e-4)


def test_a_result_that_cannot_fit_is_refused():
    axis = np.linspace(0, 1, 1000)
    grid = {"learning_rate": axis, "momentum": axis}
    with pytest.raises(MemoryError, match=r"1,000,000 runs would take 4 TB.*lower history"):
        om.sweep(bowl(), grid, steps=10**6, history=10**6)
    with pytest.raises(MemoryError, match=r"keep='all' \(8 TB\)"):
        om.sweep(quadratic(np.ones(10**6)), grid, steps=1, keep="all")
    with pytest.raises(MemoryError, match="fewer cells or seeds"):
        om.sweep(bowl(), grid, steps=1, seeds=10**5)


def test_the_default_history_shrinks_to_64_mb():
    axis = np.linspace(0, 0.9, 500)
    history = om.sweep(bowl(), {"learning_rate": axis, "momentum": axis}, steps=100).dataset[
        "history"
    ]
    assert 60e6 < history.nbytes <= 64e6


@pytest.mark.parametrize(("free", "tiles"), [(10**9, [64]), (5 * 10**6, range(8, 20))])
def test_an_accelerator_gets_the_widest_tile_that_fits(monkeypatch, free, tiles):
    class Pretend(Devices):
        def __init__(self, _):
            super().__init__(jax.devices("cpu")[0])
            self.platform = "gpu"

        def free_bytes(self):
            return free

    usual = om.sweep(LARGE, RATES, steps=3)
    monkeypatch.setattr(entry, "Devices", Pretend)
    result = om.sweep(LARGE, RATES, steps=3)
    assert (result.plan.loop, result.plan.threads) == ("scan", 1)
    assert result.plan.tile in tiles
    assert_allclose(result.dataset["loss"], usual.dataset["loss"], rtol=1e-4)


def test_running_out_of_memory_narrows_the_tile_and_goes_on(monkeypatch):
    usual, advance = om.sweep(quadratic(), RATES, steps=20), wave.Wave.advance
    limit = 4

    def fragile(self, block, on_tile):
        if self.programs.plan.tile > limit and self.step > 0:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return advance(self, block, on_tile)

    monkeypatch.setattr(wave.Wave, "advance", fragile)
    result = om.sweep(quadratic(), RATES, steps=20, plan=om.Plan(tile=16))
    assert result.plan.tile == 4
    assert "narrowed to 4" in result.findings["notes"].text
    assert_allclose(result.dataset["loss"], usual.dataset["loss"], rtol=1e-3)
    limit = 0
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        om.sweep(quadratic(), RATES, steps=20, plan=om.Plan(tile=1))
