"""A Flax NNX convolutional network with dropout and batch norm, chosen by validation accuracy."""

import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optax_momentum as om

x, y = load_digits(return_X_y=True)
x, x_val, y, y_val = train_test_split(x.reshape(-1, 8, 8, 1) / 16, y, random_state=0)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 8, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(8 * 8 * 8, 10, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(nnx.relu(self.norm(self.conv(x))))
        return self.head(x.reshape(len(x), -1))


graph = nnx.graphdef(Net(nnx.Rngs(0)))


def split(model):
    """The parameters, and the state: batch statistics and the dropout key."""
    return nnx.split(model, nnx.Param, ...)[1:]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def loss(params, batch, state):
    model = nnx.merge(graph, params, state)
    return cross_entropy(model(batch[0]), batch[1]), split(model)[1]


def evaluate(params, batch, state):
    model = nnx.merge(graph, params, state)
    model.eval()
    logits = model(batch[0])
    return {
        "loss": cross_entropy(logits, batch[1]),
        "accuracy": (logits.argmax(1) == batch[1]).mean(),
    }


def optimizer(learning_rate, momentum, weight_decay, steps):
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 10, steps)
    return optax.chain(optax.add_decayed_weights(weight_decay), om.sgd_momentum(schedule, momentum))


problem = om.Problem(
    loss,
    init=lambda key: split(Net(nnx.Rngs(key))),
    data=(x, y),
    batch_size=32,
    eval_data=(x_val, y_val),
    evaluate=evaluate,
    stateful=True,
)
grid = {"learning_rate": [0.01, 0.05, 0.25], "momentum": [0, 0.9], "weight_decay": [0, 1e-3]}
result = om.sweep(problem, grid, steps=150, optimizer=optimizer, metric="accuracy", mode="max")
print(result)

model = nnx.merge(graph, result.best.params, result.best.state)
model.eval()
print(f"The winner, rebuilt: accuracy {(model(x_val).argmax(1) == y_val).mean():.4g}")
