import json
import pathlib

import h5py
import jax
import numpy as np
import pytest
import xarray
from problems import bowl, numpy_run, regression

import optax_momentum as om

DATA = pathlib.Path(__file__).parents[1] / "data"


def optimizer(learning_rate, γ=0.9, nesterov=False, **_):
    return om.sgd_momentum(learning_rate, γ, nesterov)


def pixels(figure):
    figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())


@pytest.fixture(scope="module")
def result():
    grid = {
        "learning_rate": np.float32([0.01, 0.02, 1e9]),
        "γ": [0, 0.9],
        "nesterov": [False, True],
        "größe": ["klein"],
        "a b/c": [3],
    }
    problem = regression(batch_size=4, evaluate=lambda w, _: {"val/w": w[0]})
    return om.sweep(
        problem,
        grid,
        steps=24,
        seeds=2,
        optimizer=optimizer,
        history=6,
        eval_history=True,
        prune=True,
    )


@pytest.mark.parametrize("as_list", [False, True])
def test_round_trip(result, tmp_path, as_list):
    result = om.concat([result]) if as_list else result
    result.save(tmp_path / "résultat.nc")
    loaded = om.load(str(tmp_path / "résultat.nc"))
    xarray.testing.assert_identical(loaded.dataset, result.dataset)
    assert {k: v.dtype for k, v in loaded.dataset.variables.items()} == {
        k: v.dtype for k, v in result.dataset.variables.items()
    }
    assert (str(loaded), loaded.plan) == (str(result), result.plan)
    assert (loaded.best.hyperparams, loaded.best.scores) == (
        result.best.hyperparams,
        result.best.scores,
    )
    assert (pixels(loaded.plot()) == pixels(result.plot())).all()
    assert (pixels(loaded.plot_history()) == pixels(result.plot_history())).all()
    with pytest.raises(AttributeError, match="a result file keeps none"):
        _ = loaded.best.params


@pytest.mark.parametrize(
    ("axis", "stored"),
    [
        ([None, 1.5], [None, 1.5]),
        (["a", None], ["a", None]),
        ([abs, (1, 2)], ["abs", "(1, 2)"]),
        ([lambda: 0, lambda: 1], ["<lambda>#0", "<lambda>#1"]),
        ([np.dtype("f4"), 1], ["dtype('float32')", 1]),
    ],
)
def test_axes_that_netcdf_has_no_type_for(tmp_path, axis, stored):
    result = om.sweep(bowl(), {"learning_rate": 0.1, "odd": axis}, steps=1, optimizer=optimizer)
    assert result.dataset["odd"].values.tolist() == axis
    assert om.concat([result]).dataset["odd"].values.tolist() == axis
    result.save(tmp_path / "a.nc")
    assert om.load(tmp_path / "a.nc").dataset["odd"].values.tolist() == stored


def test_xarray_opens_it_and_finds_the_record(result, tmp_path):
    result.save(tmp_path / "a.nc")
    with xarray.open_dataset(tmp_path / "a.nc") as plain:
        np.testing.assert_array_equal(plain["loss"], result.dataset["loss"])
        assert "diverged" in plain["status"]
        assert plain.attrs["optax_momentum_format"] == 1
        assert json.loads(plain.attrs["versions"])["jax"] == jax.__version__
        assert json.loads(plain.attrs["plan"])["tile"] == result.plan.tile
        assert jax.devices()[0].device_kind in plain.attrs["device"]


def test_a_failed_write_leaves_the_old_file(result, tmp_path, monkeypatch):
    path = tmp_path / "a.nc"
    path.write_text("old")

    def fills_up(self, content):
        self.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(pathlib.Path, "write_bytes", fills_up)
    with pytest.raises(OSError, match="No space"):
        result.save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    with pytest.raises(FileNotFoundError, match="folder"):
        result.save(tmp_path / "missing" / "a.nc")


def test_bad_files(result, tmp_path):
    path = tmp_path / "a.nc"
    result.save(path)
    whole = path.read_bytes()
    for content in (whole[:-1], whole[: len(whole) // 2], b"", b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or of another kind"):
            om.load(path)
    path.write_bytes(whole)
    with h5py.File(path, "a") as file:
        file.attrs["optax_momentum_format"] = 2
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        om.load(path)
    xarray.Dataset({"loss": 1}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"not one that result.save wrote"):
        om.load(path)


def test_a_version_1_file():
    """It holds the bowl, for 30 steps on two seeds."""
    loaded = om.load(DATA / "result_v1.nc")
    assert loaded.best.hyperparams == {"learning_rate": 0.1, "momentum": 0.5, "nesterov": False}
    path = numpy_run(lambda p, _: p, 1, steps=30, **loaded.best.hyperparams)
    assert loaded.best.loss == pytest.approx(path[-1] ** 2 / 2, rel=1e-3)
    np.testing.assert_allclose(
        loaded.best.history, path[loaded.best.history_steps] ** 2 / 2, rtol=1e-3
    )
    assert "8 of 16 runs diverged" in str(loaded)
    assert loaded.plot().axes
