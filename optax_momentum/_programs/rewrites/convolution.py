"""Small convolutions as matrix products.

On CPU, XLA runs a convolution's gradient many times slower inside a loop, and slower again under
`vmap`. A product of patches and kernel has neither trouble, and wins while it fits in cache.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_momentum._programs.program import bind, inner_jaxprs

PRIMITIVE = "conv_general_dilated"
_MOST_PATCH_BYTES = 8 * 2**20
_MOST_TAPS = 25  # Each tap of the kernel is a slice to compile.


def convolutions(jaxpr: Any, reachable: bool = True) -> Iterator[bool]:
    """For each convolution in `jaxpr`, whether a matrix product can and should replace it."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == PRIMITIVE:
            params, kernel, out = equation.params, equation.invars[1].aval, equation.outvars[0].aval
            features, channels = (kernel.shape[i] for i in params["dimension_numbers"].rhs_spec[:2])
            patch = kernel.size // features
            yield (
                reachable
                and _is_plain(**params)
                and patch // channels <= _MOST_TAPS
                and out.size // features * patch * out.dtype.itemsize <= _MOST_PATCH_BYTES
            )
        for inner in inner_jaxprs(equation):
            yield from convolutions(inner, reachable and equation.primitive.name == "jit")


def bind_as_product(equation: Any, operands: list[Any]) -> Any:
    """A `Binder` that computes convolutions from patches, but for grouped and transposed ones."""
    if equation.primitive.name == PRIMITIVE and _is_plain(**equation.params):
        return _product(*operands, **equation.params)
    return bind(equation, operands)


def _product(images: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array:
    image_axes, kernel_axes, out_axes = params["dimension_numbers"]
    images = jnp.transpose(images, (image_axes[0], *image_axes[2:], image_axes[1]))
    kernel = jnp.transpose(kernel, (*kernel_axes[2:], kernel_axes[1], kernel_axes[0]))
    padding = [(low, high, 0) for low, high in [(0, 0), *params["padding"], (0, 0)]]
    images = jax.lax.pad(images, jnp.zeros((), images.dtype), padding)
    offsets = [
        range(0, taps * gap, gap)
        for taps, gap in zip(kernel.shape[:-2], params["rhs_dilation"], strict=True)
    ]

    def shifted(corner: Sequence[int]) -> jax.Array:
        ends = [
            size - axis[-1] + start
            for size, axis, start in zip(images.shape[1:-1], offsets, corner, strict=True)
        ]
        return jax.lax.slice(
            images,
            (0, *corner, 0),
            (len(images), *ends, images.shape[-1]),
            (1, *params["window_strides"], 1),
        )

    patches = jnp.concatenate([shifted(corner) for corner in itertools.product(*offsets)], -1)
    product = jnp.matmul(
        patches.reshape(math.prod(patches.shape[:-1]), -1),
        kernel.reshape(-1, kernel.shape[-1]),
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    ).reshape(*patches.shape[:-1], -1)
    return jnp.moveaxis(product, range(product.ndim), (out_axes[0], *out_axes[2:], out_axes[1]))


def _is_plain(
    *, feature_group_count: int, batch_group_count: int, lhs_dilation: Sequence[int], **_: Any
) -> bool:
    return feature_group_count == batch_group_count == 1 and all(d == 1 for d in lhs_dilation)
