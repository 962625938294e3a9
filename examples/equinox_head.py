"""An Equinox head on a frozen backbone. The loss closes over it, so all cells share one copy."""

import equinox as eqx
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optax_momentum as om

x, y = load_digits(return_X_y=True)
x, x_val, y, y_val = train_test_split(x / 16, y, random_state=0)

# Random features stand in for a pretrained network.
backbone = eqx.nn.MLP(64, 128, width_size=512, depth=1, key=jax.random.key(1))


def loss(head, batch):
    logits = jax.vmap(lambda x: head(jax.nn.standardize(backbone(x))))(batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


problem = om.Problem(
    loss,
    init=lambda key: eqx.nn.Linear(128, 10, key=key),
    data=(x, y),
    batch_size=32,
    eval_data=(x_val, y_val),
)
grid = {"learning_rate": np.geomspace(1e-3, 1, 7), "momentum": [0, 0.7, 0.9, 0.97]}
result = om.sweep(problem, grid, steps=300)
print(result)

best = result.best
longer = om.train(problem, om.sgd_momentum(**best.hyperparams), steps=300, start=best)
print(f"A {type(best.params).__name__}: loss {best.loss:.4g}, and {longer.loss:.4g} 300 steps on")
