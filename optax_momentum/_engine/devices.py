"""Where arrays live: rows of cells spread over devices, and all else copied to each."""

import collections
import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import joblib
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from optax_momentum._training.leaves import Arrays, is_key
from optax_momentum._training.problem import PyTree

_ROWS, _WHOLE = PartitionSpec("cells"), PartitionSpec()


class Devices:
    """The devices of one call, in one process or several.

    Where they span processes, every process must make the same calls in the same order.
    """

    def __init__(self, devices: Any = None) -> None:
        self.all = _choose(devices)
        self.count, self.platform = len(self.all), self.all[0].platform
        self.local = [d for d in self.all if d.process_index == jax.process_index()]
        self.per_process = max(collections.Counter(d.process_index for d in self.all).values())
        self.distributed = len(self.local) < self.count
        if self.distributed and len({d.process_index for d in self.all}) < jax.process_count():
            raise ValueError(
                "devices must be this process's alone, or include some of every process."
            )
        self.leader = not self.distributed or jax.process_index() == 0
        self.cores = int(self.agree(joblib.cpu_count()))
        self._host_only = self.count == 1 and self.platform == "cpu"
        self._mesh = Mesh(np.array(self.all), ("cells",))
        self.rows, self.whole = (
            NamedSharding(self._mesh, spec) if self.count > 1 else SingleDeviceSharding(self.all[0])
            for spec in (_ROWS, _WHOLE)
        )
        self._constants: dict[Any, tuple[Any, jax.Array]] = {}

    def __str__(self) -> str:
        kind = f"{self.count} x {self.all[0].device_kind}"
        return f"{kind}, {self.cores} cores" if self.platform == "cpu" else kind

    def free_bytes(self) -> int:
        """The memory that is free on every accelerator. Some allocators do not say."""
        stats = [device.memory_stats() for device in self.local]
        free = min(s["bytes_limit"] - s["bytes_in_use"] if s else 2**50 for s in stats)
        return int(self.agree(free >> 20)) << 20

    def agree(self, value: int) -> int:
        """The least `value` of any process, so that all decide alike."""
        if not self.distributed:
            return value
        return int(multihost_utils.process_allgather(np.int32(value)).min())

    def alike(self, text: str) -> bool:
        """Whether every process has the same `text`."""
        code = zlib.crc32(text.encode()) >> 1
        return self.agree(code) == -self.agree(-code)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all processes. If the block fails on one, it fails on all, so none hangs."""
        try:
            yield
        except Exception:
            self.agree(0)
            raise
        if not self.agree(1):
            raise RuntimeError("Another process of this sweep failed. Its error gives the cause.")

    def spread(self, tree: PyTree) -> PyTree:
        """Readies each leaf's rows to be split among the devices by a compiled program."""
        # On one CPU, a program takes NumPy arrays in far less time than `device_put` does.
        return tree if self._host_only else self._put(tree, self.rows)

    def share(self, tree: PyTree) -> PyTree:
        """Copies each leaf to every device."""
        return self._put(tree, self.whole)

    def share_once(self, arrays: Arrays) -> Arrays:
        """Like `share`, but programs that close over the same array get the same copy."""
        shared = []
        for array in arrays:
            host = None if isinstance(array, jax.Array) else np.asarray(array)
            key = id(array) if host is None else str(host.__array_interface__)
            if key not in self._constants:
                self._constants[key] = (array, self.share(array))  # Held, so that its key is too.
            shared.append(self._constants[key][1])
        return shared

    def fetch(self, arrays: Arrays, rows: np.ndarray) -> Arrays:
        """Copies of some rows of each array, on the host of every process."""
        if self._host_only:
            return [np.asarray(x).take(rows, axis=0) for x in arrays]
        # Rounded up to a power of two, so that few lengths are compiled.
        padded = np.resize(rows, 1 << max(0, len(rows) - 1).bit_length()).astype(np.int32)
        taken = jax.device_get(_taker(self.whole)(arrays, self.share(padded)))
        return [x[: len(rows)] for x in taken]

    def on_each(self, function: Callable[[PyTree, PyTree], PyTree]) -> Callable[..., PyTree]:
        """Runs `function(rows, whole)` on each device's own rows, with no communication."""
        if self.count == 1:
            return function
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=(_ROWS, _WHOLE), out_specs=_ROWS, check_vma=False
        )

    def _put(self, tree: PyTree, sharding: jax.sharding.Sharding) -> PyTree:
        if not self.distributed:
            return jax.device_put(tree, sharding)

        def put(leaf: Any) -> jax.Array:
            if is_key(leaf):
                data = put(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
            host = np.asarray(leaf)
            return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])

        return jax.tree.map(put, tree)


@functools.cache
def _taker(sharding: jax.sharding.Sharding) -> Callable[[Arrays, Any], Arrays]:
    return jax.jit(lambda arrays, rows: [x[rows] for x in arrays], out_shardings=sharding)


def _choose(devices: Any) -> list[Any]:
    devices = jax.default_device.value if devices is None else devices
    if devices is None or isinstance(devices, str):
        return list(jax.devices(devices))
    chosen = list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(f"devices must be some of jax.devices(), but is {devices!r}.")
    if len(set(chosen)) < len(chosen) or len({device.platform for device in chosen}) > 1:
        raise ValueError(f"devices must be distinct and of one platform, but is {devices!r}.")
    return chosen
