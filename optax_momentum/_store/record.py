"""All that a result holds, as plain data: the one schema of result files and checkpoints."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray

Path = tuple[str | int, ...]
"""Where a leaf is, as the keys and indices of nested dicts and lists."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stack:
    """The states of some runs that have reached one step, stacked along a leading axis.

    Attributes:
        cells, seeds: Each run's place among the dataset's cells, in row-major order, and seeds.
        leaves: By path. A path begins with `"params"`, `"state"` or `"opt_state"`, or with a part
            that only serves to carry the run on, such as `"masters"` or `"sums"`.
        keys: For each leaf that is a PRNG key, held as its integers, its implementation.
        kinds: The names of the classes in the optimizer's state, which say what its leaves mean.
        layout: What it takes to rebuild the user's own types. It is not stored.
    """

    cells: np.ndarray
    seeds: np.ndarray
    step: int
    leaves: dict[Path, np.ndarray]
    keys: dict[Path, str] = dataclasses.field(default_factory=dict)
    kinds: list[str] = dataclasses.field(default_factory=list)
    layout: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """A sweep so far.

    Attributes:
        dataset: Its scores, statuses and curves. The attributes are strings and integers.
        stacks: The runs that were kept, and those that are under way.
        notes: What it takes to carry the sweep on, as far as JSON can hold it.
        arrays: The rest of that.
        parts: Further records that belong with it, by name.
    """

    dataset: "xarray.Dataset"
    stacks: list[Stack] = dataclasses.field(default_factory=list)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    parts: dict[str, "Record"] = dataclasses.field(default_factory=dict)
