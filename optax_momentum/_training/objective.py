"""A problem's starting points, gradient and scores, as functions of flat arrays."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from optax_momentum._programs.program import Traced, bind, trace
from optax_momentum._programs.rewrites import convolution
from optax_momentum._rule import working_dtype
from optax_momentum._training.leaves import Arrays, Layout, is_key, shapes, signature
from optax_momentum._training.problem import Problem, PyTree

# Folded into a seed's key. They are far from the small numbers that `init` gets by splitting it.
_TRAINING, _SCORING = 2**31 - 1, 2**31 - 2
_COUNTERS = (jax.ShapeDtypeStruct((), np.uint32), jax.ShapeDtypeStruct((), np.int32))


class Point(NamedTuple):
    """A model's arrays: those that are trained, its state, and those that never change."""

    params: Arrays
    state: Arrays
    fixed: Arrays


def starting_model(problem: Problem, seed: int) -> tuple[PyTree, PyTree]:
    """The `(params, state)` that `seed` starts from."""
    model = problem.params if problem.init is None else problem.init(jax.random.key(seed))
    if not problem.stateful:
        return model, None
    if not isinstance(model, tuple | list) or len(model) != 2:
        raise TypeError(
            f"With stateful=True, {'init must return' if problem.init else 'params must be'} a "
            f"(params, state) pair, but it is a {type(model).__name__}."
        )
    params, state = model
    if seed and problem.init is None:  # Otherwise every seed would draw the same dropout masks.
        fold = jnp.vectorize(jax.random.fold_in)
        state = jax.tree.map(lambda x: fold(x, np.uint32(seed)) if is_key(x) else x, state)
    return params, state


class Objective:
    """Traces a problem, once for each shape of batch.

    `loss`, `gradient` and `scores` all take a `Point`, a batch, the seed and a count: of steps in
    training, and of batches in scoring.
    """

    def __init__(self, problem: Problem, params: PyTree, state: PyTree) -> None:
        self.problem = problem
        self.params, self.state = Layout.of(params, trained=True), Layout.of(state)
        self.point = shapes(self.flatten(params, state))
        if not self.point.params:
            names = [f"params{name}" for name in self.params.integers]
            raise TypeError(
                "params has no floating-point leaf to train"
                + (f": {', '.join(names)} must not be integer. " if names else ". ")
                + "Write 100.0 for 100, or use .astype(float)."
            )
        self._traces: dict[Any, Traced] = {}

    def flatten(self, params: PyTree, state: PyTree) -> Point:
        trained, fixed = self.params.split(params)
        return Point(trained, self.state.split(state)[1], fixed)

    def unflatten(self, point: Point) -> tuple[PyTree, PyTree]:
        return self.params.join(point.params, point.fixed), self.state.join([], point.state)

    def start(self, seed: int) -> Point:
        point = self.flatten(*starting_model(self.problem, seed))
        if signature(point) != signature(self.point):
            raise ValueError(f"init must give the same shapes on every seed, but not so on {seed}.")
        return point

    def loss(self, batch: PyTree) -> Traced:
        """Returns the loss and the new state."""
        return self._trace("loss", self._loss, batch)

    def gradient(self, batch: PyTree, products: bool = False) -> Traced:
        """Returns the loss, the direction of steepest ascent and the new state.

        With `products`, convolutions are computed as matrix products.
        """
        loss = self.loss(batch)
        binder = convolution.bind_as_product if products else bind

        def gradient(point: Point, *rest: PyTree) -> tuple[jax.Array, Arrays, Arrays]:
            (value, state), grads = jax.value_and_grad(
                lambda params: loss(
                    loss.consts, point._replace(params=params), *rest, binder=binder
                ),
                has_aux=True,
            )(point.params)
            return value, [g.conj() for g in grads], state

        return self._trace(("gradient", products), gradient, batch)

    def scores(self, batch: PyTree) -> Traced:
        """Returns a dict of scalars that has `"loss"`."""
        direct = self._trace("direct scores", self._scores, batch)
        # Tracing the replay brings out what nested calls to `jit` have closed over.
        return self._trace("scores", lambda *args: direct(direct.consts, *args), batch)

    def _trace(self, name: Any, function: Callable[..., Any], batch: PyTree) -> Traced:
        batch = shapes(batch)
        key = (name, signature(batch))
        if key not in self._traces:
            self._traces[key] = trace(function, self.point, batch, *_COUNTERS)
        return self._traces[key]

    def _call(
        self, function: Callable[..., Any], point: Point, batch: PyTree, *folds: Any
    ) -> tuple[Any, bool]:
        """Returns what a user's function returned, and whether it wrote into its parameters."""
        params, state = self.unflatten(point)
        keywords = {"state": state} if self.problem.stateful else {}
        if self.problem.stochastic:
            seed, purpose, count = folds
            keywords["key"] = jax.random.fold_in(
                jax.random.fold_in(jax.random.key(seed), purpose), count
            )
        before = jax.tree.leaves(params)
        out = function(params, *([] if self.problem.data is None else [batch]), **keywords)
        return out, list(map(id, before)) != list(map(id, jax.tree.leaves(params)))

    def _loss(
        self, point: Point, batch: PyTree, seed: Any, count: Any, purpose: int = _TRAINING
    ) -> tuple[jax.Array, Arrays]:
        out, changed = self._call(self.problem.loss, point, batch, seed, purpose, count)
        if changed:
            raise ValueError(
                "loss changed its params in place, as a Flax NNX module does with batch statistics "
                "and dropout keys, and that change would be lost. Split the model into "
                "(params, state), and pass stateful=True."
            )
        state = []
        if self.problem.stateful:
            if not isinstance(out, tuple | list) or len(out) != 2:
                raise TypeError("With stateful=True, loss must return a (loss, new_state) pair.")
            out, new_state = out
            state = self._new_state(self.state.join([], point.state), new_state)
        value = _scalar("loss", out)
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"loss must return a real float, but returned {value.dtype}.")
        return value.astype(working_dtype(value.dtype)), state

    def _new_state(self, old: PyTree, new: PyTree) -> Arrays:
        try:
            chex.assert_trees_all_equal_structs(old, new)
        except AssertionError as error:
            raise ValueError(f"loss must return a state like the one it got. {error}") from None
        pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        for slot, (before, after) in zip(self.state.slots, pairs, strict=True):
            if slot.role == "array":
                after = jnp.asarray(after)
                truncated = before.dtype.kind in "biu" and after.dtype.kind not in "biu"
                if before.shape != after.shape or truncated:
                    raise ValueError(
                        f"state{slot.name} starts as {before.dtype}{list(before.shape)}, but loss "
                        f"returns it as {after.dtype}{list(after.shape)}. Start it as the latter."
                    )
        return self.state.split(new)[1]

    def _scores(self, point: Point, batch: PyTree, seed: Any, count: Any) -> dict[str, jax.Array]:
        scores = {}
        if self.problem.evaluate is not None:
            out, _ = self._call(self.problem.evaluate, point, batch, seed, _SCORING, count)
            if not isinstance(out, Mapping) or not all(isinstance(name, str) for name in out):
                raise TypeError(
                    "evaluate must return just a dict of named scalars, such as "
                    f"{{'accuracy': ...}}, but returned a {type(out).__name__}."
                )
            scores = {name: _scalar(f"evaluate's {name!r}", value) for name, value in out.items()}
        for name, value in scores.items():
            if value.dtype.kind == "c":
                raise TypeError(f"evaluate's {name!r} must be real, but is {value.dtype}.")
        if "loss" not in scores:
            scores["loss"], _ = self._loss(point, batch, seed, count, _SCORING)
        return scores


def _scalar(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(
            f"{name} must be a scalar, but is a {type(value).__name__}. Other scores belong in "
            "evaluate, and a new state needs stateful=True."
        )
    if jnp.shape(value) != ():
        raise ValueError(
            f"{name} must be a scalar, but has shape {jnp.shape(value)}. Reduce it with .mean()."
        )
    return jnp.asarray(value)
