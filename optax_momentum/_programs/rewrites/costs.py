"""What an order of axes costs XLA on CPU, and so the best way to do a product or a reshape.

An order lists an array's long axes from the slowest in memory to the fastest. Costs are in
nanoseconds on one core with 512-bit vectors, but only their ratios matter.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from optax_momentum._programs.rewrites.axes import Axes, Names, Shape, reshape_groups

_LAUNCH = 200  # Any kernel, however small.
_COPY, _TRANSPOSE = 0.07, 0.2  # An element moved, if the fastest axis stays so and if not.
_MULTIPLY = 0.0105  # A multiply-add in a matrix product.
_PACK, _PACK_ACROSS = 0.02, 0.1  # An element of a right operand, held by rows and by columns.
_LANES = 16  # A product's rows are padded to whole vectors.
_NARROW_ROW = 4  # A row of a product that does not fill two vectors.
_ROW = 0.4  # Starting the innermost loop, for each operation that is fused into it.


def move(shape: Shape, old: Axes, new: Axes) -> float:
    """The cost of a transposition."""
    if old == new:
        return 0
    in_rows = old[-1] == new[-1] and shape[new[-1]] >= _LANES
    return _LAUNCH + math.prod(shape) * (_COPY if in_rows else _TRANSPOSE)


def loop(shape: Shape, cut: Axes, order: Axes) -> float:
    """What short rows cost an elementwise loop. It is not vectorized along an axis that is cut."""
    if not order:
        return 0
    return math.prod(shape) * _ROW / (1 if order[-1] in cut else min(shape[order[-1]], 64))


class Reshape(NamedTuple):
    """The orders just before and after a reshape, such that it moves nothing itself."""

    cost: float
    before: Axes
    after: Axes


def arrange_reshape(old: Shape, new: Shape, given: Axes, wanted: Axes) -> Reshape:
    def follow(side: int, order: Axes) -> Reshape:
        groups = sorted(reshape_groups(old, new), key=lambda g: max(map(order.index, g[side])))
        before, after = (tuple(axis for group in groups for axis in group[s]) for s in (0, 1))
        return Reshape(move(old, given, before) + move(new, after, wanted), before, after)

    return min(follow(0, given), follow(1, wanted))


def arrange_gather(names: Sequence[Names], shape: Shape, given: Axes) -> Axes:
    """The result's order. It is the operand's, with the indices' axes for the last one indexed."""
    _, indices, result = names
    last = max((i for i, axis in enumerate(given) if axis not in result), default=0)
    parts = [given[:last], indices, given[last:]]
    order = [result.index(name) for part in parts for name in part if name in result]
    return tuple(axis for axis in order if shape[axis] != 1)


class Product(NamedTuple):
    """A `dot_general` in a form that XLA gives to its fast kernels.

    The left operand is (batch, rows, summed). The right is (batch, summed, columns), or if `across`
    (batch, columns, summed). The result is (batch, rows, columns). Each part lists names of axes.
    """

    cost: float
    left: int
    across: bool
    batch: Names
    rows: Names
    summed: Names
    columns: Names

    @property
    def parts(self) -> list[list[Names]]:
        """Of the left operand, the right, and the result."""
        right = [self.columns, self.summed] if self.across else [self.summed, self.columns]
        return [
            [self.batch, self.rows, self.summed],
            [self.batch, *right],
            [self.batch, self.rows, self.columns],
        ]


def arrange_product(names: Sequence[Names], shapes: Sequence[Shape], *orders: Axes) -> Product:
    """The cheapest form, given the orders of two operands and the one wanted for the result."""
    held = [[names[i][axis] for axis in order] for i, order in enumerate(orders)]
    sizes = {name: n for i in (0, 1) for name, n in zip(names[i], shapes[i], strict=True)}
    larger = held[math.prod(shapes[1]) > math.prod(shapes[0])]
    batch = [name for name in larger if all(name in order for order in held)]
    summed = [name for name in larger if name not in held[2]]
    free: list[list[Hashable]] = [[x for x in held[i] if x not in held[1 - i]] for i in (0, 1)]

    def form(left: int, across: bool) -> Product:
        product = Product(0, left, across, batch, free[left], summed, free[1 - left])
        b, m, k, n = (math.prod(sizes[name] for name in part) for part in product[3:])
        cost = b * m * k * math.ceil(n / _LANES) * _LANES * _MULTIPLY
        cost += b * k * n * (_PACK_ACROSS if across else _PACK)
        cost += b * m * _NARROW_ROW * (n < 2 * _LANES)
        for i, parts in zip((left, 1 - left, 2), product.parts, strict=True):
            cost += move(shapes[i], orders[i], find(names[i], parts))
        return product._replace(cost=cost)

    return min(form(left, across) for left in (0, 1) for across in (False, True))


def find(names: Names, parts: Sequence[Names]) -> Axes:
    """The order in which an array with these `names` has these `parts`."""
    return tuple(names.index(name) for part in parts for name in part)
