"""Datasets in netCDF files. `docs/results.md` describes the format."""

import json
import os
import pathlib
import re
import urllib.parse
from typing import TYPE_CHECKING, Any

import numpy as np

from optax_momentum._cells.grid import labels
from optax_momentum._results.dataset import Facts, as_coordinate
from optax_momentum._store.atomic import replacing

if TYPE_CHECKING:
    import xarray

FORMAT = 1
_FORMAT_KEY = "optax_momentum_format"
_AS_JSON = "json_encoded"


def write(dataset: "xarray.Dataset", path: str | os.PathLike[str]) -> None:
    path = pathlib.Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save {path.name}: the folder {path.parent} does not exist."
        )
    stored = dataset.assign_attrs({_FORMAT_KEY: FORMAT})
    for name, axis in dataset.coords.items():
        if axis.dtype == object:  # Such as [None, 1.0], which netCDF has no type for.
            texts = np.array([json.dumps(label) for label in labels(axis.values)])
            stored = stored.assign_coords({name: (axis.dims, texts, {_AS_JSON: 1})})
    encoding: dict[Any, dict[str, Any]] = {
        _escape(name): {"dtype": "S1", "zlib": True} if name == "status" else {"fletcher32": True}
        for name in stored.data_vars
    }
    stored = stored.rename({n: _escape(n) for n in stored.variables if _escape(n) != n})
    # Built in memory, since HDF5 can crash the process when the disk fills under it.
    content = stored.to_netcdf(engine="h5netcdf", encoding=encoding)
    with replacing(path) as draft:
        draft.write_bytes(content)


def read(path: str | os.PathLike[str]) -> "xarray.Dataset":
    import xarray

    path = pathlib.Path(path).expanduser()
    with path.open("rb") as file:
        try:
            stored = xarray.load_dataset(file, engine="h5netcdf", phony_dims="access")
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"{path} is not a whole netCDF file: it is truncated, damaged or of another kind."
            ) from error
    version = stored.attrs.pop(_FORMAT_KEY, None)
    if version is None:
        raise ValueError(f"{path} is a netCDF file, but not one that result.save wrote.")
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this version reads up to {FORMAT}. "
            "Upgrade optax_momentum."
        )
    names = {name: urllib.parse.unquote(str(name)) for name in stored.variables}
    dataset = stored.rename({old: new for old, new in names.items() if old != new}).drop_encoding()
    try:
        facts = Facts.from_attrs(dataset.attrs)
        for name in (*facts.axes, *facts.scores, "status", "steps_run"):
            variable = dataset[name]
            if variable.attrs.get(_AS_JSON):
                values = np.fromiter(map(json.loads, variable.values), object, variable.size)
                dataset[name] = (variable.dims, as_coordinate(values))
            elif variable.dtype.kind not in "biuf":
                dataset[name] = (variable.dims, np.array(variable.values.tolist(), str))
    except KeyError as error:
        raise ValueError(f"{path} has been changed since it was saved: it lacks {error}.") from None
    return dataset.drop_attrs(deep=False).assign_attrs(facts.to_attrs())


def _escape(name: Any) -> str:
    """netCDF reads a slash as a group, and a space as the end of a coordinate's name."""
    return re.sub(r"[%/\s]", lambda match: urllib.parse.quote(match[0], safe=""), name)
