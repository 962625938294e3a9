import contextlib
import errno
import itertools
import json
import pathlib
import random
import shutil
import signal
import subprocess
import sys
import time
import warnings

import jax
import numpy as np
import optax
import orbax.checkpoint
import pytest
import xarray
from problems import assert_same_bits
from store import resumable
from store.resumable import X, sweep

import optax_momentum as om
from optax_momentum._engine import driver, wave

RARELY = {"checkpoint_every": 60}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def latest(folder):
    return max(
        (int(p.name.split("-")[2]) for p in folder.glob("snapshot-*") if not p.suffix), default=0
    )


@contextlib.contextmanager
def interrupted(after):
    """Raises Ctrl-C's error in the given segment, each of which is then five steps and a save."""
    counter, advance = itertools.count(), wave.Wave.advance

    def fragile(*args):
        if next(counter) == after:
            raise KeyboardInterrupt
        return advance(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wave.Wave, "advance", fragile)
        patch.setattr(driver._Driver, "_pace", lambda *_: 5)
        with pytest.raises(KeyboardInterrupt):
            yield


@pytest.fixture(scope="module")
def unbroken():
    return sweep()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    sweep(checkpoint=folder, **RARELY)
    return folder


@pytest.mark.parametrize("wave_size", [8, 99])
def test_ctrl_c_again_and_again(tmp_path, wave_size):
    options = {"plan": om.Plan(tile=2, wave=wave_size), "keep": "all"}
    for _ in range(4):
        with interrupted(after=5):
            sweep(checkpoint=tmp_path, **options)
    resumed, unbroken = sweep(checkpoint=tmp_path, **options, **RARELY), sweep(**options)
    assert_same_bits(resumed, unbroken)
    assert resumed.steps_spent == unbroken.steps_spent
    assert resumed.best.state == unbroken.best.state


def test_it_resumes_in_mid_run_with_the_stored_plan(tmp_path, monkeypatch):
    options = {"seeds": None, "prune": False, "eval_history": False}
    with interrupted(after=4):
        sweep(checkpoint=tmp_path, plan=om.Plan(tile=5), **options)
    starts, advance = [], wave.Wave.advance
    monkeypatch.setattr(wave.Wave, "advance", lambda s, *a: starts.append(s.step) or advance(s, *a))
    resumed = sweep(checkpoint=tmp_path, plan=None, **options, **RARELY)
    assert (min(starts), resumed.plan.tile) == (20, 5)


def test_a_finished_sweep_trains_nothing(finished, unbroken, monkeypatch):
    monkeypatch.setattr(wave.Wave, "advance", pytest.fail)
    before = contents(finished)
    assert_same_bits(sweep(checkpoint=finished), unbroken)
    assert contents(finished) == before


def test_kill_9_at_random_moments(tmp_path):
    rng = random.Random(0)
    for _ in range(3):
        goal = latest(tmp_path) + rng.randint(2, 12)
        with subprocess.Popen([sys.executable, resumable.__file__, tmp_path]) as child:
            while latest(tmp_path) < goal and child.poll() is None:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.1))
            child.kill()
        assert child.returncode == -signal.SIGKILL
    assert_same_bits(sweep(checkpoint=tmp_path, steps=400, **RARELY), sweep(steps=400))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_full_disk(tmp_path, unbroken, monkeypatch):
    save, counter = orbax.checkpoint.Checkpointer.save, itertools.count()

    def fills_up(self, path, arrays):
        if next(counter) < 3:
            return save(self, path, arrays)
        pathlib.Path(f"{path}.orbax-checkpoint-tmp").mkdir()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(orbax.checkpoint.Checkpointer, "save", fills_up)
        with pytest.raises(OSError, match=r"make the same call again.*No space"):
            sweep(checkpoint=tmp_path, checkpoint_every=0)
    assert (latest(tmp_path), len(list(tmp_path.iterdir()))) == (3, 2)
    assert_same_bits(sweep(checkpoint=tmp_path, **RARELY), unbroken)


def scaled(factor):
    return lambda w, batch, state: resumable.loss(w * factor, batch, state)


def nudged():
    x = X.copy()
    x[7, 1] += 1e-3
    return x


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grid", {"grid": {"learning_rate": [0.001, 0.01, 0.2, 1e5], "momentum": [0, 0.5, 0.9]}}),
        ("seeds", {"seeds": [0, 2]}),
        ("steps", {"steps": 49}),
        ("data", {"problem": {"data": nudged()}}),
        ("data", {"problem": {"batch_size": 5}}),
        ("eval_data", {"problem": {"eval_data": X[:5]}}),
        ("starting point", {"problem": {"params": (np.zeros(2), jax.random.key(0))}}),
        ("loss", {"problem": {"loss": scaled(1.001)}}),
        ("evaluate", {"problem": {"evaluate": lambda w, batch, state: {"size": w.sum()}}}),
        ("optimizer", {"optimizer": optax.sgd}),
        ("history", {"history": 5}),
        ("metric or mode", {"mode": "max"}),
        ("prune", {"prune": False}),
    ],
)
def test_another_sweep_is_refused_by_name(finished, name, options):
    before = contents(finished)
    with pytest.raises(ValueError, match=f"with a different {name}"):
        sweep(checkpoint=finished, **options)
    assert contents(finished) == before


def test_an_array_that_the_loss_closes_over_counts(tmp_path):
    factor = np.ones(2, np.float32)
    sweep({"loss": scaled(factor)}, checkpoint=tmp_path, **RARELY)
    factor[1] = 2
    with pytest.raises(ValueError, match=r"different loss\. "):
        sweep({"loss": scaled(factor)}, checkpoint=tmp_path)


def test_the_python_behind_a_callback_counts(tmp_path):
    def run(offset):
        def loss(p):
            return p**2 + jax.pure_callback(
                lambda: np.float32(offset), jax.ShapeDtypeStruct((), "f")
            )

        return om.sweep(om.Problem(loss, 0.0), {"learning_rate": 0.1}, steps=1, checkpoint=tmp_path)

    assert run(1).best.loss == run(1).best.loss == 1
    with pytest.raises(ValueError, match="different loss"):
        run(2)


def test_a_call_that_failed_at_once_does_not_claim_the_folder(tmp_path):
    with pytest.raises(MemoryError):
        sweep(checkpoint=tmp_path, memory=1)
    assert not contents(tmp_path)


def test_a_loss_that_has_only_moved_is_the_same(finished, unbroken):
    def renamed(w, batch, state):
        return resumable.loss(w, batch, state)

    assert_same_bits(sweep({"loss": renamed}, checkpoint=finished), unbroken)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda m: m | {"identity": m["identity"] | {"JAX version": "0.1"}},
            r"JAX version \(0.1, not",
        ),
        (lambda m: m | {"format": 2}, "format 2.*Upgrade"),
        (lambda m: m | {"snapshots": ""}, "not ours"),
        (lambda m: [], "not ours"),
    ],
)
def test_other_versions_and_foreign_manifests(finished, tmp_path, edit, message):
    manifest = shutil.copytree(finished, tmp_path / "copy") / "optax_momentum.json"
    manifest.write_text(json.dumps(edit(json.loads(manifest.read_text()))))
    with pytest.raises(ValueError, match=message):
        sweep(checkpoint=manifest.parent)


def test_a_stream_is_checked_against_what_was_trained_on(tmp_path):
    def streaming(changed_from):
        def data(seed):
            return (X[step % 5 :: 5] + (step >= changed_from) for step in itertools.count(seed))

        return {"data": data, "batch_size": None, "eval_data": X}

    options = {"prune": False, "eval_history": False}
    with interrupted(after=4):
        sweep(streaming(99), checkpoint=tmp_path, **options)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="other data in its first 20 batches"):
        sweep(streaming(12), checkpoint=tmp_path, **options)
    assert contents(tmp_path) == before
    resumed = sweep(streaming(99), checkpoint=tmp_path, **options, **RARELY)
    assert_same_bits(resumed, sweep(streaming(99), **options))


def test_a_version_1_folder(tmp_path):
    """It holds `resumable.sweep`, stopped in mid-run. Later releases must still carry it on."""
    folder = shutil.copytree(
        pathlib.Path(__file__).parents[1] / "data/checkpoint_v1", tmp_path / "a"
    )
    version = json.loads((folder / "optax_momentum.json").read_text())["identity"]["JAX version"]
    if version != jax.__version__:
        pytest.skip(f"A checkpoint is for one version of JAX, here {version}.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Resumed on")
        resumed = sweep(checkpoint=folder, **RARELY)
    xarray.testing.assert_allclose(resumed.dataset, sweep().dataset, rtol=1e-3)


def test_what_we_did_not_write_stays(tmp_path):
    for name in ("notes.txt", "1/model", "snapshot-1/x", "5.orbax-checkpoint-tmp/x"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    before = contents(tmp_path)
    with interrupted(after=3):
        sweep(checkpoint=tmp_path)
    sweep(checkpoint=tmp_path, **RARELY)
    assert before.items() < contents(tmp_path).items()


def test_orbax_is_checked_for_first(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match="`checkpoint` extra"):
        sweep({"loss": pytest.fail}, checkpoint=tmp_path)
