"""One run's arrays, by path, and the trees that users get from them."""

import functools
from typing import Any

import jax
import numpy as np

from optax_momentum._programs.arrays import PyTree
from optax_momentum._store.record import Path, Stack
from optax_momentum._training.leaves import Layout, as_leaf


class Model:
    """All that is needed to use a run or to carry it on.

    Args:
        like: The user's own trees, by part, for a stack that came from a file.
    """

    def __init__(self, stack: Stack, row: int, like: dict[str, PyTree] | None = None) -> None:
        self.leaves = {path: np.array(x[row]) for path, x in stack.leaves.items()}
        self.kinds, self._keys, self._layout = stack.kinds, stack.keys, stack.layout
        self._like = like or {}

    def has(self, part: str) -> bool:
        return any(path[0] == part for path in self.leaves)

    def part(self, name: str) -> PyTree:
        return self._trees.get(name)

    @functools.cached_property
    def _trees(self) -> dict[str, PyTree]:
        if self._layout is not None:
            return dict(self._layout.join([self.leaves[s.path] for s in self._layout.arrays]))
        leaves = {path: as_leaf(x, self._keys.get(path)) for path, x in self.leaves.items()}
        layout = Layout.of(self._like)
        own = layout.tree.unflatten(
            s.detail if s.dtype is None else leaves[s.path] for s in layout.slots
        )
        return _nested(leaves) | own


def read_like(stacks: list[Stack], like: PyTree) -> dict[str, PyTree]:
    """Which parts `like` stands for: the parameters, a `(params, state)` pair, or a whole state."""
    if not stacks:
        raise ValueError("like is given, but the file holds no run's parameters. Leave it out.")
    stored = stacks[0].leaves
    has_params = any(path[0] in ("params", "masters") for path in stored)
    readings = [{"params" if has_params else "state": like}]
    if has_params and type(like) in (tuple, list) and len(like) == 2:
        readings.append({"params": like[0], "state": like[1]})
    flaws = [[_misfit(stack, reading) for stack in stacks] for reading in readings]
    for reading, found in zip(readings, flaws, strict=True):
        if not all(found):
            return reading
    raise ValueError(f"like is not the tree that was trained: {flaws[0][0]}.")


def fits(stack: Stack, like: dict[str, PyTree]) -> bool:
    return not _misfit(stack, like)


def _misfit(stack: Stack, like: dict[str, PyTree]) -> str:
    layout = Layout.of(like)
    given = {
        slot.path: (slot, x) for slot, x in zip(layout.arrays, layout.split(like), strict=True)
    }
    for path, (slot, array) in given.items():
        if path not in stack.leaves:
            return f"the file has no {slot.name}"
        if (shape := stack.leaves[path].shape[1:]) != array.shape:
            return f"{slot.name} has the shape {shape} in the file, and not {array.shape}"
    extra = [path for path in stack.leaves if path[0] in like and path not in given]
    return f"the file also has {'/'.join(map(str, extra[0]))}" if extra else ""


def _nested(leaves: dict[Path, jax.Array]) -> Any:
    """Dicts by key, or lists where the keys count from 0."""
    if () in leaves:
        return leaves[()]
    groups: dict[str | int, dict[Path, jax.Array]] = {}
    for path, leaf in leaves.items():
        groups.setdefault(path[0], {})[path[1:]] = leaf
    if groups and set(groups) == set(range(len(groups))):
        return [_nested(groups[index]) for index in range(len(groups))]
    return {key: _nested(group) for key, group in groups.items()}
