"""Numbers and names, as the report and the pictures write them."""

from typing import Any

import numpy as np

from optax_momentum._cells.grid import label


def curve_title(name: str, scored_on: str) -> str:
    """What the report and the pictures call a curve."""
    if name.startswith("eval_"):
        return f"{scored_on} ".removeprefix("no ") + name.removeprefix("eval_")
    return f"training {'loss' if name == 'history' else name.removeprefix('train_')}"


def show(value: Any, least: int = 4) -> str:
    """`least` digits, or as many as it takes to tell a momentum from 1."""
    if not isinstance(value, float):
        return str(label(value))
    return f"{value:.{max(least, 3 + int(-np.log10(1 - value))) if 0.99 < value < 1 else least}g}"


def digits(*values: float, least: int = 4) -> int:
    """The fewest significant digits at which values that differ also look different."""
    distinct = {value for value in values if np.isfinite(value)}
    enough = (n for n in range(least, 17) if len({f"{x:.{n}g}" for x in distinct}) == len(distinct))
    return next(enough, 17)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
