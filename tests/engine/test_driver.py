import fcntl
import itertools
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from problems import CURVATURES, X, Y, assert_same_bits, bowl, numpy_run, quadratic, regression

import optax_momentum as om
from optax_momentum._engine import driver, wave
from optax_momentum._engine.workers import workers

GRID = {"learning_rate": [0.01, 0.05, 30.0], "momentum": [0, 0.5, 0.9], "nesterov": [False, True]}
PLANS = [
    om.Plan(),
    om.Plan(tile=1, threads=1),
    om.Plan(tile=4, threads=3, wave=5, score_tile=2),
    om.Plan(tile=4, loop="host", score_tile=1),
    om.Plan(tile=1, loop="host"),
    om.Plan(tile=16),
    om.Plan(tile=4, scalars=True),
    om.Plan(tile=1, scalars=True, loop="host"),
]


def optax_run(loss, params, steps, **cell):
    tx = optax.sgd(**cell)

    def step(_, carry):
        updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0]


@pytest.fixture(scope="module")
def references():
    found = []
    for values in itertools.product(*GRID.values()):
        cell = dict(zip(GRID, values, strict=True))
        path = numpy_run(lambda p, _: CURVATURES * p, [1, 1], steps=40, **cell)
        solo = optax_run(quadratic().loss, jnp.ones(2), 40, **cell)
        found.append((cell, path, (CURVATURES * path**2).sum(axis=1) / 2, solo))
    return found


@pytest.mark.parametrize("plan", PLANS)
def test_every_plan_matches_numpy_and_optax(plan, references):
    result = om.sweep(quadratic(), GRID, steps=40, history=7, keep="all", plan=plan)
    assert all(v in (None, getattr(result.plan, k)) for k, v in vars(plan).items())
    for cell, path, losses, solo in references:
        run = result.run(**cell)
        overflows = np.flatnonzero(losses > np.finfo(np.float32).max / 2)
        if overflows.size:
            assert (run.status, run.step) == ("diverged", overflows[0])
            assert np.isnan(run.loss)
        else:
            assert (run.status, run.step) == ("complete", 40)
            assert_allclose(run.params, path[-1], atol=1e-6)
            assert_allclose(run.params, solo, atol=1e-6)
            assert_allclose(run.loss, losses[-1], rtol=1e-3, atol=1e-9)
        expected = np.where(run.history_steps < run.step, losses[run.history_steps], np.nan)
        assert_allclose(run.history, expected, rtol=1e-3, atol=1e-9)
    assert result.steps_spent == result.dataset["steps_run"].sum()


ALONE = {}  # The bits of a cell with no neighbours, for each problem and tile.


def network():
    def loss(p, batch):
        return jnp.mean((jnp.tanh(batch[0] @ p[:3]) @ p[3] - batch[1]) ** 2)

    return om.Problem(
        loss, np.random.default_rng(0).normal(size=(4, 11)), data=(X, Y), batch_size=7
    )


@pytest.mark.parametrize(
    ("problem", "tile"), [(network(), 3), (network(), 13), (network(), 16), (quadratic(), 11)]
)
@given(
    neighbours=st.lists(st.sampled_from([*np.geomspace(1e-3, 1e9, 20)]), unique=True),
    position=st.integers(0, 20),
    threads=st.integers(1, 3),
    wave=st.integers(1, 30),
)
def test_bits_do_not_depend_on_position_or_neighbours(
    problem, tile, neighbours, position, threads, wave
):
    def run(rates, **plan):
        plan = om.Plan(tile=tile, scalars=problem.data is None, **plan)
        result = om.sweep(problem, {"learning_rate": rates}, steps=30, keep="all", plan=plan)
        found = result.run(learning_rate=0.07)
        return np.hstack([np.ravel(found.params), found.history, found.loss])

    rates = [*neighbours[:position], 0.07, *neighbours[position:]]
    alone = ALONE.get((id(problem), tile))
    if alone is None:
        alone = ALONE[id(problem), tile] = run([0.07])
    assert_array_equal(run(rates, threads=threads, wave=wave), alone)


def test_bits_do_not_depend_on_segment_lengths(monkeypatch):
    def sweep():
        return om.sweep(network(), {"learning_rate": [0.01, 0.1, 1e9]}, steps=70, history=6)

    usual = sweep()
    for length in (1, 11):
        monkeypatch.setattr(driver._Driver, "_pace", lambda *_, length=length: length)
        assert_same_bits(sweep(), usual)


def test_diverged_runs_stop_costing_tiles(monkeypatch):
    work, advance = [], wave.Wave.advance

    def counted(self, block, on_tile):
        work.append(len(self._slots) * block.steps)
        return advance(self, block, on_tile)

    monkeypatch.setattr(wave.Wave, "advance", counted)
    rates = np.ravel([np.linspace(0.01, 0.1, 16), np.linspace(1e8, 1e9, 16)], "F")
    om.sweep(
        bowl(), {"learning_rate": rates}, steps=1000, plan=om.Plan(tile=4), devices=jax.devices()[0]
    )
    assert sum(work) < 0.52 * 8 * 1000


@pytest.mark.parametrize(("steps", "noticed"), [(10, 10), (100, 32)])
@pytest.mark.parametrize("loop", ["scan", "host"])
def test_parameters_that_are_not_finite_under_a_finite_loss(steps, noticed, loop):
    problem = om.Problem(lambda p: jnp.tanh(1e3 * p), 0.0)
    result = om.sweep(
        problem, {"learning_rate": [1e-3, 1e38]}, steps=steps, plan=om.Plan(loop=loop)
    )
    assert result.dataset["status"].values.tolist() == ["complete", "diverged"]
    assert result.dataset["steps_run"].values.tolist() == [steps, noticed]
    assert om.train(problem, om.sgd_momentum(1e38), steps=steps).step == 1


def test_a_run_recovers_from_a_huge_finite_loss():
    def optimizer(learning_rate):
        return om.sgd_momentum(lambda step: jnp.where(step < 3, 1e5, learning_rate), 0)

    run = om.sweep(bowl(), {"learning_rate": 0.9}, steps=40, optimizer=optimizer).best
    assert run.history.max() > 1e29
    assert run.loss < 1e-20


def test_optimizer_state_that_starts_from_the_hyperparameters(standard_promotion):
    grid, plan = {"learning_rate": [0.01, 0.1], "momentum": [0.1, 0.9]}, om.Plan(tile=4)
    injected = om.sweep(
        bowl(), grid, steps=5, plan=plan, optimizer=optax.inject_hyperparams(om.sgd_momentum)
    )
    assert_allclose(
        injected.dataset["loss"], om.sweep(bowl(), grid, steps=5).dataset["loss"], rtol=1e-5
    )


def test_the_optimizer_is_given_the_loss(standard_promotion):
    def optimizer(max_learning_rate):
        return optax.polyak_sgd(max_learning_rate)

    best = om.sweep(bowl(), {"max_learning_rate": [9.0]}, steps=2, optimizer=optimizer).best
    assert_allclose(best.params, 0.25)


def test_workers_have_the_callers_settings():
    def settings():
        return threading.get_ident(), jax.enable_x64.value, jax.default_matmul_precision.value

    with jax.enable_x64(True), jax.default_matmul_precision("highest"), workers(1) as submit:
        thread, *values = submit(settings).result()
    assert thread != threading.get_ident()
    assert values == [True, "highest"]


def test_float64_holds_in_every_thread(x64):
    rates = np.linspace(0.01, 0.1, 8)
    result = om.sweep(
        quadratic(), {"learning_rate": rates}, steps=20, plan=om.Plan(tile=2, threads=4)
    )
    ends = np.array([numpy_run(lambda p, _: CURVATURES * p, [1, 1], r, 0.9, 20)[-1] for r in rates])
    assert_allclose(result.dataset["loss"], ends**2 @ CURVATURES / 2, rtol=1e-12)


def test_a_float64_grid_leaves_float32_parameters_so(x64):
    best = om.sweep(regression(), {"learning_rate": np.float64([0.01, 0.1])}, steps=3).best
    assert best.params.dtype == best.opt_state.velocity.dtype == np.float32


ENDLESS = """
import signal, time, jax, numpy as np, optax_momentum as om
from optax_momentum._engine import wave

signal.signal(signal.SIGINT, signal.default_int_handler)
advance, began = wave.Wave.advance, []
def announce(self, block, on_tile):
    began.append(time.monotonic())
    if began[-1] - began[0] > 2 and not hasattr(wave, "told"):
        wave.told = print("training", flush=True)
    return advance(self, block, on_tile)
wave.Wave.advance = announce
try:
    problem = om.Problem(lambda p: jax.numpy.cos(p).sum(), np.ones(1000))
    om.sweep(problem, {"learning_rate": np.linspace(0.1, 1, 64)}, steps=10**9)
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.parametrize("terminal", [True, False])
def test_ctrl_c_stops_and_the_bar_shows_only_in_a_terminal(terminal):
    reader, writer = pty.openpty() if terminal else os.pipe()
    if terminal:
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS],
        stdout=subprocess.PIPE,
        stderr=writer,
        text=True,
    ) as child:
        try:
            assert child.stdout.readline() == "training\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "stopped\n"
        finally:
            child.kill()
    os.write(writer, b"end")
    shown = os.read(reader, 4096)
    os.close(reader), os.close(writer)
    assert (b" steps/s" in shown) == terminal
