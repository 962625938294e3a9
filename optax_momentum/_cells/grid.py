"""The cells of a grid, read from what users write and grouped by the program that they need."""

import collections
import dataclasses
import difflib
import inspect
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_momentum._rule import sgd_momentum
from optax_momentum._training.optimizer import Factory, check_transformation
from optax_momentum._training.problem import whole_number

EFFECTIVE = "effective_learning_rate"
RESERVED = (
    "cell",
    "seed",
    "step",
    "loss",
    "status",
    "steps_run",
    "history",
    "last_score",
    "start_score",
)
_ALWAYS_TRACED = ("learning_rate", "momentum", "dampening", EFFECTIVE)
_ALIASES = {
    **dict.fromkeys(("lr", "eta", "η", "alpha", "step_size"), "learning_rate"),
    **dict.fromkeys(("gamma", "γ", "beta", "mu"), "momentum"),
}


def momentum_range(low: float, high: float, n: int) -> np.ndarray:
    """`n` values of γ from `low` to `high` exactly, evenly spaced in log(1 − γ).

    Momentum remembers about 1/(1 − γ) steps, so this spaces the memory evenly on a log scale.

    Example:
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


class Group(NamedTuple):
    """The cells that share their static values, and so one compiled program."""

    cells: np.ndarray
    static: dict[str, Any]
    traced: tuple[str, ...]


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
            first = {_identity(value): row for row, value in reversed(list(enumerate(values)))}
            rows = sorted(first.values())
            code = {_identity(values[row]): index for index, row in enumerate(rows)}
            axes[name] = _as_axis(name, [column[row] for row in rows])
            listed[name] = np.array([code[_identity(value)] for value in values])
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

    def groups(self, default_optimizer: bool) -> list[Group]:
        names = dict(zip(self.argument_names(default_optimizer), self.axes.values(), strict=True))
        static = [
            name
            for name, axis in names.items()
            if not (axis.dtype.kind == "f" or (name in _ALWAYS_TRACED and is_numeric(axis)))
        ]
        label = np.zeros(self.size, np.int64)
        for name in static:
            label = label * len(self.axes[name]) + self.codes(name)
        order = np.argsort(label, kind="stable")
        groups = []
        for cells in np.split(order, np.flatnonzero(np.diff(label[order])) + 1):
            values = {name: plain(self.column(name, cells[0])) for name in static}
            if "dampening" in names and not self.column("dampening", cells).any():
                values.setdefault("dampening", 0)  # Only a plain 0 suits every convention.
            groups.append(Group(cells, values, tuple(n for n in names if n not in values)))
        return groups


def read_grid(grid: Any, optimizer: Factory) -> Cells:
    """The cells of `grid`, with every name and value checked against `optimizer`."""
    if not callable(optimizer):
        raise TypeError(
            "optimizer must be a function from a cell's values to an Optax transformation, such "
            f"as om.sgd_momentum itself, but is a {type(optimizer).__name__}."
        )
    default = optimizer is sgd_momentum
    if isinstance(grid, Mapping):
        _check_names(list(grid), optimizer)
        cells = Cells({name: _read_axis(name, values) for name, values in grid.items()})
    else:
        cells = _read_list(grid, optimizer)
    if default and EFFECTIVE in cells.axes:
        if not is_numeric(cells.axes[EFFECTIVE]) or not is_numeric(
            cells.axes.get("momentum", np.zeros(1))
        ):
            raise TypeError(f"The axes {EFFECTIVE!r} and 'momentum' must hold numbers.")
        if np.any(cells.axes.get("momentum", 0) == 1):
            raise ValueError(f"{EFFECTIVE} is η/(1 − γ), so momentum must be below 1.")
    # Once they are traced, the optimizer cannot check values. So it sees each one now.
    for cell in _one_cell_for_each_value(cells):
        try:
            tx = optimizer(**cells.arguments(cell, default))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"The grid's cell {cells.values(cell)} was refused: {error}") from error
        check_transformation("What optimizer returns", tx)
    return cells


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
    names = {_identity(value): label(value) for value in values.tolist()}
    uses = collections.Counter(map(_identity, names.values()))
    for number, (key, name) in enumerate(names.items()):
        names[key] = f"{name}#{number}" if uses[_identity(name)] > 1 else name
    return [names[_identity(value)] for value in values.tolist()]


def is_numeric(axis: np.ndarray) -> bool:
    return axis.dtype.kind in "fiu"


def default_of(name: str, optimizer: Factory = sgd_momentum) -> Any:
    """The optimizer's default for an argument, or `inspect.Parameter.empty`."""
    parameter = inspect.signature(optimizer).parameters.get(name)
    return inspect.Parameter.empty if parameter is None else parameter.default


def _identity(value: Any) -> Hashable:
    return (isinstance(value, bool), value if isinstance(value, Hashable) else repr(value))


def _as_axis(name: str, given: Sequence[Any]) -> np.ndarray:
    """An array of the narrowest of the kinds bool, integer, float, string and object."""
    if name in ("momentum", "dampening"):
        given = [0 if value is None else value for value in given]
    values = [plain(value) for value in given]
    if any(isinstance(value, float) and math.isnan(value) for value in values):
        raise ValueError(f"The axis {name!r} holds NaN. Remove it.")
    kinds = {type(value) for value in values}
    if kinds <= {int, float} or kinds in ({bool}, {str}):
        dtypes = {getattr(value, "dtype", None) for value in given}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        half = dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        return np.array(values, np.float32 if half else None if kinds == {str} else dtype)
    return np.fromiter(values, object, len(values))


def _read_axis(name: str, values: Any) -> np.ndarray:
    if hasattr(values, "__array__") and not isinstance(values, type):
        values = np.asarray(values)
        if values.ndim > 1:
            raise ValueError(
                f"The axis {name!r} must be one-dimensional, but has shape {values.shape}. "
                "Give each value once: sweep forms the product itself."
            )
        values = values.reshape(-1)
    elif isinstance(values, set | frozenset):
        values = sorted(values)
    elif isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        values = [values]
    axis = _as_axis(name, list(values))
    if not axis.size:
        raise ValueError(f"The axis {name!r} is empty. Give it at least one value.")
    seen = set()
    for value in map(plain, axis):
        if _identity(value) in seen:
            raise ValueError(f"The axis {name!r} repeats the value {value!r}. Give each once.")
        seen.add(_identity(value))
    return axis


def _read_list(grid: Any, optimizer: Factory) -> Cells:
    rows = list(grid) if isinstance(grid, Iterable) else [grid]
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(
            "grid must be a dict of axes, such as {'learning_rate': [0.01, 0.1]}, or a list of "
            "dicts, one a cell."
        )
    names = list(dict.fromkeys(name for row in rows for name in row))
    _check_names(names, optimizer)
    columns = {}
    for name in names:
        default = default_of(name, optimizer)
        columns[name] = [row.get(name, default) for row in rows]
        for index, value in enumerate(columns[name]):
            if value is inspect.Parameter.empty:
                raise ValueError(f"grid[{index}] has no {name!r}, as other cells do. Add it.")
    cells = Cells.from_columns(columns)
    first: dict[tuple[int, ...], int] = {}
    for index, codes in enumerate(zip(*map(cells.codes, names), strict=True)):
        if first.setdefault(codes, index) != index:
            raise ValueError(f"grid[{index}] repeats grid[{first[codes]}]. Give each cell once.")
    return cells


def _check_names(names: list[Any], optimizer: Factory) -> None:
    if not names:
        raise ValueError("grid is empty. Give it an axis, such as {'learning_rate': [0.01, 0.1]}.")
    signature = inspect.signature(optimizer)
    known = [p.name for p in signature.parameters.values() if p.kind is not p.VAR_POSITIONAL]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    if optimizer is sgd_momentum and EFFECTIVE in names:
        if "learning_rate" in names:
            raise ValueError(f"Give one of the axes 'learning_rate' and {EFFECTIVE!r}, not both.")
        names = ["learning_rate" if name == EFFECTIVE else name for name in names]
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(f"An axis name must be a string that is not empty, but is {name!r}.")
        if name in RESERVED:
            fix = "Pass seeds= to sweep instead." if name == "seed" else "Rename it."
            raise ValueError(f"The axis name {name!r} is reserved for the result. {fix}")
        if name not in known and not takes_any:
            close = difflib.get_close_matches(_ALIASES.get(name, name), known, 1)
            raise ValueError(
                f"The axis {name!r} is not an argument of the optimizer, which takes "
                f"{', '.join(known)}. "
                + (f"Did you mean {close[0]!r}?" if close else "Pass an optimizer= that takes it.")
            )
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise ValueError(f"grid does not suit the optimizer: {error}. Add that axis.") from None


def _one_cell_for_each_value(cells: Cells) -> list[int]:
    chosen: set[int] = set()
    for position, name in enumerate(cells.axes):
        if cells.listed is None:
            stride = math.prod(cells.shape[position + 1 :])
            chosen.update(range(0, stride * cells.shape[position], stride))
        else:
            chosen.update(np.unique(cells.codes(name), return_index=True)[1].tolist())
    return sorted(chosen)
