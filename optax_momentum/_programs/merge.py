"""Programs that differ only in their constants, as one that takes those as arguments."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_momentum._programs.arrays import (
    Array,
    Arrays,
    PyTree,
    address,
    count_bytes,
    digest,
    is_key,
    is_subtype,
    shapes,
)
from optax_momentum._programs.program import Program, Var, trace, walk
from optax_momentum._programs.skeleton import skeleton

_MOST_OWN_BYTES = 4096  # A larger constant would cost each run a copy.


class Merged(NamedTuple):
    """One program that stands for several.

    Attributes:
        program: It takes `shared`, one program's row of `own`, and then that program's arguments.
        shared: The constants that all have in common.
        own: The constants that differ, each stacked over the programs.
        key: Equal for two merged programs only if they compute the same from the same arguments.
    """

    program: Program
    shared: Arrays
    own: Arrays
    key: Hashable


def kind(program: Program, digests: Callable[[PyTree], str]) -> Hashable:
    """Equal for programs that can be merged."""
    large = [c.value for c in program.constants if not _can_differ(c.var, c.value)]
    return skeleton(program), digests(large)


def merge(programs: Sequence[Program], kinds: Sequence[Hashable]) -> Merged:
    """Merges programs of the same inputs and outputs, given the `kind` of each."""
    if len(set(kinds)) > 1:
        return _switch(programs, kinds)
    first, tunable = programs[0], _tunable(programs[0])
    arguments: dict[Hashable, tuple[Var, Array, bool]] = {}
    constants, baked = [], []
    uses: list[Any] = []
    for index, constant in enumerate(first.constants):
        var, value, part = constant
        name: Hashable
        if _can_differ(var, value):
            column = np.array([p.constants[index].value for p in programs], var.aval.dtype)
            rows = {row.tobytes() for row in column}
            if (same := len(rows) == 1) and not (var.aval.shape or var in tunable):
                constants.append(constant)
                uses.append(None)
                baked.append(column[0])
                continue
            # An optimizer repeats its rate for each leaf, and one argument serves them all.
            name = (part, column.dtype, column.shape, column.tobytes())
            value = column[0] if same else column
        else:
            name, same = address(value), True
        argument = arguments.setdefault(name, (Var(var.aval), value, same))[0]
        constants.append(constant._replace(value=argument))
        uses.append(argument)
    shared, own = ([a for a in arguments.values() if a[2] == same] for same in (True, False))
    invars = [var for var, _, _ in shared + own]
    program = dataclasses.replace(
        first,
        body=first.body._replace(invars=invars + first.body.invars),
        constants=constants,
        inputs=(*(shapes([a[0].aval for a in group]) for group in (shared, own)), *first.inputs),
        parts={},
    )
    numbers = {var: number for number, var in enumerate(invars)}
    key = (skeleton(first), tuple(map(numbers.get, uses)), len(shared), digest(baked))
    return Merged(program, [a[1] for a in shared], [a[1] for a in own], key)


def _can_differ(var: Var, value: Array) -> bool:
    return not is_key(value) and count_bytes(var.aval) <= _MOST_OWN_BYTES


def _tunable(program: Program) -> set[Var]:
    """The scalars that become arguments even where all agree, so that the next value is free.

    Those are the numbers that could be a rate or a schedule's length. XLA makes good use of the
    rest: zeros, infinities, exponents and the integers that index arrays.
    """
    structural: set[Var] = set()
    for equation in walk(program.body):
        if any(getattr(var.aval, "shape", ()) for var in equation.outvars):
            structural.update(
                var
                for place, var in enumerate(equation.invars)
                if (equation.name, place) == ("pow", 1) or not _is_float(var)
            )

    def could_be_tuned(var: Var, value: Array) -> bool:
        if var.aval.shape or is_key(value) or var in structural:
            return False
        return bool(np.isfinite(size := abs(complex(value))) and size > (not _is_float(var)))

    return {var for var, value, _ in program.constants if could_be_tuned(var, value)}


def _is_float(var: Var) -> bool:
    return hasattr(var.aval, "dtype") and is_subtype(var.aval.dtype, jnp.inexact)


def _switch(programs: Sequence[Program], kinds: Sequence[Hashable]) -> Merged:
    """Programs of several kinds as the branches of one, which is slow but always possible."""

    def choose(index: Array, *args: PyTree) -> PyTree:
        return jax.lax.switch(index, [p.__call__ for p in programs], *args)

    chooser = trace(choose, shapes(np.int32(0)), *programs[0].inputs)
    program, shared, _, key = merge([chooser], [kind(chooser, digest)])
    constants, _, index, *rest = program.inputs
    program = dataclasses.replace(program, inputs=(constants, [index], *rest))
    return Merged(program, shared, [np.arange(len(kinds), dtype=np.int32)], key)
