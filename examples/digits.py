"""Sweeps momentum and learning rate for a small network on scikit-learn's handwritten digits."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optax_momentum as om

x, y = load_digits(return_X_y=True)
x, x_val, y, y_val = train_test_split(x / 16, y, test_size=0.2, random_state=0)


def init(key):
    first, second = jax.random.split(key)
    weights = jax.nn.initializers.lecun_normal()
    return [(weights(first, (64, 32)), np.zeros(32)), (weights(second, (32, 10)), np.zeros(10))]


def logits(params, x):
    (w1, b1), (w2, b2) = params
    return jax.nn.relu(x @ w1 + b1) @ w2 + b2


def loss(params, batch):
    x, y = batch
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()


def evaluate(params, batch):
    x, y = batch
    return {"accuracy": (logits(params, x).argmax(axis=1) == y).mean()}


problem = om.Problem(
    loss, init=init, data=(x, y), batch_size=32, eval_data=(x_val, y_val), evaluate=evaluate
)
grid = {"learning_rate": np.geomspace(1e-3, 3, 24), "momentum": om.momentum_range(0, 0.99, 16)}
result = om.sweep(problem, grid, steps=1000, seeds=3)
print(result)
result.plot().savefig("digits.png")
print("Wrote digits.png")
