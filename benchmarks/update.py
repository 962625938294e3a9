"""One update of 25 million parameters, against `optax.sgd`, PyTorch and a plain copy."""

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from harness import fresh, table

import optax_momentum as om


def leaves() -> list[np.ndarray]:
    """Like a ResNet-50: 53 kernels of many sizes, each with a scale and a bias."""
    widths = [64] * 10 + [128] * 13 + [256] * 25 + [384] * 3 + [512] * 2
    shapes = [s for w in widths for s in ((3, 3, w, w), (w,), (w,))]
    return [np.full(shape, 0.5, np.float32) for shape in shapes]


def jax_update(tx: optax.GradientTransformation) -> tuple[Callable[[], None], float]:
    """A function that makes one update, and the MB that the compiled program holds."""
    params, grads = (jax.tree.map(jax.numpy.array, leaves()) for _ in range(2))
    carry = params, tx.init(params)

    def step(carry: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, carry[1])
        return optax.apply_updates(carry[0], updates), state

    compiled = jax.jit(step, donate_argnums=0).lower(carry, grads).compile()

    def call() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, grads))

    use = compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return call, (held + use.temp_size_in_bytes) / 1e6


def torch_update(**mode: bool) -> Callable[[], None]:
    import torch

    params = [torch.from_numpy(x).requires_grad_() for x in leaves()]
    for param in params:
        param.grad = torch.ones_like(param)
    return torch.optim.SGD(params, lr=0.01, momentum=0.9, **mode).step


def measure() -> tuple[str, list[list[Any]]]:
    size = sum(x.size for x in leaves())
    source, target = np.ones(size, np.float32), np.zeros(size, np.float32)
    contenders: dict[str, tuple[Callable[[], Any], Any]] = {
        "optax.sgd": jax_update(optax.sgd(0.01, 0.9)),
        "om.sgd_momentum": jax_update(om.sgd_momentum(0.01, 0.9)),
        "a copy of the parameters, on one core": (functools.partial(np.copyto, target, source), ""),
    }
    if importlib.util.find_spec("torch"):
        for mode in ({"foreach": False}, {"foreach": True}, {"fused": True}):
            contenders[f"torch.optim.SGD, {mode}"] = torch_update(**mode), ""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(100):
        for name, (call, _) in contenders.items():
            time.sleep(0.02)  # Lets the last contender's threads stop spinning.
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
    seconds = {name: float(np.median(each[5:])) for name, each in times.items()}
    for slower in sorted((n for n in seconds if "torch" in n), key=seconds.__getitem__)[1:]:
        del seconds[slower]
    # An update has to read three arrays and write two. A copy reads one and writes one.
    return f"{size / 1e6:.1f} million parameters in {len(leaves())} leaves", [
        [
            name,
            1e3 * time_,
            time_ / seconds["optax.sgd"],
            (2 if "copy" in name else 5) * 4 * size / time_ / 1e9,
            contenders[name][1],
        ]
        for name, time_ in seconds.items()
    ]


def one_update() -> None:
    size, rows = fresh(measure)
    table(f"One update of {size}", ["contender", "ms", "× optax.sgd", "GB/s", "MB held"], rows)
    if not importlib.util.find_spec("torch"):
        print("\nPyTorch is not installed, so it was not measured.")
