"""Gives every elementwise loop a broadcast.

Before JAX 0.12, XLA compiles a loop without one in another way, to code that is five times slower.
Adding an update to the parameters is such a loop.
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np

from optax_momentum._programs.arrays import Array
from optax_momentum._programs.program import Body, Var, walk
from optax_momentum._programs.rewrites.axes import ELEMENTWISE

_FEWEST_ELEMENTS = 256  # A shorter loop takes no longer than its launch.


def find_bare(body: Body) -> set[Var]:
    """The values that end such a loop, supposing that XLA fuses what has only one reader."""
    if jax.__version_info__ >= (0, 12):
        return set()
    equations = [e for e in walk(body) if e.name in ELEMENTWISE]
    inside = {var for equation in equations for var in equation.invars}
    readers = collections.Counter(var for e in walk(body) for var in set(e.invars))
    readers.update(var for e in walk(body) for inner in e.bodies for var in inner.outvars)
    spread = {e.outvars[0] for e in walk(body) if e.name == "broadcast_in_dim"}
    bare = set()
    for equation in equations:
        (out,), aval = equation.outvars, equation.outvars[0].aval
        if any(var in spread or var.aval.size < aval.size for var in equation.invars):
            if readers[out] == 1:
                spread.add(out)
        elif (
            out not in inside
            and aval.size >= _FEWEST_ELEMENTS
            and jnp.issubdtype(aval.dtype, jnp.floating)
        ):
            bare.add(out)
    return bare


def with_one(array: Array) -> Array:
    """`array`, exactly. XLA keeps the broadcast of −1, and LLVM then removes it."""
    return jax.lax.mul(jax.lax.neg(array), np.array(-1, array.dtype))
