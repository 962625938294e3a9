"""Grids as users write them."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np

from optax_momentum._cells.grid import Cells, as_axis, identity, plain

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]


def count_cells(grid: Any) -> int:
    """At most the number of cells, found without reading any value."""
    if not isinstance(grid, Mapping):
        return len(grid) if isinstance(grid, Sized) else 1
    axes = (v for v in grid.values() if isinstance(v, list | tuple | range) or np.shape(v) != ())
    return math.prod(map(len, axes))


def read_grid(grid: Any, default: Callable[[str], Any]) -> Cells:
    """`default` gives the value of an axis for a listed cell that leaves it out."""
    if isinstance(grid, Mapping):
        _check_names(list(grid))
        return Cells({name: _read_axis(name, values) for name, values in grid.items()})
    rows = list(grid) if isinstance(grid, Iterable) else [grid]
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(
            "grid must be a dict of axes, such as {'learning_rate': [0.01, 0.1]}, or a list of "
            "dicts, one a cell."
        )
    names = list(dict.fromkeys(name for row in rows for name in row))
    _check_names(names)
    columns = {}
    for name in names:
        missing = default(name)
        columns[name] = [row.get(name, missing) for row in rows]
        for index, value in enumerate(columns[name]):
            if value is inspect.Parameter.empty:
                raise ValueError(f"grid[{index}] has no {name!r}, as other cells do. Add it.")
    cells = Cells.from_columns(columns)
    first: dict[tuple[int, ...], int] = {}
    for index, codes in enumerate(zip(*map(cells.codes, names), strict=True)):
        if first.setdefault(codes, index) != index:
            raise ValueError(f"grid[{index}] repeats grid[{first[codes]}]. Give each cell once.")
    return cells


def with_axis(cells: Cells, name: str, values: list[str]) -> Cells:
    """Every cell once for each of `values`."""
    axes = {name: np.array(values), **cells.axes}
    if cells.listed is None:
        return Cells(axes)
    listed = {other: np.tile(codes, len(values)) for other, codes in cells.listed.items()}
    return Cells(axes, {name: np.repeat(np.arange(len(values)), cells.size), **listed})


def _check_names(names: list[Any]) -> None:
    if not names:
        raise ValueError("grid is empty. Give it an axis, such as {'learning_rate': [0.01, 0.1]}.")
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(f"An axis name must be a string that is not empty, but is {name!r}.")


def _read_axis(name: str, values: Any) -> np.ndarray:
    if hasattr(values, "rvs"):
        raise TypeError(
            f"The axis {name!r} is a distribution. Draw cells from it with om.sample(space, n)."
        )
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
    axis = as_axis(name, list(values))
    if not axis.size:
        raise ValueError(f"The axis {name!r} is empty. Give it at least one value.")
    seen = set()
    for value in map(plain, axis):
        if identity(value) in seen:
            raise ValueError(f"The axis {name!r} repeats the value {value!r}. Give each once.")
        seen.add(identity(value))
    return axis
