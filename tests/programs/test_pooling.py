import jax
import numpy as np
import pytest
from jax import lax
from programs.differential import check, normal, with_gradients

POOLS = ["reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_scatter_add"]
MAX, MIN, SUM = (-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)


def pool(kind, *window):
    return with_gradients(lambda x: lax.reduce_window(x, *kind, *window))


@pytest.mark.parametrize(
    "function",
    [
        pool(MAX, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        pool(MAX, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        pool(MIN, (1, 1, 2, 2), (1, 1, 3, 1), [(0, 0), (1, 0), (1, 1), (0, 0)]),
        pool(SUM, (1, 2, 3, 1), (1, 2, 1, 1), "SAME"),
        pool(SUM, (1, 2, 1, 1), (1, 1, 1, 1), "VALID", (1, 2, 1, 1), (1, 3, 1, 1)),
    ],
)
def test_pooling_matches_xla_with_ties_nans_and_infinities(function):
    values = np.float32([0, 1, 1, 2, 2, -1, np.nan, np.inf, -np.inf, -np.inf])
    images = np.random.default_rng(0).choice(values, (4, 7, 6, 3))
    images[0] = -np.inf
    check(function, images, cells=2, gone=POOLS)


@pytest.mark.parametrize("shape", [(0, 4), (2, 1)])
def test_empty_pooling(shape):
    check(pool(MAX, (1, 2), (1, 2), "VALID"), *normal(shape))


def test_pooling_inside_a_loop():
    def function(x):
        return lax.map(
            jax.checkpoint(lambda row: lax.reduce_window(row, *MAX, (2,), (2,), "SAME")), x
        )

    check(with_gradients(function), *normal((3, 5)), gone=POOLS)
