"""A Flax ResNet with batch norm, swept over five axes on scikit-learn's handwritten digits.

Runs are measured in epochs, so that every batch size sees the same amount of data.
"""

import flax.linen as nn
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optax_momentum as om

x, y = load_digits(return_X_y=True)
x = x.reshape(-1, 8, 8, 1) / 16
x, x_val, y, y_val = train_test_split(x, y, train_size=384, test_size=192, random_state=0)


class ResNet(nn.Module):
    dropout: float
    width: int = 8
    blocks: int = 1

    @nn.compact
    def __call__(self, x, train):
        def conv(x, strides=1):
            x = nn.Conv(self.width, (3, 3), strides, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.8)(x)

        x = nn.relu(conv(x, strides=2))
        for _ in range(self.blocks):
            x = nn.relu(x + conv(nn.relu(conv(x))))
        x = nn.Dropout(self.dropout, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(10)(x)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def init(key):
    variables = ResNet(dropout=0).init(key, x[:1], train=False)
    return variables["params"], {"batch_stats": variables["batch_stats"]}


def problem(dropout, batch_size):
    model = ResNet(dropout)

    def loss(params, batch, key, state):
        logits, state = model.apply(
            {"params": params, **state}, batch[0], True, rngs=key, mutable="batch_stats"
        )
        return cross_entropy(logits, batch[1]), state

    def evaluate(params, batch, key, state):
        """It returns the loss too, so that no score is computed with dropout on."""
        logits = model.apply({"params": params, **state}, batch[0], train=False)
        accuracy = (logits.argmax(axis=1) == batch[1]).mean()
        return {"loss": cross_entropy(logits, batch[1]), "accuracy": accuracy}

    return om.Problem(
        loss,
        init=init,
        data=(x, y),
        batch_size=batch_size,
        eval_data=(x_val, y_val),
        evaluate=evaluate,
        stochastic=True,
        stateful=True,
    )


def optimizer(learning_rate, momentum, weight_decay, steps):
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 10, steps)
    return optax.chain(optax.add_decayed_weights(weight_decay), om.sgd_momentum(schedule, momentum))


grid = {
    "learning_rate": [0.01, 0.06, 0.4],
    "momentum": [0, 0.9],
    "weight_decay": [1e-4, 1e-2],
    "dropout": [0.1, 0.4],
    "batch_size": [32, 64],
}
result = om.sweep(problem, grid, epochs=4, optimizer=optimizer)
print(result)
result.plot_axes().savefig("flax_resnet.png")
