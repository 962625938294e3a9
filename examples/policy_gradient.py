"""REINFORCE learns to steer a drifting puck to the origin.

The environments are part of the training state, so each step carries on where the last one ended.
"""

import jax
import jax.numpy as jnp
import optax

import optax_momentum as om

PUCKS, HORIZON, NOISE = 32, 16, 0.5


def reset(key):
    """Each puck's position and speed."""
    return jax.random.normal(key, (PUCKS, 2))


def advance(pucks, push):
    """The pucks a moment later, and their rewards."""
    speed = 0.9 * pucks[:, 1] + 0.3 * jnp.clip(push, -2, 2)
    position = jnp.clip(pucks[:, 0] + 0.3 * speed, -4, 4)
    return jnp.stack([position, speed], axis=1), jnp.exp(-(position**2))


def reinforce(learning_rate, momentum):
    tx = om.sgd_momentum(learning_rate, momentum)

    def init(key):
        weights = jnp.zeros(2)
        return weights, tx.init(weights), reset(key)

    def step(state, batch, key):
        weights, opt_state, pucks = state

        def act(pucks, key):
            noise_key, end_key, reset_key = jax.random.split(key, 3)
            push = pucks @ weights + NOISE * jax.random.normal(noise_key, (PUCKS,))
            after, reward = advance(pucks, push)
            ended = jax.random.bernoulli(end_key, 1 / HORIZON, (PUCKS, 1))
            return jnp.where(ended, reset(reset_key), after), (pucks, push, reward)

        pucks, (seen, pushes, rewards) = jax.lax.scan(act, pucks, jax.random.split(key, HORIZON))
        returns = jax.lax.cumsum(rewards, reverse=True)
        advantages = returns - returns.mean(axis=1, keepdims=True)

        def surrogate(weights):
            return -(jax.scipy.stats.norm.logpdf(pushes, seen @ weights, NOISE) * advantages).mean()

        updates, opt_state = tx.update(jax.grad(surrogate)(weights), opt_state)
        return (optax.apply_updates(weights, updates), opt_state, pucks), {"reward": rewards.mean()}

    def evaluate(state, batch, key):
        """The mean reward without exploration, from a fixed row of starting positions."""
        pucks = jnp.stack([jnp.linspace(-2, 2, PUCKS), jnp.zeros(PUCKS)], axis=1)
        _, rewards = jax.lax.scan(lambda p, _: advance(p, p @ state[0]), pucks, length=HORIZON)
        return {"reward": rewards.mean()}

    return om.Training(init, step, evaluate=evaluate)


grid = {"learning_rate": [0.003, 0.03, 0.3, 3], "momentum": [0, 0.9]}
result = om.sweep(reinforce, grid, steps=150, seeds=3, metric="reward", mode="max")
print(result)
before = result.dataset["start_score"].mean().item()
print(f"The mean reward rose from {before:.2f} to {result.best.scores['reward']:.2f}.")
