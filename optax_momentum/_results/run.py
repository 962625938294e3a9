"""A finished run, as the user gets it."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import optax

from optax_momentum._programs.arrays import PyTree
from optax_momentum._results.model import Model


class Unsaved:
    """Holds a value that is left out of a pickle, as a user's function must be."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Unsaved, ()


class Path(NamedTuple):
    """Where a run went. Each leaf has a leading axis like `steps`, and ends with the final value.

    `velocity` is `None` unless the optimizer holds exactly one `MomentumState`.

    Examples:
        >>> problem = om.Problem(lambda theta: theta**2, 10.0)
        >>> path = om.train(problem, om.sgd_momentum(0.25, 0.5), steps=2, path=True).path
        >>> print(path.steps, path.params, path.velocity)
        [0 1 2] [10.  5.  0.] [0. 5. 5.]
    """

    steps: np.ndarray
    params: PyTree
    velocity: PyTree


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """One optimizer's run on one problem.

    Attributes:
        status: `"complete"`, `"diverged"`, `"pruned"`, or `"pending"` if it was interrupted.
        step: How many updates the parameters have had.
        seed: The seed of its starting point, batches and keys.
        scores: The final `"loss"` and each name from `evaluate`; NaN unless it completed.
        history: The training loss at each of `history_steps`.
        history_steps: How many updates had been made at each point of `history`.
        train_history: Each other scalar of a step, or of a loss's aux, at each of `history_steps`.
        eval_history: Each score at each of `history_steps`, if that was asked for.
        hyperparams: From a sweep, the value of every axis.
        cell: From a sweep, its place in the dataset: `dataset.sel(run.cell)`.
        path: The parameters and velocity along the way, if that was asked for.
        gradient_cosines: The cosine between the gradient and the one before it, at each of
            `history_steps`, if `zigzag` was asked for.
        untrained: The integer arrays in Equinox modules, which passed through.

    Examples:
        >>> problem = om.Problem(lambda theta: theta**2, 8.0)
        >>> run = om.train(problem, om.sgd_momentum(0.25, momentum=0), steps=3)
        >>> print(run.status, run.params, run.loss, run.history)
        complete 1.0 1.0 [64. 16.  4.]
    """

    status: str
    step: int
    seed: int
    scores: dict[str, float]
    history: np.ndarray
    history_steps: np.ndarray
    train_history: dict[str, np.ndarray]
    eval_history: dict[str, np.ndarray]
    hyperparams: dict[str, Any] = dataclasses.field(default_factory=dict)
    cell: dict[str, Any] = dataclasses.field(default_factory=dict)
    path: Path | None = None
    gradient_cosines: np.ndarray | None = None
    untrained: tuple[str, ...] = ()
    _model: Model | None = None
    _optimizer: Unsaved = dataclasses.field(default_factory=Unsaved)

    @property
    def loss(self) -> float:
        """The final loss on the problem's `eval_data`."""
        if "loss" not in self.scores:
            raise AttributeError(f"This run has no loss. Its scores are {list(self.scores)}.")
        return self.scores["loss"]

    @property
    def params(self) -> PyTree:
        """The final parameters, in the tree and dtypes that were given."""
        if not model_of(self).has("params"):
            raise AttributeError("A Training's run has no params of its own. Use its state.")
        return model_of(self).part("params")

    @property
    def state(self) -> PyTree:
        """A `Training`'s whole final state, or a stateful problem's, or else `None`."""
        return model_of(self).part("state")

    @property
    def opt_state(self) -> PyTree:
        """The optimizer's final state."""
        return model_of(self).part("opt_state")

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """The transformation that it was trained with."""
        if self._optimizer.value is None:
            raise AttributeError(
                "This run has no optimizer at hand: it is of a Training, or of your own optimizer "
                "or schedule and from a file, which holds no code. Build it from run.hyperparams."
            )
        return self._optimizer.value()

    @property
    def zigzag(self) -> float | None:
        """The share of steps whose gradient pointed against the one before, if that was asked for.

        Near 1, the run is bouncing between the walls of a ravine. Minibatch noise alone gives
        about a half.
        """
        if self.gradient_cosines is None:
            return None
        known = self.gradient_cosines[np.isfinite(self.gradient_cosines)]
        return float(np.mean(known < 0)) if known.size else 0.0

    def __repr__(self) -> str:
        fields = {**self.hyperparams, "status": self.status, "step": self.step, **self.scores}
        if self.zigzag is not None:
            fields["zigzag"] = self.zigzag
        if self.untrained:
            fields["untrained"] = self.untrained
        listing = (
            f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v!r}" for k, v in fields.items()
        )
        return f"Run({', '.join(listing)})"


def by_kind(curves: dict[str, np.ndarray]) -> dict[str, Any]:
    """A run's curves, by their names in a dataset, as the fields of a `Run`."""
    fields: dict[str, Any] = {"history": curves.get("history", np.zeros(0))}
    for kind in ("train_", "eval_"):
        own = {name.removeprefix(kind): x for name, x in curves.items() if name.startswith(kind)}
        fields[f"{kind}history"] = own
    return fields


def model_of(run: Run) -> Model:
    if run._model is None:
        raise AttributeError(
            "This run's parameters were not kept. A sweep keeps the winner's, or with keep='all' "
            "those of every completed run. To train it again: "
            "om.train(problem, run.optimizer, steps=run.step, seed=run.seed)."
        )
    return run._model
