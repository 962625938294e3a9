"""Joining sweeps of one problem into one list of cells."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from optax_momentum._cells.grid import Cells, default_of
from optax_momentum._cells.identity import Identity, conflicts
from optax_momentum._results.dataset import build_dataset
from optax_momentum._results.result import Result
from optax_momentum._results.trials import Trials
from optax_momentum._store.record import Record


def concat(results: Iterable[Result]) -> Result:
    """Joins sweeps of one problem, such as a coarse one and a finer one, into a list of cells.

    A cell that is in several appears once, with its best outcome.

    Examples:
        >>> problem = om.Problem(lambda theta: theta**2, 1.0)
        >>> coarse = om.sweep(problem, {"learning_rate": [0.01, 1], "momentum": 0}, steps=9)
        >>> fine = om.sweep(problem, {"learning_rate": [0.2, 0.4], "momentum": 0}, steps=9)
        >>> om.concat([coarse, fine]).best.hyperparams
        {'learning_rate': 0.4, 'momentum': 0}
    """
    results = [results] if isinstance(results, Result) else list(results)
    if not results or not all(isinstance(result, Result) for result in results):
        raise TypeError("concat needs a list of one or more results from om.sweep or om.load.")
    parts = [result._trials for result in results]
    _check_alike(parts)
    identities = [identity for result in results for identity in _identities(result._record)]
    for one, other in itertools.combinations(identities, 2):
        if changed := conflicts(one, other):
            raise ValueError(
                f"These sweeps are not of one problem: they differ in their {', '.join(changed)}. "
                "To compare optimizers, give one sweep a dict of them."
            )
    if len(identities) < len(results):
        _check_starts(parts)
    every = Cells.from_columns(_columns(parts))
    order = np.argsort(np.concatenate([part.badness for part in parts]), kind="stable")
    codes = np.stack([every.codes(name, order) for name in every.axes], axis=1)
    chosen = np.sort(order[np.unique(codes, axis=0, return_index=True)[1]])
    cells = Cells(every.axes, {name: every.codes(name, chosen) for name in every.axes})
    points = functools.reduce(np.union1d, [part.points for part in parts])
    names = dict.fromkeys(str(name) for part in parts for name in part.dataset.data_vars)
    variables = {name: _joined(parts, name, points)[chosen] for name in names}
    facts = dataclasses.replace(
        parts[0].facts,
        axes=list(cells.axes),
        steps=max(part.facts.steps for part in parts),
        steps_spent=sum(part.facts.steps_spent for part in parts),
        notes=list(dict.fromkeys(note for part in parts for note in part.facts.notes)),
    )
    seeds = parts[0].seeds if any("seed" in part.dataset.dims for part in parts) else None
    record = Record(build_dataset(cells, seeds, points, variables, facts))
    return Result(
        _with_runs(record, [r._record for r in results], chosen),
        results[0]._recipe.value,
        results[0]._like,
    )


def _with_runs(joined: Record, records: list[Record], chosen: np.ndarray) -> Record:
    """`joined` with the kept runs and the identities of the cells that were `chosen`."""
    sizes = [
        record.dataset["status"].size // record.dataset.sizes.get("seed", 1) for record in records
    ]
    firsts, stacks = np.cumsum([0, *sizes]), []
    pairs = list(zip(records, firsts, sizes, strict=False))
    source = np.concatenate(
        [r.arrays.get("run", np.arange(size)) + first for r, first, size in pairs]
    )
    # Each run is now under the first of the chosen cells that share it.
    place = np.full(firsts[-1], -1)
    place[source[chosen][::-1]] = np.arange(len(chosen))[::-1]
    for record, first, _ in pairs:
        for stack in record.stacks:
            if (rows := place[stack.cells + first] >= 0).any():
                leaves = (
                    stack.leaves if rows.all() else {p: x[rows] for p, x in stack.leaves.items()}
                )
                cells, seeds = place[stack.cells + first][rows], stack.seeds[rows]
                stacks.append(dataclasses.replace(stack, cells=cells, seeds=seeds, leaves=leaves))
    notes = {"joined": [identity for record in records for identity in _identities(record)]}
    return Record(joined.dataset, stacks, notes, {"run": place[source[chosen]]})


def _identities(record: Record) -> list[Identity]:
    """None for a file from before there were any."""
    return (
        [record.notes["identity"]] if "identity" in record.notes else record.notes.get("joined", [])
    )


def _check_alike(parts: list[Trials]) -> None:
    def traits(part: Trials) -> dict[str, Any]:
        return {
            "steps": part.facts.epochs or part.facts.steps,
            "unit of length": part.facts.unit,
            "seeds": part.seeds,
            "metric": part.facts.metric,
            "mode": part.facts.mode,
            "scores": part.facts.scores,
            "data that they were scored on": part.facts.scored_on,
            "optimizer": part.facts.optimizer,
        }

    for part in parts[1:]:
        for (name, first), other in zip(
            traits(parts[0]).items(), traits(part).values(), strict=True
        ):
            if first != other:
                raise ValueError(
                    f"Sweeps that differ in {name} cannot be compared, and these have {first!r} "
                    f"and {other!r}. Run them alike."
                )


def _check_starts(parts: list[Trials]) -> None:
    """All that can be compared of a file that holds no identity."""
    recorded = [p for p in parts if "history" in p.dataset and p.points[:1].tolist() == [0]]
    starts = [part["history"][0, 0, 0] for part in recorded]
    starts = [start for start in starts if np.isfinite(start)]
    if starts and not np.allclose(starts, starts[0], rtol=0.02, atol=0):
        raise ValueError(
            f"These sweeps are not of one problem: their losses start at {min(starts):.4g} and "
            f"{max(starts):.4g}."
        )


def _columns(parts: list[Trials]) -> dict[str, list[Any]]:
    """Each cell's values. Where the axes differ, they are the optimizer's arguments."""
    default = parts[0].facts.default_optimizer
    alike = all(set(part.facts.axes) == set(parts[0].facts.axes) for part in parts)
    named = [part.facts.axes if alike else part.cells.argument_names(default) for part in parts]
    columns: dict[str, list[Any]] = {name: [] for names in named for name in names}
    for part, names in zip(parts, named, strict=True):
        for name, column in columns.items():
            if name in names:
                column += list(part.cells.argument(name))
            elif default and default_of(name) is not inspect.Parameter.empty:
                column += [default_of(name)] * part.cells.size
            else:
                raise ValueError(
                    f"Only some of the sweeps have the axis {name!r}. Give it to each, if only "
                    "with one value."
                )
    return columns


def _joined(parts: list[Trials], name: str, points: np.ndarray) -> np.ndarray:
    """A variable of all the parts, with NaN where one did not record it."""
    like = next(part[name] for part in parts if name in part.dataset)
    pieces = []
    for part in parts:
        if name in part.dataset and like.ndim == 2:
            pieces.append(part[name])
            continue
        shape = (part.cells.size, len(part.seeds), len(points))[: like.ndim]
        pieces.append(np.full(shape, np.nan, like.dtype))
        if name in part.dataset:
            pieces[-1][..., np.searchsorted(points, part.points)] = part[name]
    return np.concatenate(pieces)
