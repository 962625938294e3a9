"""A two-player game, in which negative momentum converges and positive momentum does not.

One player lowers x · y by moving x, and the other raises it by moving y. They take turns, as the
networks of a GAN do, and the only equilibrium is x = y = 0.
"""

import jax
import jax.numpy as jnp
import optax

import optax_momentum as om


def game(learning_rate, momentum):
    tx = om.sgd_momentum(learning_rate, momentum)

    def init(key):
        x, y = jax.random.normal(key, (2, 4))
        return x, y, tx.init(x), tx.init(y)

    def move(loss, params, opt_state):
        updates, opt_state = tx.update(jax.grad(loss)(params), opt_state)
        return optax.apply_updates(params, updates), opt_state

    def step(state, batch, key):
        x, y, x_state, y_state = state
        x, x_state = move(lambda x: x @ y, x, x_state)
        y, y_state = move(lambda y: -x @ y, y, y_state)
        return (x, y, x_state, y_state), {"distance": jnp.sqrt(x @ x + y @ y)}

    return om.Training(init, step)


grid = {"learning_rate": [0.1, 0.3, 1, 3], "momentum": [-0.5, -0.25, 0, 0.25, 0.5]}
result = om.sweep(game, grid, steps=200, metric="distance", mode="min")
print(result)

print("The least distance from the equilibrium, over learning rates:")
for momentum, distance in result.to_dataframe().groupby("momentum")["distance"].min().items():
    print(f"  momentum {momentum:5}: {distance:.2g}")
result.plot_history(cells=[{"momentum": m} for m in grid["momentum"]]).savefig("game.png")
