"""Whether a program is another with some of its arguments filled in."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optax_momentum._programs.arrays import Array, Arrays, to_host
from optax_momentum._programs.program import Equation, Program, Var, bind

_TOLERANCE = 2e-3  # Python computes 1 − 0.9999 in 64 bits, and a program in 32.
_ARITHMETIC: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": operator.pow,
    "max": np.maximum,
    "min": np.minimum,
    "select_n": lambda which, *cases: cases[int(which)],
    **{name: getattr(np, name) for name in ("cos", "exp", "log", "sqrt")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


def is_special_case(special: Program, general: Program, values: Mapping[str, Array]) -> bool:
    """Whether both do the same operations with the same numbers, to rounding.

    The first argument of each is a dict of scalars. It is empty for `special`, and `values` here.
    A `False` can be wrong, where equal results are reached in two ways.
    """
    (operations, numbers), (others, theirs) = _outline(special, {}), _outline(general, values)
    return (
        operations == others
        and [x.shape for x in numbers] == [x.shape for x in theirs]
        and all(
            np.allclose(x.astype(complex), y.astype(complex), _TOLERANCE, 0, equal_nan=True)
            if x.size == 1
            else x.tobytes() == y.tobytes()
            for x, y in zip(numbers, theirs, strict=True)
        )
    )


def _outline(program: Program, values: Mapping[str, Array]) -> tuple[list[Any], list[np.ndarray]]:
    """What is left once the arithmetic on known scalars is done, and the known values it reads."""
    known: dict[Var, Array] = {var: value for var, value, _ in program.constants}
    known |= zip(program.body.invars, jax.tree.leaves(values), strict=False)
    operations, read = [], []
    for equation in program.body.equations:
        shapes = [getattr(var.aval, "shape", None) for var in equation.outvars]
        if set(shapes) == {()} and not equation.bodies and known.keys() >= set(equation.invars):
            operands = [known[var] for var in equation.invars]
            known |= zip(equation.outvars, _compute(equation, operands), strict=True)
        elif equation.name != "convert_element_type":
            operations.append((equation.name, shapes))
            read += equation.reads
    read += program.body.outvars
    return operations, [to_host(known[var]) for var in read if var in known]


def _compute(equation: Equation, operands: Arrays) -> Arrays:
    """The commonest operations are left to NumPy, which spares a compilation for each."""
    dtype = equation.outvars[0].aval.dtype
    if equation.name == "convert_element_type":
        return [np.asarray(operands[0]).astype(dtype)]
    if equation.name in _ARITHMETIC:
        with np.errstate(all="ignore"):
            return [np.asarray(_ARITHMETIC[equation.name](*map(np.asarray, operands)), dtype)]
    return bind(equation, operands)
