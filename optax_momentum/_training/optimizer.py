"""Any Optax optimizer, as functions of flat arrays with its hyperparameters traced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_momentum._programs.program import trace
from optax_momentum._training.leaves import Arrays, Layout, shapes
from optax_momentum._training.objective import Objective

Factory = Callable[..., Any]


class Optimizer:
    """`factory(**static, **traced)`, traced for one objective.

    Attributes:
        init: From `(hyperparams, params)` to the optimizer's state.
        update: From `(hyperparams, params, opt_state, grads, loss)` to `(params, opt_state)`.
        layout: The tree of the optimizer's state.
    """

    layout: Layout

    def __init__(
        self,
        factory: Factory,
        static: Mapping[str, Any],
        traced: Sequence[str],
        objective: Objective,
        loss: jax.ShapeDtypeStruct,
    ) -> None:
        tree = objective.params.trainable

        def build(values: Arrays) -> optax.GradientTransformationExtraArgs:
            return optax.with_extra_args_support(
                factory(**static, **dict(zip(traced, values, strict=True)))
            )

        def init(values: Arrays, params: Arrays) -> Arrays:
            opt_state = build(values).init(tree(params))
            self.layout = Layout.of(opt_state)
            return [jnp.asarray(x) for x in self.layout.split(opt_state)[1]]

        def update(
            values: Arrays, params: Arrays, opt_state: Arrays, grads: Arrays, loss: jax.Array
        ) -> tuple[Arrays, Arrays]:
            updates, new_state = build(values).update(
                tree(grads), self.layout.join([], opt_state), tree(params), value=loss
            )
            structure: Any = jax.tree.structure(tree(params))
            moves = structure.flatten_up_to(updates)
            return [
                param if move is None else param + move.astype(param.dtype)
                for param, move in zip(params, moves, strict=True)
            ], self.layout.split(new_state)[1]

        # Weakly typed, they promote as the Python floats of a solo run do.
        value = jax.ShapeDtypeStruct((), jnp.result_type(float), weak_type=True)
        values, params = [value] * len(traced), objective.point.params
        try:
            self.init = trace(init, values, params)
            self.update = trace(update, values, params, shapes(self.init.outputs), params, loss)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            if not traced:
                raise
            raise TypeError(
                f"optimizer needs a concrete value, but the axes {list(traced)} are traced so that "
                "their cells can run at once. For a schedule, multiply one that peaks at 1: "
                "`lambda step: learning_rate * optax.warmup_cosine_decay_schedule(0, 1, ...)(step)`"
                ". For a branch, use jnp.where, or make the axis integers, bools or strings."
            ) from error


def check_transformation(name: str, tx: Any) -> None:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"{name} must be an Optax transformation, such as om.sgd_momentum(0.1), but is a "
            f"{type(tx).__name__}."
        )
