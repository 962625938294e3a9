import os
import socket
import subprocess
import sys

import jax
import pytest
import xarray
from engine import spread
from numpy.testing import assert_allclose
from problems import bowl

import optax_momentum as om


def launch(devices, *arguments):
    flags = {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, spread.__file__, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | flags)


def finish(*children):
    try:
        assert [child.wait(timeout=240) for child in children] == [0] * len(children)
    finally:
        for child in children:
            child.kill()


def assert_like_one_device(path):
    found, alone = om.load(path).dataset, spread.sweep(devices=jax.devices("cpu")[0])
    assert found.attrs["device"].startswith("4 x cpu")
    assert {"complete", "diverged", "pruned"} == set(found["status"].values.ravel())
    xarray.testing.assert_allclose(found.drop_vars("winner"), alone.dataset, rtol=1e-3)
    assert_allclose(found["winner"], alone.best.params, rtol=1e-4)


def test_four_devices(tmp_path):
    finish(launch(4, tmp_path / "result.nc", tmp_path / "folder"))
    assert_like_one_device(tmp_path / "result.nc")
    with pytest.warns(UserWarning, match="Resumed on 1 x cpu.*made on 4 x cpu"):
        moved = spread.sweep(checkpoint=tmp_path / "folder", devices=jax.devices("cpu")[0])
    assert "made on 4 x cpu" in moved.findings["notes"].text


def test_two_processes_each_get_the_whole_result(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    finish(*(launch(2, tmp_path / f"{n}.nc", tmp_path / "folder", port, n) for n in range(2)))
    assert_like_one_device(tmp_path / "0.nc")
    assert om.load(tmp_path / "0.nc").dataset.identical(om.load(tmp_path / "1.nc").dataset)


@pytest.mark.parametrize("devices", [[], 2, [0, 1]])
def test_bad_devices(devices):
    with pytest.raises(TypeError, match=r"some of jax.devices\(\)"):
        om.sweep(bowl(), {"learning_rate": 0.1}, steps=1, devices=devices)
