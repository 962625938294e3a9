"""At which steps a sweep's curves are recorded."""

from collections.abc import Sequence

import numpy as np

from optax_momentum._cells.recipe import steps_per_epoch
from optax_momentum._cells.variants import Variant
from optax_momentum._entry.arguments import TABLE_BYTES, check_room
from optax_momentum._entry.carrying import Earlier
from optax_momentum._programs.arrays import count_bytes
from optax_momentum._search.sheet import DEFAULT_POINTS, Timeline, as_steps, spaced

_HISTORY_BYTES = 64 * 10**6


def choose_points(
    variants: Sequence[Variant],
    runs: int,
    history: int | None,
    eval_history: bool | int,
    keep_all: bool,
    in_epochs: bool,
    earlier: Earlier | None,
) -> Timeline:
    """Refuses a result that would not fit in memory."""
    scores = max(len(variant.score.outputs) for variant in variants)
    point = max(count_bytes(v.routine.curves) for v in variants) + 8 * scores * bool(eval_history)
    if history is None:
        history = min(DEFAULT_POINTS, _HISTORY_BYTES // max(1, runs * point))
    if eval_history and not history:
        raise ValueError(
            "eval_history is recorded at the history's points, and there are none. Pass a history "
            "of at least 1."
        )
    shortest = min(variant.steps for variant in variants)
    check_room(
        runs,
        TABLE_BYTES + 16 * scores,
        {
            "lower history": min(history, shortest) * point,
            "leave out keep='all'": keep_all * max(count_bytes(v.routine.state) for v in variants),
        },
    )
    points = spaced(0, shortest, history)
    if in_epochs:  # The runs with the largest batches have a step at every point.
        pace = min(steps_per_epoch(variant.staged.source) for variant in variants)
        points = points / float(pace)
    if earlier:  # What has been recorded stays, and a longer run adds to it.
        trials, new, points = earlier.trials, points, earlier.trials.points
        if len(points) and earlier.longer:
            # In epochs, runs of small batches are beyond the last point, and cannot go back.
            reached = (trials["steps_run"] / trials.paces[:, None]).max() - 1e-9
            points = np.append(points, new[(new > points[-1]) & (new >= reached)])
        if in_epochs:
            points = points[np.unique(as_steps(points, pace), return_index=True)[1]]
    return Timeline(points, len(points) if eval_history is True else eval_history, in_epochs)
