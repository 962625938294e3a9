"""What to train, checked as it is given."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A loss, a starting point and, if there is any, the data.

    Attributes:
        loss: `loss(params)` without data and `loss(params, batch)` with it. It returns a scalar.
        params: The starting point, as a pytree. Floating and complex leaves are trained, and the
            rest pass through. Give this or `init`.
        init: A function from a PRNG key to the starting point, so that each seed has its own.
        data: A pytree of arrays that share a leading axis; or a stream, which is a function from a
            seed to a fresh iterable of batches.
        batch_size: Examples a step, from a fresh shuffle each epoch. `None` is the full batch.
        eval_data: What the final parameters are scored on: arrays, or a stream that ends. By
            default it is `data`.
        eval_batch_size: Score this many examples at a time. Every score must then be a mean over
            examples.
        evaluate: Called like `loss`, and returns a dict of scalar scores. One named `"loss"` is
            used instead of calling `loss`.
        stochastic: Whether `loss` and `evaluate` take the keyword `key`.
        stateful: Whether they take the keyword `state`. The loss then returns `(loss, new_state)`,
            and the starting point is a `(params, state)` pair.
    """

    loss: Callable[..., Any]
    params: PyTree = None
    _: dataclasses.KW_ONLY
    init: Callable[[jax.Array], PyTree] | None = None
    data: PyTree = None
    batch_size: int | None = None
    eval_data: PyTree = None
    eval_batch_size: int | None = None
    evaluate: Callable[..., Mapping[str, Any]] | None = None
    stochastic: bool = False
    stateful: bool = False

    def __post_init__(self) -> None:
        for name in ("loss", "init", "evaluate"):
            value = getattr(self, name)
            if not callable(value) and (name == "loss" or value is not None):
                raise TypeError(f"{name} must be a function, but is a {type(value).__name__}.")
        if (self.params is None) == (self.init is None):
            raise ValueError(
                "Give exactly one of params (the starting point) and init (a function from a key "
                "to one)."
            )
        if self.data is None:
            for name in ("batch_size", "eval_data", "eval_batch_size"):
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} is given, but data is not. Pass data too.")
        for name in ("data", "eval_data"):
            value = getattr(self, name)
            if value is not None and not callable(value):
                object.__setattr__(self, name, as_examples(name, value))
        for name, source in (("batch_size", self.data), ("eval_batch_size", self.scored_data)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
                if callable(source):
                    raise ValueError(f"A stream makes its own batches. Leave {name} out.")
        if self.batch_size and self.batch_size > (size := count_examples(self.data)):
            raise ValueError(
                f"batch_size is {self.batch_size}, but data has only {size} examples. "
                "Lower it, or pass None for the full batch."
            )

    @property
    def scored_data(self) -> PyTree:
        """What a run's score is measured on."""
        return self.data if self.eval_data is None else self.eval_data

    @property
    def noisy(self) -> bool:
        """Whether one step's loss is only an estimate."""
        return self.stochastic or self.batch_size is not None or callable(self.data)


def check_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must be an om.Problem, but is a {type(problem).__name__}. "
            "Build one with om.Problem(loss, params)."
        )


def whole_number(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    """`value` as an int. People write 1e3 and `jnp.array(5)`, so those count."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or number % 1 != 0:
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    whole = int(float(number))
    if not least <= whole <= most:
        bound = f"at least {least}" if whole < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, but is {whole}.")
    return whole


def check_seed(name: str, value: Any) -> int:
    return whole_number(name, value, 0, 2**32 - 1)


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """`tree` with NumPy or JAX leaves, from anything that NumPy can read, such as a tensor."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        array = np.asarray(leaf)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} must be an array of numbers, but is a "
                f"{type(leaf).__name__} of dtype {array.dtype}. Encode it as numbers."
            )
        return array

    return jax.tree.map_with_path(convert, tree)


def as_examples(name: str, data: PyTree) -> PyTree:
    """`data` as arrays that share a leading axis."""
    if isinstance(data, Iterator) or (
        jax.tree_util.all_leaves([data]) and not hasattr(data, "__array__")
    ):
        raise TypeError(
            f"{name} must be arrays or a function, but is a {type(data).__name__}. To stream "
            f"batches, pass {name}=lambda seed: <a fresh iterable of batches>."
        )
    data = as_arrays(name, data)
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(data):
        where = name + jax.tree_util.keystr(path)
        if leaf.ndim == 0:
            raise ValueError(
                f"{where} is a scalar, but every leaf needs a leading axis of examples. Wrap a "
                "list of numbers in np.asarray, and let the loss close over constants."
            )
        lengths[where] = len(leaf)
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"{where} has {length}" for where, length in lengths.items())
        raise ValueError(f"The leaves of {name} must have one length, but {listing}.")
    if not any(lengths.values()):
        raise ValueError(f"{name} holds no examples.")
    return data


def count_examples(data: PyTree) -> int:
    """The length of the first leaf that has one."""
    return next((len(leaf) for leaf in jax.tree.leaves(data) if leaf.ndim), 1)
