"""A finished run, as the user gets it."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from optax_momentum._training.leaves import Arrays
from optax_momentum._training.problem import PyTree


class Model(NamedTuple):
    """All that is needed to use a run or to carry it on."""

    params: PyTree
    state: PyTree
    opt_state: PyTree
    masters: Arrays  # The trained leaves in at least float32.


class Path(NamedTuple):
    """Where a run went. Each leaf has a leading axis like `steps`, and ends with the final value.

    `velocity` is `None` unless the optimizer holds exactly one `MomentumState`.
    """

    steps: np.ndarray
    params: PyTree
    velocity: PyTree


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """One optimizer's run on one problem.

    Attributes:
        status: `"complete"`, `"diverged"` or `"pruned"`.
        step: How many updates the parameters have had.
        seed: The seed of its starting point, batches and keys.
        scores: The final `"loss"` and each name from `evaluate`; NaN unless it completed.
        history: The training loss at each of `history_steps`.
        history_steps: How many updates had been made at each point of `history`.
        eval_history: Each score at each of `history_steps`, if that was asked for.
        hyperparams: From a sweep, the arguments that its optimizer was built with.
        cell: From a sweep, its place in the dataset: `dataset.sel(run.cell)`.
        path: The parameters and velocity along the way, if that was asked for.
        gradient_cosines: The cosine between the gradient and the one before it, at each of
            `history_steps`, if `zigzag` was asked for.
        untrained: The integer leaves of the parameters, which passed through.
    """

    status: str
    step: int
    seed: int
    scores: dict[str, float]
    history: np.ndarray
    history_steps: np.ndarray
    eval_history: dict[str, np.ndarray]
    hyperparams: dict[str, Any] = dataclasses.field(default_factory=dict)
    cell: dict[str, Any] = dataclasses.field(default_factory=dict)
    path: Path | None = None
    gradient_cosines: np.ndarray | None = None
    untrained: tuple[str, ...] = ()
    _model: Model | None = None

    @property
    def loss(self) -> float:
        """The final loss on the problem's `eval_data`."""
        return self.scores["loss"]

    @property
    def params(self) -> PyTree:
        """The final parameters, in the tree and dtypes that were given."""
        return model_of(self).params

    @property
    def state(self) -> PyTree:
        """The model's final state, or `None` unless the problem is stateful."""
        return model_of(self).state

    @property
    def opt_state(self) -> PyTree:
        """The optimizer's final state."""
        return model_of(self).opt_state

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


def model_of(run: Run) -> Model:
    if run._model is None:
        raise AttributeError(
            "This run's parameters were not kept. A sweep keeps the winner's, or with keep='all' "
            "those of every completed run; a result file keeps none. To train it again: "
            "om.train(problem, optimizer(**run.hyperparams), steps=run.step, seed=run.seed)."
        )
    return run._model
