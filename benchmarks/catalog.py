"""The cases of the CPU's benchmark, by name."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np
from case import Case, Cell
from models import (
    LSTM,
    Separable,
    Transformer,
    classifier,
    gan,
    images,
    logistic,
    poisson,
    resnet,
    walks,
)
from recipes import adversarial, batch_norm, calls, plain, regularized, seeded, warmups
from unseen import Dilated, Graph, Mixer
from workloads import OTHERS, WORKLOADS, Workload, digits, fashion

Cases = dict[str, Callable[[], Case]]


def digits_mlp(side: int, steps: int) -> Workload:
    return dataclasses.replace(WORKLOADS["digits_mlp"](), side=side, steps=steps)


def random_cells(count: int) -> list[Cell]:
    return [
        {
            "learning_rate": 1e-3 * 300**a,
            "momentum": 1 - 0.01**b,
            "smoothing": 0.2 * c,
            "weight_decay": 1e-6 * 1e4**d,
        }
        for a, b, c, d in np.random.default_rng(0).random((count, 4)).tolist()
    ]


BASIC: Cases = {
    name: lambda make=make: plain(make()) for name, make in (WORKLOADS | OTHERS).items()
}

# The last three numbers are the batch size, the side of the grid and the steps.
MODELS: Cases = {
    "resnet": lambda: batch_norm(resnet((16, 32), images(fashion()), 32, 2, 40)),
    "resnet_small": lambda: batch_norm(resnet((8,), images(digits()), 32, 2, 50)),
    "transformer": lambda: plain(
        classifier(Transformer(64, 64, 2), walks(4096, 32, 64), 16, 3, 40)
    ),
    "transformer_small": lambda: plain(
        classifier(Transformer(32, 32, 1), walks(4096, 16, 32), 16, 2, 50)
    ),
    "lstm": lambda: plain(classifier(LSTM(64), images(fashion()), 32, 4, 100)),
    "lstm_small": lambda: plain(classifier(LSTM(16), images(digits()), 32, 3, 100)),
    "depthwise": lambda: plain(classifier(Separable(16), images(fashion()), 32, 3, 40)),
    "depthwise_small": lambda: plain(classifier(Separable(8), images(digits()), 32, 2, 50)),
    "poisson": lambda: plain(poisson(32, 64, 8, 200)),
    "poisson_small": lambda: plain(poisson(16, 32, 3, 200)),
    "logistic": lambda: plain(logistic(digits(), 32, 128, 1500)),
    "logistic_small": lambda: plain(logistic(digits(), 32, 32, 1500)),
    "gan": lambda: adversarial(gan(64, digits()[0], 64, 8, 800)),
    "gan_small": lambda: adversarial(gan(32, digits()[0], 32, 4, 300)),
}

ENTRIES: Cases = {
    "train": lambda: calls(digits_mlp(1, 100_000), 0.01),
    "train_small": lambda: calls(digits_mlp(1, 10_000), 0.01),
    "seeds": lambda: seeded(digits_mlp(2, 600), 128),
    "seeds_small": lambda: seeded(digits_mlp(2, 300), 16),
    "stream": lambda: plain(digits_mlp(8, 6000), stream=True),
    "stream_small": lambda: plain(digits_mlp(8, 600), stream=True),
    "eval_history": lambda: plain(digits_mlp(16, 1000), history=True, eval_history=True),
    "eval_history_small": lambda: plain(digits_mlp(6, 500), history=True, eval_history=True),
    "history": lambda: plain(digits_mlp(20, 1000), history=True),
    "history_small": lambda: plain(digits_mlp(8, 600), history=True),
}

AXES: Cases = {
    "warmups": lambda: warmups(digits_mlp(4, 2000), list(range(20, 260, 20))),
    "regularizers": lambda: regularized(digits_mlp(1, 1500), random_cells(256)),
    "train_calls": lambda: calls(digits_mlp(1, 2000), np.geomspace(1e-3, 0.1, 20)),
}

UNSEEN: Cases = {
    "mixer": lambda: plain(classifier(Mixer(32), images(fashion()), 32, 4, 150)),
    "dilated": lambda: plain(classifier(Dilated(32), images(fashion()), 32, 4, 150)),
    "graph": lambda: plain(classifier(Graph(16), images(digits()), 32, 4, 200)),
}

CASES = BASIC | MODELS | ENTRIES | AXES | UNSEEN
GROUPS = {
    "basic": list(BASIC),
    "models": list(MODELS),
    "entries": list(ENTRIES),
    "axes": list(AXES),
    "unseen": list(UNSEEN),
    "quick": [*WORKLOADS, *(name for name in CASES if name.endswith("_small")), "train_calls"],
}


def select(names: Iterable[str]) -> list[str]:
    """The cases with these names or in these groups, or all of them if there are no names."""
    chosen = [case for name in names for case in GROUPS.get(name, [name])]
    if unknown := [name for name in chosen if name not in CASES]:
        raise SystemExit(
            f"No case is named {unknown[0]}. Choose from: {', '.join(GROUPS | CASES)}."
        )
    return list(dict.fromkeys(chosen or CASES))
