"""The cells of a grid: a product of axes, or a list."""

import collections
import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_momentum._checks import whole_number
from optax_momentum._programs.arrays import digest
from optax_momentum._rule import sgd_momentum

EFFECTIVE = "effective_learning_rate"
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)


def momentum_range(low: float, high: float, n: int) -> np.ndarray:
    """`n` values of γ from `low` to `high` exactly, evenly spaced in log(1 − γ).

    Momentum remembers about 1/(1 − γ) steps, so this spaces the memory evenly on a log scale.

    Examples:
        >>> momentum_range(0, 0.99, 3)
        array([0.  , 0.9 , 0.99])
    """
    n = whole_number("n", n, 1)
    if not -1 <= low <= high < 1:
        raise ValueError(f"momentum_range needs -1 <= low <= high < 1, but got {low} and {high}.")
    if (n == 1) != (low == high):
        raise ValueError(f"n={n} distinct values cannot start at low={low} and end at high={high}.")
    values = 1 - np.geomspace(1 - float(low), 1 - float(high), n)
    values[0], values[-1] = low, high
    return values


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """A product of axes, numbered in row-major order, or a list of cells.

    Attributes:
        axes: Each axis's distinct values.
        listed: For a list, each cell's index into each axis.
    """

    axes: dict[str, np.ndarray]
    listed: dict[str, np.ndarray] | None = None

    @classmethod
    def from_columns(cls, columns: Mapping[str, Sequence[Any]]) -> "Cells":
        axes, listed = {}, {}
        for name, column in columns.items():
            values = [plain(value) for value in column]
            first = {identity(value): row for row, value in reversed(list(enumerate(values)))}
            rows = sorted(first.values())
            code = {identity(values[row]): index for index, row in enumerate(rows)}
            axes[name] = as_axis(name, [column[row] for row in rows])
            listed[name] = np.array([code[identity(value)] for value in values])
        return cls(axes, listed)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.listed is None:
            return tuple(len(axis) for axis in self.axes.values())
        return (len(next(iter(self.listed.values()))),)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def codes(self, name: str, cells: Any = None) -> np.ndarray:
        """The index into an axis of each of `cells`, or of every cell."""
        cells = np.arange(self.size) if cells is None else cells
        if self.listed is not None:
            return self.listed[name][cells]
        position = list(self.axes).index(name)
        return cells // math.prod(self.shape[position + 1 :]) % self.shape[position]

    def column(self, name: str, cells: Any = None) -> np.ndarray:
        """The value on an axis of each of `cells`, or of every cell."""
        return self.axes[name][self.codes(name, cells)]

    def values(self, cell: int) -> dict[str, Any]:
        return {name: plain(self.column(name, cell)) for name in self.axes}

    def momenta(self, cells: Any = None) -> np.ndarray:
        """Each cell's γ: the axis named so, or else the default."""
        if "momentum" in self.axes and is_numeric(self.axes["momentum"]):
            return self.column("momentum", cells).astype(np.float64)
        return np.full(self.size if cells is None else np.shape(cells), default_of("momentum"))

    def argument(self, name: str, cells: Any = None) -> np.ndarray:
        """Like `column`, for an argument of the optimizer."""
        if name in self.axes:
            return self.column(name, cells)
        return self.column(EFFECTIVE, cells) * (1 - self.momenta(cells))

    def argument_names(self, default_optimizer: bool) -> list[str]:
        return ["learning_rate" if default_optimizer and n == EFFECTIVE else n for n in self.axes]

    def arguments(self, cell: int, default_optimizer: bool) -> dict[str, Any]:
        return {n: plain(self.argument(n, cell)) for n in self.argument_names(default_optimizer)}

    def classes(self, names: Sequence[str], cells: np.ndarray) -> list[np.ndarray]:
        """`cells`, split into those that agree on these axes."""
        if not names:
            return [cells]
        codes = np.stack([self.codes(name, cells) for name in names])
        order = np.lexsort(codes[::-1])
        return np.split(cells[order], np.flatnonzero(np.diff(codes[:, order]).any(axis=0)) + 1)


def plain(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python one, and anything else as it is."""
    return (
        value.item()
        if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim
        else value
    )


def label(value: Any) -> Any:
    """`value` if JSON can hold it, or else a name that is the same in every process."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def labels(values: np.ndarray) -> list[Any]:
    """A `label` for each value, numbered where different values have one name, as schedules do."""
    names = {identity(value): label(value) for value in values.tolist()}
    uses = collections.Counter(map(identity, names.values()))
    for number, (key, name) in enumerate(names.items()):
        names[key] = f"{name}#{number}" if uses[identity(name)] > 1 else name
    return [names[identity(value)] for value in values.tolist()]


def is_numeric(axis: np.ndarray) -> bool:
    return axis.dtype.kind in "fiu"


def default_of(name: str, optimizer: Callable[..., Any] = sgd_momentum) -> Any:
    """The optimizer's default for an argument, or `inspect.Parameter.empty`."""
    parameter = inspect.signature(optimizer).parameters.get(name)
    return inspect.Parameter.empty if parameter is None else parameter.default


def identity(value: Any) -> Hashable:
    """Equal for two values of an axis only if they are the same value."""
    if isinstance(value, np.ndarray | jax.Array):
        return digest(value) if value.ndim else identity(plain(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (getattr(value, field.name, None) for field in dataclasses.fields(value))
        return type(value), *map(identity, fields)
    if isinstance(value, list | tuple):
        return type(value), *map(identity, value)
    if isinstance(value, set):
        return frozenset(map(identity, value))
    if isinstance(value, dict):
        return dict, frozenset((key, identity(item)) for key, item in value.items())
    return isinstance(value, bool), value if isinstance(value, Hashable) else (
        "the object",
        id(value),
    )


def as_axis(name: str, given: Sequence[Any]) -> np.ndarray:
    """An array of the narrowest of the kinds bool, integer, float, string and object."""
    if name in ("momentum", "dampening"):
        given = [0 if value is None else value for value in given]
    values = [plain(value) for value in given]
    if any(isinstance(value, float) and math.isnan(value) for value in values):
        raise ValueError(f"The axis {name!r} holds NaN. Remove it.")
    kinds = {type(value) for value in values}
    if str in kinds and kinds & {int, float}:
        for value in values:
            if isinstance(value, str) and _NUMBER.fullmatch(value):
                raise TypeError(
                    f"The axis {name!r} holds the string {value!r} among numbers, as YAML gives "
                    f"for a number with no dot. Write it as {float(value)!r}, or convert it."
                )
    if kinds <= {int, float} or kinds in ({bool}, {str}):
        dtypes = {getattr(value, "dtype", None) for value in given}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        half = dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        return np.array(values, np.float32 if half else None if kinds == {str} else dtype)
    return np.fromiter(values, object, len(values))
