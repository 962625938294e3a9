"""The sweeps behind the archives in this folder, which release 0.2.0 wrote.

To add an archive, run this script with that release and the wanted version of JAX.
"""

import itertools
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_momentum as om

X = (np.arange(40, dtype=np.float32).reshape(20, 2) - 20) / 16
TABLE = np.arange(10_000, dtype=np.float32) / 8192
MIXED = {
    "b": np.zeros((), jnp.bfloat16),
    "mask": np.array([True, False]),
    "w": np.ones(2, np.float32),
}


def pruned(scale=1.0, data=X, **options):
    """It has a state, two seeds, minibatches, and runs that diverge or are pruned."""

    def loss(w, batch, state):
        key, use = jax.random.split(state)
        noise = 0.1 * jax.random.normal(use)
        return jnp.mean((batch @ w - scale - batch[:, 0] + noise) ** 2), key

    start = (np.ones(2), jax.random.key(0))
    problem = om.Problem(loss, start, data=data, batch_size=4, stateful=True)
    arguments = {
        "grid": {"learning_rate": [0.0001, 0.001, 0.01, 1e5], "momentum": [0, 0.5, 0.9]},
        "steps": 200,
        "seeds": 2,
        "history": 5,
        "eval_history": True,
        "prune": True,
        "plan": om.Plan(tile=2),
    }
    return om.sweep(problem, **arguments | options)


def streamed(on_batch=lambda step: 0, **options):
    """It has a stream, dropout, half precision, a leaf that is not trained, and two optimizers."""

    def data(seed):
        return (X[(seed + step) % 5 :: 5] + on_batch(step) for step in itertools.count())

    def loss(p, batch, key):
        kept = batch * jax.random.bernoulli(key, 0.9, batch.shape).astype("f4")
        return jnp.mean((kept @ jnp.where(p["mask"], p["w"], 0) + p["b"].astype("f4") - 1) ** 2)

    def evaluate(p, batch, key):
        return {"size": jnp.abs(p["w"]).sum()}

    def optimizer(learning_rate, kind):
        return {"adam": optax.adam, "sgd": optax.sgd}[kind](learning_rate)

    problem = om.Problem(loss, MIXED, data=data, eval_data=X, evaluate=evaluate, stochastic=True)
    grid = {"learning_rate": [0.001, 0.003], "kind": ["adam", "sgd"]}
    arguments = {"steps": 60, "optimizer": optimizer, "history": 4, "keep": "all"}
    return om.sweep(problem, grid, **arguments | options)


def hidden(table=TABLE, **options):
    """Its loss has a large constant inside a `jit` inside a `scan`."""

    def loss(p):
        inner = jax.jit(lambda x: jnp.mean((x - table) ** 2))
        return jax.lax.scan(lambda total, _: (total + inner(p["w"]), None), 0.0, length=2)[0]

    grid = {"learning_rate": [0.01, 0.1], "momentum": [0, 0.5]}
    return om.sweep(om.Problem(loss, {"w": 3.0}), grid, **{"steps": 10} | options)


def die_at(last):
    def on_batch(step):
        if step == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    return on_batch


def main():
    with tempfile.TemporaryDirectory() as name:
        root = pathlib.Path(name)
        hidden(checkpoint=root / "hidden").save(root / "result.nc")
        hidden(checkpoint=root / "hidden_without_history", history=0)
        subprocess.run([sys.executable, __file__, "streamed", root / "streamed"])
        with subprocess.Popen([sys.executable, __file__, "pruned", root / "pruned"]) as child:
            while not list(root.glob("pruned/snapshot-*-[6-9]0")) and child.poll() is None:
                time.sleep(0.002)
            child.kill()
        assert child.returncode == -signal.SIGKILL
        for receipt in root.rglob("commit_success.txt"):  # Orbax notes the absolute path in it.
            receipt.write_text(receipt.read_text().replace(name, ""))
        shutil.make_archive(pathlib.Path(__file__).parent / f"jax-{jax.__version__}", "zip", root)


if __name__ == "__main__":
    if sys.argv[1:2] == ["streamed"]:
        streamed(die_at(25), checkpoint=sys.argv[2], checkpoint_every=0)
    elif sys.argv[1:2] == ["pruned"]:
        pruned(checkpoint=sys.argv[2], checkpoint_every=0)
    else:
        main()
