import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from programs.differential import check, normal, with_gradients

INDEXING = ["gather", "scatter-add"]


@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("axis", [0, 2])
def test_labels_out_of_range_and_entries_that_are_not_finite(mode, axis):
    (x,) = normal((4, 3, 4))
    x[0, 0], x[1, 1, 1] = np.inf, np.nan
    labels = np.int32([[0, 3, 4], [-1, -4, -5], [1, 1, 99], [2, 0, 1]])
    labels = labels[..., None] if axis else labels.T[None]
    function = with_gradients(lambda x, labels: jnp.take_along_axis(x, labels, axis, mode))
    check(function, x, labels, cells=2, gone=INDEXING)


def test_cross_entropy_inside_a_loop_with_narrow_labels():
    def losses(logits, labels):
        loss = jax.checkpoint(optax.softmax_cross_entropy_with_integer_labels)
        return jax.lax.map(lambda row: loss(*row), (logits, labels))

    labels = np.uint8([[0, 4, 2], [1, 200, 3]])
    check(with_gradients(losses), *normal((2, 3, 5)), labels, gone=INDEXING)


@pytest.mark.parametrize(
    ("shape", "indices", "function"),
    [
        ((5, 3), [4, 4, 0, 9], lambda x, i: x[i]),
        ((3, 5), [4], lambda x, i: x[:, i]),
        ((3, 4, 2), 7, lambda x, i: jnp.take(x, i, 1)),
        ((3, 5), [[1, 1]] * 3, lambda x, i: jnp.take_along_axis(x, i, 1)),
        ((3, 3), [2, 0, 1], lambda x, i: x[jnp.arange(3), i]),
        ((0, 5), np.zeros((0, 1)), lambda x, i: jnp.take_along_axis(x, i, 1)),
    ],
)
def test_other_look_ups(shape, indices, function):
    check(with_gradients(function), *normal(shape), np.int32(indices), cells=2)
