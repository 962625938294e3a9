import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optax_momentum as om
from optax_momentum._programs.program import trace
from optax_momentum._programs.rewrites.convolution import bind_as_product

NHWC = ("NHWC", "HWIO", "NHWC")
rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("images", "kernel", "strides", "padding", "options"),
    [
        ((2, 7, 6, 3), (3, 2, 3, 4), (2, 1), "SAME", {"dimension_numbers": NHWC}),
        ((2, 3, 7, 8), (4, 3, 3, 2), (1, 3), "VALID", {"rhs_dilation": (2, 3)}),
        ((2, 3, 9), (4, 3, 3), (2,), [(-1, 3)], {}),
        ((1, 2, 4, 5, 4), (3, 2, 2, 2, 2), (1, 2, 1), "SAME", {}),
        (
            (5, 2, 3, 6),
            (2, 4, 3, 3),
            (1, 1),
            "SAME",
            {"dimension_numbers": ("HNCW", "WOHI", "CWNH")},
        ),
        ((2, 4, 5), (4, 2, 3), (1,), "SAME", {"feature_group_count": 2}),
        ((2, 3, 5), (4, 3, 3), (1,), [(1, 1)], {"lhs_dilation": (2,)}),
    ],
)
def test_products_match_xla(images, kernel, strides, padding, options):
    convolve = functools.partial(
        jax.lax.conv_general_dilated, window_strides=strides, padding=padding, **options
    )
    args = [rng.normal(size=shape).astype(np.float32) for shape in (images, kernel)]
    ours = jax.jit(functools.partial(trace(convolve, *args), [], binder=bind_as_product))
    assert_allclose(ours(*args), convolve(*args), atol=1e-4)


def problem(groups=1):
    def loss(kernel, images):
        out = jax.lax.conv_general_dilated(
            images, kernel, (1, 1), "SAME", dimension_numbers=NHWC, feature_group_count=groups
        )
        return jnp.mean((out - images) ** 2)

    images = np.random.default_rng(0).normal(size=(8, 5, 5, 2))
    return om.Problem(loss, np.zeros((3, 3, 2 // groups, 2)), data=images, batch_size=4)


def test_the_planner_keeps_native_convolutions_out_of_loops():
    def sweep(problem, **plan):
        grid = {"learning_rate": [0.01, 0.03, 0.1]}
        return om.sweep(problem, grid, steps=10, plan=om.Plan(**plan), devices="cpu")

    products, native = sweep(problem()), sweep(problem(), convolutions="native")
    assert (products.plan.convolutions, products.plan.loop) == ("product", "scan")
    assert_allclose(products.dataset["loss"], native.dataset["loss"], rtol=1e-4)
    for plan in (native.plan, sweep(problem(groups=2)).plan):
        assert (plan.convolutions, plan.loop, plan.tile) == ("native", "host", 1)
