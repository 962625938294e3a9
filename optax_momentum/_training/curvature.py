"""The largest eigenvalue of a problem's Hessian, from Hessian-vector products."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optax_momentum._programs.program import Traced
from optax_momentum._training.batches import Batches, in_order
from optax_momentum._training.leaves import Arrays, signature
from optax_momentum._training.objective import Objective, Point, starting_model
from optax_momentum._training.problem import (
    Problem,
    PyTree,
    check_problem,
    check_seed,
    count_examples,
    whole_number,
)

_STREAM_BATCHES = 16
_MOST_DENSE = 20  # Up to here, the whole Hessian takes no more products than Lanczos does.


def curvature(problem: Problem, *, seed: int = 0, batches: int | None = None) -> float:
    """The Hessian's largest (most positive) eigenvalue at the problem's starting point.

    The loss is the training loss, averaged over the batches of the data. The Hessian is never
    formed for a large model: SciPy's Lanczos solver needs only its products with vectors.

    Args:
        problem: What to measure.
        seed: The seed of the starting point, and of the keys of a stochastic loss.
        batches: Use only this many batches. By default it is all of an array, and 16 of a stream.

    Example:
        >>> round(curvature(Problem(lambda p: p[0] ** 2 + 50 * p[1] ** 2, np.ones(2))))
        100
    """
    check_problem(problem)
    if batches is not None:
        batches = whole_number("batches", batches, 1)
    return Surface(problem, check_seed("seed", seed), batches).curvature()


class Surface:
    """The training loss around a starting point, over one vector of real numbers.

    Attributes:
        position: The starting point.
        loss: The loss there.
        slope: The gradient there.
    """

    def __init__(self, problem: Problem, seed: int, batches: int | None) -> None:
        model = starting_model(problem, seed)
        self._objective = Objective(problem, *model)
        self._point, self._seed = self._objective.flatten(*model), np.uint32(seed)
        if callable(problem.data):
            source = Batches(problem, 0, seed).stream("data", seed)
            batches = batches or _STREAM_BATCHES
        elif batches and (size := problem.batch_size):
            # Shuffled, since the data may be sorted by class.
            rows = np.random.default_rng(seed).permutation(count_examples(problem.data))
            sample = jax.tree.map(lambda x: x[rows[: batches * size]], problem.data)
            source = in_order(sample, size)
        else:
            source = in_order(problem.data, problem.batch_size)
        # Copied, since loaders may reuse their buffers.
        self._batches = [
            jax.device_put(jax.tree.map(np.array, b)) for b in itertools.islice(source, batches)
        ]
        self._programs: dict[Any, Callable[..., Any]] = {}
        self.position = _to_vector(self._point.params)
        self._point = jax.device_put(self._point)
        self.loss, self.slope, _ = self._probe(np.zeros_like(self.position))
        if not (np.isfinite(self.loss) and np.isfinite(self.slope).all()):
            what = "gradient is not finite" if np.isfinite(self.loss) else f"loss is {self.loss}"
            raise ValueError(
                f"The {what} at the starting point. Check the data and the starting parameters "
                "for NaN, and the loss for a log, root or division at zero."
            )

    def curvature(self, tolerance: float = 1e-5) -> float:
        # Imported here because it is slow to load, and most programs never need it.
        from scipy.sparse.linalg import LinearOperator, eigsh

        def product(vector: np.ndarray) -> np.ndarray:
            result = self._probe(vector)[2]
            if not np.isfinite(result).all():
                raise FloatingPointError(
                    "The loss has no finite second derivative at the starting point."
                )
            return result

        size = self.position.size
        if size <= _MOST_DENSE:
            return float(np.linalg.eigvalsh([product(row) for row in np.eye(size)])[-1])
        start = np.random.default_rng(0).normal(size=size)
        scale = np.linalg.norm(product(start)) / np.linalg.norm(start)
        if scale == 0:
            return 0.0
        # The solver's tolerance is relative, so it could not find an eigenvalue of 0 unshifted.
        shifted = LinearOperator((size, size), lambda v: product(v) / scale + v, dtype=float)
        (value,) = eigsh(shifted, 1, which="LA", v0=start, tol=tolerance, return_eigenvectors=False)
        return float((value - 1) * scale)

    def _probe(self, vector: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, the gradient and the Hessian's product with `vector`."""
        direction = jax.device_put(_from_vector(vector, self._objective.point.params))
        total: list[Any] = [0.0, 0.0, 0.0]
        examples = sum(map(count_examples, self._batches))
        for count, batch in enumerate(self._batches):
            if (kind := signature(batch)) not in self._programs:
                self._programs[kind] = _probe_program(self._objective.gradient(batch))
            loss, *trees = self._programs[kind](
                direction, self._point, batch, self._seed, np.int32(count)
            )
            parts: list[Any] = [float(loss), *map(_to_vector, trees)]
            for index, part in enumerate(parts):
                total[index] += part * (count_examples(batch) / examples)
        return total[0], total[1], total[2]


def _probe_program(gradient: Traced) -> Callable[..., Any]:
    @jax.jit
    def probe(consts: Arrays, direction: Arrays, point: Point, *rest: PyTree) -> Any:
        def slope(params: Arrays) -> tuple[Arrays, jax.Array]:
            loss, grads, _ = gradient(consts, point._replace(params=params), *rest)
            return grads, loss

        # Reverse over reverse, since a `custom_vjp` has no forward mode.
        grads, pull_back, loss = jax.vjp(slope, point.params, has_aux=True)
        (product,) = pull_back([d.conj() for d in direction])
        return loss, grads, [p.conj() for p in product]

    consts = jax.device_put(gradient.consts)
    return lambda *args: probe(consts, *args)


def _to_vector(arrays: Arrays) -> np.ndarray:
    flat = (np.ravel(np.asarray(x)) for x in arrays)
    return np.concatenate([x.view(x.real.dtype) for x in flat], dtype=np.float64)


def _from_vector(vector: np.ndarray, like: Arrays) -> Arrays:
    ends = np.cumsum([x.size * (2 if x.dtype.kind == "c" else 1) for x in like])
    return [
        part.astype(np.finfo(x.dtype).dtype).view(x.dtype).reshape(x.shape)
        for part, x in zip(np.split(vector.ravel(), ends[:-1]), like, strict=True)
    ]
