"""Between users' pytrees and the flat lists of plain arrays that the driver moves about."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_momentum._rule import working_dtype
from optax_momentum._training.problem import PyTree

Arrays = list[Any]


class _Slot(NamedTuple):
    name: str
    role: Literal["trained", "array", "key", "static"]
    detail: Any  # The dtype, the key's implementation, or the static value itself.


@dataclasses.dataclass(frozen=True)
class Layout:
    """All of a pytree but its arrays.

    Trained leaves are held as master copies of at least float32, and PRNG keys as their integers.
    """

    tree: Any
    slots: tuple[_Slot, ...]

    @classmethod
    def of(cls, tree: PyTree, *, trained: bool = False) -> "Layout":
        """With `trained`, `tree` holds parameters, among which a Python integer is a setting."""
        slots = []
        nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda x: _is_equinox(x) or _is_vector(x))
        for path, node in nodes:
            # Equinox keeps settings, such as a dropout rate, as Python numbers among its leaves.
            numbers = () if _is_equinox(node) else (float, complex) + (int, bool) * (not trained)
            node = [float(x) for x in node] if trained and _is_vector(node) else node
            for rest, leaf in jax.tree.leaves_with_path(node):
                name = jax.tree_util.keystr(path + rest)
                if type(leaf) not in numbers and not is_array(leaf):
                    slots.append(_Slot(name, "static", leaf))
                elif is_key(leaf):
                    slots.append(_Slot(name, "key", jax.random.key_impl(leaf)))
                else:
                    dtype = jnp.result_type(leaf)
                    learns = trained and jnp.issubdtype(dtype, jnp.inexact)
                    slots.append(_Slot(name, "trained" if learns else "array", dtype))
        return cls(jax.tree.structure(tree), tuple(slots))

    def split(self, tree: PyTree) -> tuple[Arrays, Arrays]:
        """The trained arrays of `tree`, and its other arrays."""
        trained, others = [], []
        for slot, leaf in zip(self.slots, self.tree.flatten_up_to(tree), strict=True):
            if slot.role == "trained":
                trained.append(_astype(leaf, working_dtype(slot.detail)))
            elif slot.role == "array":
                others.append(_astype(leaf, slot.detail))
            elif slot.role == "key":
                others.append(jax.random.key_data(leaf))
        return trained, others

    def join(self, trained: Sequence[Any], others: Sequence[Any]) -> PyTree:
        """The inverse of `split`, in the dtypes that the user gave."""
        masters, rest = iter(trained), iter(others)

        def leaf(slot: _Slot) -> Any:
            if slot.role == "static":
                return slot.detail
            if slot.role == "key":
                return jax.random.wrap_key_data(next(rest), impl=slot.detail)
            return jnp.asarray(
                _astype(next(masters if slot.role == "trained" else rest), slot.detail)
            )

        return self.tree.unflatten(map(leaf, self.slots))

    def trainable(self, arrays: Sequence[Any]) -> PyTree:
        """The tree as an optimizer sees it: `arrays`, and `None` for what is not trained."""
        source = iter(arrays)
        return self.tree.unflatten(
            next(source) if s.role == "trained" else None for s in self.slots
        )

    @property
    def integers(self) -> list[str]:
        """The leaves that pass through although they are numbers, and so could surprise."""
        return [
            slot.name
            for slot in self.slots
            if type(slot.detail) is int or (slot.role == "array" and slot.detail.kind == "i")
        ]


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OUS"
    )


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def shapes(tree: PyTree, leading: tuple[int, ...] = (), sharding: Any = None) -> PyTree:
    """`tree` without its values, as JAX would see it, with `leading` axes added."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (*leading, *x.shape),
            jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True),
            sharding=sharding,
        ),
        tree,
    )


def signature(tree: PyTree) -> Any:
    """What a compiled program's arguments must have in common. It can be hashed."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((x.shape, x.dtype) for x in leaves)


def count_bytes(tree: PyTree) -> int:
    return sum(int(x.size) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _is_equinox(node: Any) -> bool:
    return any(c.__module__.partition(".")[0] == "equinox" for c in type(node).__mro__)


def _is_vector(node: Any) -> bool:
    """Whether `node` is like `(-1.2, 1)`, where the 1 is surely meant as 1.0."""
    return type(node) in (list, tuple) and {type(x) for x in node} == {int, float}


def _astype(leaf: Any, dtype: np.dtype) -> Any:
    # On the host, NumPy spares a compilation for each shape.
    return leaf.astype(dtype) if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf, dtype)
