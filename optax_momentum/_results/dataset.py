"""The result's dataset, built from arrays over cells and seeds, and the facts in its attributes."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optax_momentum._cells.grid import Cells

if TYPE_CHECKING:
    import xarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Facts:
    """What a dataset's attributes hold. `docs/files.md` says what each means."""

    axes: list[str]
    scores: list[str]
    metric: str
    mode: str
    steps: int
    scored_on: str
    noisy: bool
    optimizer: str
    default_optimizer: bool
    untrained: list[str]
    steps_spent: int
    plan: dict[str, Any]
    device: str
    versions: dict[str, str]
    notes: list[str]
    bad_data: list[str] = dataclasses.field(default_factory=list)
    epochs: float | None = None
    noisy_scores: bool = False
    ignored: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def unit(self) -> str:
        """The name of the curves' dimension."""
        return "step" if self.epochs is None else "epoch"

    @property
    def of_training(self) -> bool:
        """Whether the step is the user's own, so that nothing is known of its optimizer."""
        return not self.optimizer

    @property
    def descends(self) -> bool:
        """Whether the training loss ought to fall. A game's need not, nor a policy gradient's."""
        return not self.of_training or (self.metric, self.mode) == ("loss", "min")

    def to_attrs(self) -> dict[str, Any]:
        """netCDF holds strings and integers as they are; the rest goes as JSON."""
        fields = dataclasses.asdict(self).items()
        return {
            k: v if type(v) in (str, int) and k != "epochs" else json.dumps(v, ensure_ascii=False)
            for k, v in fields
        }

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> "Facts":
        """A field with a default may be absent, as it is from files that are older than it."""
        read: dict[Any, Any] = {str: str, int: int}
        fields = [
            f
            for f in dataclasses.fields(cls)
            if f.name in attrs or f.default is f.default_factory is dataclasses.MISSING
        ]
        return cls(**{f.name: read.get(f.type, json.loads)(attrs[f.name]) for f in fields})


def build_dataset(
    cells: Cells,
    seeds: Sequence[int] | None,
    points: np.ndarray,
    variables: Mapping[str, np.ndarray],
    facts: Facts,
) -> "xarray.Dataset":
    """`variables` have the axes (cell, seed) or (cell, seed, step)."""
    import xarray  # Slow to load, and `train` and `sgd_momentum` do without it.

    coords: dict[str, Any]
    if cells.listed is None:
        dims, coords = list(cells.axes), {n: as_coordinate(axis) for n, axis in cells.axes.items()}
    else:
        dims = ["cell"]
        coords = {
            "cell": np.arange(cells.size),
            **{n: ("cell", as_coordinate(cells.column(n))) for n in cells.axes},
        }
    shape = cells.shape
    if seeds is not None:
        dims, shape, coords["seed"] = [*dims, "seed"], (*shape, len(seeds)), np.array(seeds)
    if len(points):
        coords[facts.unit] = points
    data = {
        name: ([*dims, *[facts.unit][: values.ndim - 2]], values.reshape(*shape, *values.shape[2:]))
        for name, values in variables.items()
    }
    return xarray.Dataset(data, coords, facts.to_attrs())


def as_coordinate(values: np.ndarray) -> Any:
    """Left to itself, pandas would take `["a", None]` for strings, and turn `None` into NaN."""
    import pandas

    return pandas.Index(values, object, tupleize_cols=False) if values.dtype == object else values
