"""Problems with weights of many kinds. As a script, it scores the saved winner of each."""

import json
import pathlib
import sys

import equinox
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

import optax_momentum as om

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(6, 2)
DENSE = flax.linen.Dense(1)


def error(outputs):
    return jnp.mean(jnp.abs(outputs - 1) ** 2).astype(jnp.float32)


def keyed(p):
    return error(
        jnp.where(p["mask"], p["w"], 0) + jax.random.key_data(p["key"])[1] / 8 + p["none"].sum()
    )


def filled(init):
    """A model with made-up weights, since drawing random ones takes long to compile."""

    def fill(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return np.linspace(0.1, 0.5, leaf.size, dtype=leaf.dtype).reshape(leaf.shape)

    return jax.tree.map(fill, equinox.filter_eval_shape(lambda: init(jax.random.key(0))))


def problems():
    """By name: the loss, the start, and whether the loss needs the start's own types."""
    extras = {"key": jax.random.key(3, impl="rbg"), "mask": np.array([True, False])}
    return {
        "plain": (lambda p: error(X @ p["a"][0] + p["a"][1]), {"a": (np.ones(2), 0.5)}, False),
        "bfloat16": (lambda w: error(w.astype("f4")), np.zeros(3, jnp.bfloat16), False),
        "complex": (lambda w: error(w * 1j), np.zeros(3, np.complex64), False),
        "keys": (keyed, {"w": np.ones(2), "none": np.zeros((0, 2)), **extras}, False),
        "flax": (lambda p: error(DENSE.apply(p, X)), filled(lambda key: DENSE.init(key, X)), False),
        "equinox": (
            lambda model: error(jax.vmap(model)(X)),
            filled(lambda key: equinox.nn.MLP(2, 1, 3, 1, key=key)),
            True,
        ),
    }


def dtypes(params):
    return [str(leaf.dtype) for leaf in jax.tree.leaves(params) if hasattr(leaf, "dtype")]


if __name__ == "__main__":
    found = {}
    for name, (loss, start, typed) in problems().items():
        path = pathlib.Path(sys.argv[1], f"{name}.nc")
        own = om.load(path, like=start).best.params
        assert jax.tree.structure(own) == jax.tree.structure(start)
        params = own if typed else om.load(path).best.params
        found[name] = [float(equinox.filter_jit(loss)(params)), dtypes(params)]
    print(json.dumps(found))
