"""Checks of the options that the entry points take."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from optax_momentum._engine.job import Mode
from optax_momentum._engine.plan import Plan
from optax_momentum._training.problem import check_seed, whole_number


def check_mode(metric: str, mode: Mode | None) -> Mode:
    if mode is None and metric != "loss":
        raise ValueError(
            f"metric={metric!r} needs a mode: 'max' if higher is better, or 'min' if lower is."
        )
    if mode not in (None, "min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', but is {mode!r}.")
    return mode or "min"


def check_eval_history(value: bool | int) -> bool | int:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return whole_number("eval_history", value, 0)


def check_plan(plan: Plan | None) -> Plan:
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(f"plan must be an om.Plan, such as om.Plan(tile=8), but is {plan!r}.")
    return plan or Plan()


def check_amount(name: str, value: Any, unit: str) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number of {unit}, but is {value!r}.")


def read_seeds(seeds: Any) -> tuple[int, ...]:
    if seeds is None:
        return (0,)
    if not isinstance(seeds, Iterable) or getattr(seeds, "shape", None) == ():
        return tuple(range(whole_number("seeds, as a count,", seeds, 1)))
    listed = tuple(check_seed("Each of seeds", seed) for seed in seeds)
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must list one or more distinct seeds, but is {list(listed)}.")
    return listed
