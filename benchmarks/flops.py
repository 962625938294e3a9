"""How much arithmetic a case needs, and how fast the machine can do it."""

import math
from typing import Any

import jax
import numpy as np
from case import Case
from harness import timed
from jax.extend import core
from jax.interpreters import partial_eval


def product_rate(size: int = 3072) -> float:
    """The flops a second of one large float32 matrix product, at its best."""
    x = jax.device_put(np.random.default_rng(0).random((size, size), np.float32))
    return 2 * size**3 / min(timed(lambda: (x @ x).block_until_ready())[0] for _ in range(5))


def of_case(case: Case) -> float:
    """The flops in the products and convolutions of every run's plain gradient steps."""
    cell = {name: values[0] for name, values in case.cells.items()}
    batch = jax.tree.map(lambda x: x[: case.batch_size], case.data)

    def start() -> Any:
        params = case.params(jax.random.key(0)) if callable(case.params) else case.params
        return case.recipe.init(cell, params)

    step = jax.make_jaxpr(lambda *args: case.recipe.step(*args)[0])
    jaxpr = step(cell, jax.eval_shape(start), batch).jaxpr
    needed, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return _count(needed) * case.steps * case.size * (case.seeds or 1)


def _count(jaxpr: core.Jaxpr) -> float:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(eqn: core.JaxprEqn) -> float:
    name, params = eqn.primitive.name, eqn.params
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        terms = math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
    elif name == "conv_general_dilated":
        kernel, outputs = eqn.invars[1].aval, params["dimension_numbers"].rhs_spec[0]
        # The zeros that a strided convolution's gradient puts between its inputs are not work.
        terms = kernel.size / kernel.shape[outputs] / math.prod(params["lhs_dilation"])
    else:
        bodies = [getattr(x, "jaxpr", x) for x in jax.tree.leaves(params) if hasattr(x, "eqns")]
        return params.get("length", 1) * sum(map(_count, bodies))
    return 2 * terms * eqn.outvars[0].aval.size
