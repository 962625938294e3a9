"""Sliding windows over an array's last axes. A tap is one position within the window."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from optax_momentum._programs.arrays import Array, Arrays

Table = np.ndarray
"""Positions along one axis. A negative one is padding."""


class Slide(NamedTuple):
    """A window's way along one axis, whose `size` elements lie `spacing` apart.

    Tap `t` of window `w` is at `t * gap + w * stride - padding`.
    """

    size: int
    taps: int
    windows: int
    stride: int
    padding: int
    gap: int = 1
    spacing: int = 1

    @property
    def positions(self) -> Table:
        """The element that each tap of each window reads."""
        taps, windows = np.ogrid[: self.taps, : self.windows]
        at, rest = np.divmod(taps * self.gap + windows * self.stride - self.padding, self.spacing)
        return np.where((rest == 0) & (at >= 0) & (at < self.size), at, -1)

    def transpose(self) -> "Slide":
        """The way back from the windows to the elements, with the taps in reverse."""
        padding = (self.taps - 1) * self.gap - self.padding
        return Slide(
            self.windows, self.taps, self.size, self.spacing, padding, self.gap, self.stride
        )


def slice_taps(array: Array, slides: Sequence[Slide], outside: float = 0) -> Arrays:
    """For each tap, its element of every window. Slices fuse into whatever reads them."""
    slides = [*(Slide(n, 1, n, 1, 0) for n in array.shape[: array.ndim - len(slides)]), *slides]
    spans, edges = [(s.windows - 1) * s.stride + 1 for s in slides], []
    for s, span in zip(slides, spans, strict=True):
        beyond = (s.taps - 1) * s.gap + span - s.padding - (s.size - 1) * s.spacing - 1
        edges.append((max(0, s.padding), max(0, beyond), s.spacing - 1))
    if np.any(edges):  # Fused into the taps, each would test for the edges anew.
        array = lax.optimization_barrier(lax.pad(array, np.array(outside, array.dtype), edges))
    starts = [np.arange(s.taps) * s.gap + max(0, -s.padding) for s in slides]
    return [
        lax.slice(array, corner, np.add(corner, spans).tolist(), [s.stride for s in slides])
        for corner in itertools.product(*(own.tolist() for own in starts))
    ]


def read(array: Array, tables: Sequence[Table]) -> Array:
    """`array[..., *tables]`, with zeros for padding. It is one kernel, however many the taps."""
    whole, stacked = array.ndim - len(tables), np.stack(tables, -1).astype(np.int32)
    indexed, sizes = tuple(range(whole, array.ndim)), array.shape[whole:]
    if np.array_equal(stacked.reshape(-1, len(sizes)), np.indices(sizes).reshape(len(sizes), -1).T):
        return array.reshape(*array.shape[:whole], *stacked.shape[:-1])
    picked = lax.gather(
        array,
        stacked,
        lax.GatherDimensionNumbers(tuple(range(whole)), indexed, indexed),
        (*array.shape[:whole], *[1] * len(tables)),
        mode="clip",
    )
    if (inside := np.all(stacked >= 0, -1)).all():
        return picked
    return lax.select(lax.broadcast(inside, array.shape[:whole]), picked, lax.full_like(picked, 0))


def cross(tables: Sequence[Table]) -> list[Table]:
    """Tables of (taps, windows) along each axis, as tables of (all taps, *windows)."""
    count = len(tables)
    spread = [
        np.expand_dims(table, [a for a in range(2 * count) if a % count != axis])
        for axis, table in enumerate(tables)
    ]
    return [table.reshape(-1, *table.shape[count:]) for table in np.broadcast_arrays(*spread)]


def live_taps(slides: Sequence[Slide]) -> list[tuple[Table, ...]]:
    """Each window's first tap that is not padding, its second, and so on: numbers, then positions.

    The gradient of a strided window is mostly padding, so these are far fewer than the taps.
    """
    taps, positions = [], []
    for table in (slide.positions for slide in slides):
        taps.append(np.argsort(table < 0, axis=0, kind="stable")[: max(1, *(table >= 0).sum(0))])
        positions.append(np.take_along_axis(table, taps[-1], 0))
    numbers = np.ravel_multi_index(cross(taps), [slide.taps for slide in slides])
    return list(zip(numbers, *cross(positions), strict=True))


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
