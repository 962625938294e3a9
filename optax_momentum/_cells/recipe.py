"""The functions that make a cell's training from its values, and which takes which axis."""

import dataclasses
import difflib
import inspect
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import optax

from optax_momentum._cells.grid import EFFECTIVE, Cells, default_of, is_numeric
from optax_momentum._cells.reading import Grid, read_grid, with_axis
from optax_momentum._checks import check_transformation
from optax_momentum._rule import sgd_momentum
from optax_momentum._training.data import Source, count_examples
from optax_momentum._training.problem import Problem
from optax_momentum._training.training import Staged, Training

Factory = Callable[..., Any]
Subject = Problem | Training
Values = Mapping[str, Any]

OPTIMIZER = "optimizer"
RESERVED = (
    "cell",
    "seed",
    "step",
    "loss",
    "status",
    "steps_run",
    "history",
    "last_score",
    "start_score",
)
_ALIASES = {
    **dict.fromkeys(("lr", "eta", "η", "alpha", "step_size"), "learning_rate"),
    **dict.fromkeys(("gamma", "γ", "beta", "mu"), "momentum"),
}
_SOME_STEPS = 10**6  # Stands in for a length that depends on the data, until that is known.


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """What to train in each cell, and for how long.

    Attributes:
        subject: A problem or a training, or a function of axes that returns one.
        optimizer: A function of axes, or a dict of them by name. It is `None` where the user gave
            none, which for a problem means `sgd_momentum`.
        wrap: Adds to what a step records.
    """

    subject: Subject | Factory
    optimizer: Factory | Mapping[str, Factory] | None = None
    steps: int | None = None
    epochs: float | None = None
    wrap: Callable[[Staged], Staged] = lambda staged: staged

    def __post_init__(self) -> None:
        if not isinstance(self.subject, Problem | Training) and not callable(self.subject):
            raise TypeError(
                "problem must be an om.Problem, an om.Training or a function of axes that returns "
                f"one, but is a {type(self.subject).__name__}."
            )
        if not self.factories or not all(isinstance(name, str) for name in self.factories):
            raise TypeError("A dict of optimizers must have one or more, each under a string.")
        for factory in self.factories.values():
            if not callable(factory):
                raise TypeError(
                    "optimizer must be a function from a cell's values to an Optax transformation, "
                    f"such as om.sgd_momentum itself, but is a {type(factory).__name__}."
                )

    @property
    def rivals(self) -> bool:
        return isinstance(self.optimizer, Mapping)

    @property
    def factories(self) -> Mapping[str, Factory]:
        if isinstance(self.optimizer, Mapping):
            return self.optimizer
        return {"": sgd_momentum if self.optimizer is None else self.optimizer}

    def factory(self, values: Values) -> Factory:
        return self.factories[values[OPTIMIZER] if self.rivals else ""]

    def read(self, grid: Grid) -> Cells:
        """The cells of `grid`, with one for each rival optimizer."""
        cells = read_grid(grid, self._default)
        for name in cells.axes:
            if name in RESERVED or (self.epochs and name in ("epoch", "steps_per_epoch")):
                fix = "Pass seeds= to sweep instead." if name == "seed" else "Rename it."
                raise ValueError(f"The axis name {name!r} is reserved for the result. {fix}")
        if self.rivals and OPTIMIZER not in cells.axes:
            cells = with_axis(cells, OPTIMIZER, list(self.factories))
        if self.rivals and not set(named := cells.axes[OPTIMIZER].tolist()) <= set(self.factories):
            raise ValueError(f"The axis 'optimizer' has {named}, not of {list(self.factories)}.")
        if self.converts(cells):
            if "learning_rate" in cells.axes:
                raise ValueError(
                    f"Give one of the axes 'learning_rate' and {EFFECTIVE!r}, not both."
                )
            momenta = cells.axes.get("momentum", np.zeros(1))
            if not is_numeric(cells.axes[EFFECTIVE]) or not is_numeric(momenta):
                raise TypeError(f"The axes {EFFECTIVE!r} and 'momentum' must hold numbers.")
            if np.any(momenta == 1):
                raise ValueError(f"{EFFECTIVE} is η/(1 − γ), so momentum must be below 1.")
        return cells

    def converts(self, cells: Cells) -> bool:
        """Whether an axis of η/(1 − γ) stands in for the learning rate."""
        return (
            EFFECTIVE in cells.axes
            and self.factories == {"": sgd_momentum}
            and EFFECTIVE not in _parameters(self.subject)
        )

    def check_names(self, names: list[str], optimized: bool | None) -> None:
        """Every axis must be taken, and every function given what it needs.

        `optimized` says whether the subject is a problem, or is `None` while that is not known.
        """
        functions = {"problem": self.subject} if callable(self.subject) else {}
        if optimized is not False:
            functions |= {
                f"optimizer {n!r}".removesuffix(" ''"): f for n, f in self.factories.items()
            }
        elif self.optimizer is not None:
            raise ValueError("A Training makes its own updates. Leave optimizer out.")
        known = list(dict.fromkeys(n for f in functions.values() for n in _parameters(f)))
        for name in names:
            if not any(self.taken(f, [name]) for f in functions.values()) and not (
                name == OPTIMIZER and self.rivals
            ):
                close = difflib.get_close_matches(_ALIASES.get(name, name), known, 1)
                fix = "Pass a function of it that returns the Training."
                if optimized is not False:
                    fix = "Pass an optimizer= that takes it, or a function of it as the problem."
                fix = f"Did you mean {close[0]!r}?" if close else fix
                takers = " or the ".join(functions) or "Training"
                raise ValueError(
                    f"The axis {name!r} is not an argument of the {takers}, which takes "
                    f"{', '.join(known) or 'none'}. {fix}"
                )
        for role, function in functions.items():
            if role == "problem" or optimized:
                try:
                    inspect.signature(function).bind(
                        **self._given(function, dict.fromkeys(names), 1)
                    )
                except TypeError as error:
                    raise ValueError(
                        f"grid does not suit the {role}: {error}. Add that axis."
                        + " For a loss, pass om.Problem(loss, params)." * (role == "problem")
                    ) from None

    def taken(self, function: Subject | Factory, names: list[str]) -> list[str]:
        """Those of the axes that a function gets."""
        parameters = _parameters(function)
        if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            spare = self.rivals and function is not self.subject and OPTIMIZER not in parameters
            return [name for name in names if not (spare and name == OPTIMIZER)]
        return [name for name in names if name in parameters]

    def takes_steps(self, function: Subject | Factory) -> bool:
        parameter = _parameters(function).get("steps")
        return parameter is not None and parameter.default is parameter.empty

    def make_subject(self, values: Values, steps: int | None = None) -> Subject:
        if isinstance(self.subject, Problem | Training):
            return self.subject
        made = self.subject(**self._given(self.subject, values, steps or self.steps or _SOME_STEPS))
        if not isinstance(made, Problem | Training):
            raise TypeError(
                "The function that was given as the problem must return an om.Problem or an "
                f"om.Training, but returned a {type(made).__name__}."
            )
        if not (steps or self.steps) and self.takes_steps(self.subject):
            return self.make_subject(values, self.length(made))
        return made

    def make_optimizer(self, values: Values, steps: int) -> optax.GradientTransformation:
        factory = self.factory(values)
        check_transformation(
            "What optimizer returns", tx := factory(**self._given(factory, values, steps))
        )
        return tx

    def without_subject(self) -> "Recipe":
        """Enough to make optimizers, without holding on to the data."""
        return Recipe(lambda: None, self.optimizer)

    def length(self, subject: Subject) -> int:
        if self.steps:
            return self.steps
        # A tenth is taken as a tenth, so that rounding adds no step.
        return math.ceil(Fraction(str(self.epochs)) * steps_per_epoch(subject))

    def _given(self, function: Factory, values: Values, steps: int) -> dict[str, Any]:
        given = {name: values[name] for name in self.taken(function, list(values))}
        return {"steps": steps} | given if self.takes_steps(function) else given

    def _default(self, name: str) -> Any:
        functions = [self.subject, *self.factories.values()]
        defaults = (default_of(name, f) for f in functions if callable(f))
        return next(
            (d for d in defaults if d is not inspect.Parameter.empty), inspect.Parameter.empty
        )


def steps_per_epoch(subject: Source) -> Fraction:
    if subject.data is None or callable(subject.data):
        raise ValueError("epochs needs data that is arrays, whose length is known. Pass steps.")
    examples = count_examples(subject.data)
    return Fraction(examples, subject.batch_size or examples)


def _parameters(function: Subject | Factory) -> Mapping[str, inspect.Parameter]:
    if not callable(function):
        return {}
    parameters = inspect.signature(function).parameters
    return {n: p for n, p in parameters.items() if p.kind is not p.VAR_POSITIONAL}
