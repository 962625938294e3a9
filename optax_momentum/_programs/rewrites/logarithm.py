"""`log1p` from `log`. XLA's own is not vectorized, and takes most of a logistic loss's step."""

import jax.numpy as jnp
import numpy as np

from optax_momentum._programs.arrays import Array
from optax_momentum._programs.program import Equation
from optax_momentum._programs.rewrites.splice import Replacement


def choose(equation: Equation) -> Replacement | None:
    if equation.name == "log1p" and equation.outvars[0].aval.dtype == np.float32:
        return _log1p
    return None


def _log1p(x: Array) -> Array:
    """The last factor undoes the rounding of 1 + x, which leaves an error of a few bits."""
    whole = 1 + x
    kept = jnp.maximum(whole, 0) - 1  # The maximum keeps XLA from cancelling the ones.
    return jnp.where((kept == 0) | (x == np.inf), x, jnp.log(whole) * (x / kept))
