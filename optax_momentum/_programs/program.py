"""Users' functions as jaxprs, with the arrays that they close over set apart."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from optax_momentum._training.leaves import Arrays, shapes
from optax_momentum._training.problem import PyTree

Binder = Callable[[Any, list[Any]], Any]  # Computes one equation of a jaxpr from its operands.


def bind(equation: Any, operands: list[Any]) -> Any:
    primitive = equation.primitive
    return primitive.bind(*operands, **primitive.get_bind_params(equation.params))


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function that was traced once, and takes what it closed over as its first argument.

    So a frozen backbone is one shared argument, not a constant inside the compiled program.
    """

    jaxpr: Any
    consts: Arrays
    inputs: tuple[PyTree, ...]
    outputs: PyTree

    def __call__(self, consts: Arrays, *args: PyTree, binder: Binder = bind) -> PyTree:
        return self.unflatten(self.replay(consts, jax.tree.leaves(args), binder))

    def replay(self, consts: Arrays, leaves: Arrays, binder: Binder) -> Arrays:
        return _replay(self.jaxpr, consts, leaves, binder)

    def unflatten(self, outputs: Iterable[Any]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.outputs), outputs)

    def spread(self, *flags: PyTree) -> tuple[set[Any], PyTree]:
        """Given a flag for each input leaf: the variables that depend on a flagged one, and a
        flag for each output."""
        pairs = zip(self.jaxpr.invars, jax.tree.leaves(flags), strict=True)
        reached = {var for var, flag in pairs if flag}
        for equation in self.jaxpr.eqns:
            if any(is_among(var, reached) for var in equation.invars):
                reached.update(equation.outvars)
        return reached, self.unflatten(is_among(var, reached) for var in self.jaxpr.outvars)

    def lowered_text(self, platform: str) -> str:
        """The program that this lowers to, without source locations."""
        traced = jax.jit(lambda *args: self(*args), keep_unused=True).trace(
            shapes(self.consts), *self.inputs
        )
        return traced.lower(lowering_platforms=(platform,)).as_text()


def trace(function: Callable[..., Any], *inputs: PyTree) -> Traced:
    # The new wrapper defeats JAX's caches, which go by identity and would miss a changed closure.
    closed, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*inputs)
    return Traced(closed.jaxpr, list(closed.consts), inputs, outputs)


def is_among(var: Any, variables: set[Any]) -> bool:
    return not isinstance(var, Literal) and var in variables


def inner_jaxprs(equation: Any) -> list[Any]:
    """The bodies of a loop, a branch or a call."""
    values = jax.tree.leaves(equation.params)
    return [getattr(value, "jaxpr", value) for value in values if hasattr(value, "eqns")]


def _replay(jaxpr: Any, consts: Sequence[Any], args: Sequence[Any], binder: Binder) -> Arrays:
    """Evaluates `jaxpr`, one equation at a time.

    Calls to `jit` are inlined, since they too can hide arrays that the user closed over.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = [read(var) for var in equation.invars]
        with equation.ctx.manager:
            if primitive.name == "jit":
                out = _replay(params["jaxpr"].jaxpr, params["jaxpr"].consts, operands, binder)
            else:
                out = binder(equation, operands)
        values.update(
            zip(equation.outvars, out if primitive.multiple_results else [out], strict=True)
        )
    return [read(var) for var in jaxpr.outvars]
