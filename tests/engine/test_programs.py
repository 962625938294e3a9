import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import bowl, regression

import optax_momentum as om
from optax_momentum._engine import programs
from optax_momentum._training.leaves import shapes

RATES = {"learning_rate": [0.1, 0.2]}


@pytest.fixture
def lowered(monkeypatch):
    """The text of each program that a sweep asks for."""
    texts, executable = [], programs._executable

    def spy(program, *rest):
        texts.append(program.as_text())
        return executable(program, *rest)

    monkeypatch.setattr(programs, "_executable", spy)
    return texts


def test_nine_cells_in_tiles_of_four_compile_once(compilations):
    programs._cache.clear()
    options = {"plan": om.Plan(tile=4), "devices": jax.devices("cpu")[0]}
    first = om.sweep(bowl(), {"learning_rate": np.linspace(0.1, 0.9, 9)}, steps=50, **options)
    assert sorted(compilations) == ["jit(advance)", "jit(score)", "jit(start)"]
    assert first.steps_spent == 9 * 50
    assert len(np.unique(first.dataset["loss"])) == 9
    om.sweep(bowl(), {"learning_rate": np.geomspace(0.01, 90, 9)}, steps=200, seeds=[4], **options)
    assert len(compilations) == 3


def test_a_changed_closure_is_seen():
    target, scale = np.float32([1, 2]), 1

    def loss(p):
        return scale * jnp.sum((p - target) ** 2) / 2

    def step():
        return om.sweep(om.Problem(loss, np.zeros(2)), {"learning_rate": 0.5}, steps=1).best.params

    assert_allclose(step(), [0.5, 1])
    target[0] = 4
    assert_allclose(step(), [2, 1])
    scale = 2
    assert_allclose(step(), [4, 2])


def test_a_changed_callback_is_seen():
    for offset in (1, 2):

        def loss(p, offset=offset):
            return p**2 + jax.pure_callback(lambda: np.float32(offset), shapes(p))

        assert om.sweep(om.Problem(loss, 0.0), RATES, steps=1).best.loss == offset


def test_optimizers_that_read_different_axes_do_not_share_a_program():
    grid = {"a": [0.1], "b": [0.5]}
    one = om.sweep(bowl(), grid, steps=1, optimizer=lambda a, b: om.sgd_momentum(a))
    other = om.sweep(bowl(), grid, steps=1, optimizer=lambda a, b: om.sgd_momentum(b))
    assert_allclose([one.best.params, other.best.params], [0.9, 0.5])


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_large_arrays_are_arguments(lowered, convert, wrap):
    def size(length):
        rng = np.random.default_rng(0)
        frozen, data = (convert(rng.random(length, np.float32)) for _ in range(2))
        loss = wrap(lambda p, batch: jnp.mean((p * frozen) ** 2) + batch.mean())
        lowered.clear()
        om.sweep(
            om.Problem(loss, 1.0, data=data, batch_size=4), RATES, steps=1, plan=om.Plan(tile=2)
        )
        return sum(map(len, lowered))

    assert size(20_000) < 1.02 * size(200)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators(monkeypatch, platform):
    seen, fit = [], programs.Programs.start
    monkeypatch.setattr(programs.Programs, "start", lambda s, g: seen.append(s) or fit(s, g))
    om.sweep(regression(batch_size=4), RATES, steps=2, plan=om.Plan(tile=2))
    function, row, whole = seen[0].advance_spec(0, seen[0].job.batches.rows)
    exported = jax.export.export(jax.jit(function), platforms=[platform])(
        shapes(row, (2,)), shapes(whole)
    )
    text = exported.mlir_module()
    assert exported.platforms == (platform,)
    assert "stablehlo.while" in text
    assert "callback" not in text


def test_import_loads_nothing_heavy_and_sets_nothing():
    script = """
import sys, jax, optax, chex
before = dict(jax.config.values)
import optax_momentum
assert not {"xarray", "pandas", "matplotlib", "orbax"} & set(sys.modules)
assert before == jax.config.values
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
