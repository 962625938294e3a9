"""Between the engine's rows and the store's leaves by path."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from optax_momentum._cells.variants import Variant
from optax_momentum._engine.kernel import Rows
from optax_momentum._engine.steps import averaged
from optax_momentum._engine.table import Held, join
from optax_momentum._programs.arrays import Arrays, count_bytes
from optax_momentum._search.sheet import Sheet
from optax_momentum._store.record import Path, Stack
from optax_momentum._training.leaves import Layout

_LARGE_BYTES = 2**23  # States above this stay apart, since joining them would copy them again.


def to_stacks(sheet: Sheet, states: list[Held]) -> list[Stack]:
    """The sheet's runs among `states`, joined by variant and step."""
    groups: dict[tuple[int, int, int], list[Held]] = {}
    for number, held in enumerate(states, 1):
        large = count_bytes(held.rows) > _LARGE_BYTES
        cells = np.append(sheet.cell_of, -1)[np.minimum(held.runs, len(sheet.cell_of))]
        variants = np.where(cells >= 0, sheet.variant[cells], -1)
        for variant in np.unique(variants[variants >= 0]).tolist():
            own = variants == variant
            # A stack with master copies costs a compilation, which is dearer than a copy.
            apart = number * (large and not _has_masters(sheet.variants[variant]))
            groups.setdefault((variant, held.step, apart), []).append(
                held if own.all() else held.take(own)
            )
    return [_to_stack(sheet, sheet.variants[v], join(parts)) for (v, *_), parts in groups.items()]


def to_rows(variant: Variant, leaves: Mapping[Path, np.ndarray], recorded: bool) -> Rows:
    """Raises a `KeyError` for a leaf that is missing, or has another shape or dtype."""
    routine, state = variant.routine, []
    for slot, like in zip(routine.layout.arrays, routine.state, strict=True):
        leaf = leaves.get(slot.path)
        if leaf is None or (leaf.shape[1:], leaf.dtype) != (like.shape, like.dtype):
            raise KeyError(slot.name)
        state.append(leaf)
    count = len(state[0])
    sums = {
        name: leaves.get(("sums", name), np.zeros(count, like.dtype))
        for name, like in (averaged(variant) if recorded else {}).items()
    }
    return Rows(np.zeros(count, np.int32), state, sums)


def kinds(layout: Layout) -> list[str]:
    """The names of the tuples in the optimizer's state, such as `ScaleByAdamState`."""

    def names(tree: Any) -> Iterator[str]:
        if (node := tree.node_data()) and hasattr(node[0], "_fields"):
            yield node[0].__qualname__
        for child in tree.children():
            yield from names(child)

    parts = dict(zip(layout.tree.node_data()[1], layout.tree.children(), strict=True))
    return list(names(parts["opt_state"])) if "opt_state" in parts else []


def _to_stack(sheet: Sheet, variant: Variant, held: Held) -> Stack:
    layout, arrays = _shown(variant, held.rows.state)
    leaves = {slot.path: x for slot, x in zip(layout.arrays, arrays, strict=True)}
    order = np.argsort(sheet.seeds)
    return Stack(
        cells=sheet.cell_of[held.runs],
        seeds=order[np.searchsorted(sheet.seeds, sheet.table.seed[held.runs], sorter=order)],
        step=held.step,
        leaves=leaves | {("sums", name): x for name, x in held.rows.sums.items()},
        keys={slot.path: str(slot.detail) for slot in layout.arrays if slot.detail},
        kinds=kinds(layout),
        layout=layout,
    )


def _has_masters(variant: Variant) -> bool:
    return any(slot.path[0] == "masters" for slot in variant.routine.layout.slots)


def _shown(variant: Variant, state: Arrays) -> tuple[Layout, Arrays]:
    """Stacked states, with the parameters that users get where those are not the ones trained."""
    layout, found = variant.routine.layout, []
    if not _has_masters(variant):
        return layout, state

    def show(arrays: Arrays) -> Arrays:
        tree = layout.join(arrays)
        found.append(whole := Layout.of(tree := tree | variant.staged.show(tree)))
        return [
            x if s.path[0] == "params" else None
            for s, x in zip(whole.arrays, whole.split(tree), strict=True)
        ]

    made = jax.device_get(jax.jit(jax.vmap(show))(state))
    rest = iter(state)
    return found[0], [next(rest) if x is None else x for x in made]
