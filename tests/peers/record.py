"""Records trajectories from real PyTorch and Keras into `trajectories.json`.

pip install torch keras && python tests/peers/record.py
"""

import json
import os
import pathlib

import numpy as np
from recipes import MOMENTA, RATES, RECIPES, START, gradient


def from_pytorch(recipe, dtype):
    import torch

    params = torch.tensor(START.astype(dtype), requires_grad=True)
    options = {name: recipe[name] for name in ("nesterov", "weight_decay", "dampening")}
    optimizer = torch.optim.SGD([params], lr=1, momentum=0.9, **options)
    for rate, momentum in zip(RATES[recipe["rate"]], MOMENTA[recipe["momentum"]], strict=True):
        optimizer.param_groups[0].update(lr=float(rate), momentum=float(momentum))
        params.grad = torch.tensor(gradient(params.detach().numpy()))
        optimizer.step()
        yield params.tolist()


def from_keras(recipe, dtype):
    import keras

    params = keras.Variable(START.astype(dtype), dtype=dtype)
    optimizer = keras.optimizers.SGD(
        1.0, 0.9, nesterov=recipe["nesterov"], weight_decay=recipe["weight_decay"] or None
    )
    for rate, momentum in zip(RATES[recipe["rate"]], MOMENTA[recipe["momentum"]], strict=True):
        optimizer.learning_rate, optimizer.momentum = float(rate), float(momentum)
        optimizer.apply([keras.ops.convert_to_tensor(gradient(params.numpy()))], [params])
        yield params.numpy().tolist()


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    import torch

    recorded = {
        f"{peer} {dtype} {name}": list(record(recipe, dtype))
        for peer, record in (("pytorch", from_pytorch), ("keras", from_keras))
        for dtype in ("float32", "float64")
        for name, recipe in RECIPES.items()
        if not (peer == "keras" and recipe["dampening"])
    }
    versions = {"torch": torch.__version__, "keras": keras.__version__, "numpy": np.__version__}
    lines = [
        f"{json.dumps(k)}: {json.dumps(v)}" for k, v in {"versions": versions, **recorded}.items()
    ]
    pathlib.Path(__file__).with_name("trajectories.json").write_text(
        "{\n" + ",\n".join(lines) + "\n}\n"
    )
