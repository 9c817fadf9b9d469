"""A drop-in `lax.conv_general_dilated` that selects its algorithm from the platform and the shapes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ovp_jax.ops.cpu.algorithm_selection import select_algorithm
from ovp_jax.ops.cpu.cook_toom import Axis
from ovp_jax.ops.cpu.grouped import Algorithm
from ovp_jax.ops.im2col import convolve_im2col_gpu
from ovp_jax.ops.layout import can_reshape_freely, get_native_layout
from ovp_jax.ops.platforms import is_cpu_backend, is_gpu_backend


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    **options: Any,
) -> Array:
    """Computes `lax.conv_general_dilated`, to a relative error of 1e-5 in float32, and faster on a CPU.

    On a CPU, undilated 2-D convolutions, including grouped and depthwise ones, use another algorithm where
    that is faster. On a GPU, dense ones whose input is smaller than the window become matrix products. All
    others are passed to XLA unchanged, and so to cuDNN on a GPU. A NaN or infinity in an image may propagate
    to all of that image's output.

    >>> from flax import linen as nn
    >>> layer = nn.Conv(64, (3, 3), conv_general_dilated=conv_general_dilated)
    >>> layer.init_with_output(jax.random.key(0), jnp.ones((8, 8, 8, 64)))[0].shape
    (8, 8, 8, 64)

    Args:
      lhs: the input batch.
      rhs: the kernel.
      window_strides: the stride along each spatial axis.
      padding: "SAME", "SAME_LOWER", "VALID", or a (low, high) pair for each spatial axis.
      lhs_dilation: the input dilation along each spatial axis.
      rhs_dilation: the kernel dilation along each spatial axis.
      dimension_numbers: the layouts of `lhs`, `rhs` and the output, as in `lax`.
      feature_group_count: the number of channel groups.
      batch_group_count: the number of batch groups.
      precision: the precision of XLA's convolution. The CPU algorithms always use the highest.
      preferred_element_type: the output dtype. Any value but None selects XLA's convolution.
      **options: other keywords of `lax.conv_general_dilated`. Any value but None selects XLA's convolution.

    Returns:
      The output, in the layout that `dimension_numbers` specifies.

    Raises:
      TypeError, ValueError: for the arguments that `lax.conv_general_dilated` rejects.
    """
    options["preferred_element_type"] = preferred_element_type
    geometry = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers)
    groups = (feature_group_count, batch_group_count)

    def convolve_with_xla(lhs: Array, rhs: Array) -> Array:
        return lax.conv_general_dilated(lhs, rhs, *geometry, *groups, precision, **options)  # type: ignore[arg-type]

    is_supported = all(
        np.all(np.equal(count, 1))
        for count in (batch_group_count, lhs_dilation, rhs_dilation)
        if count is not None
    )
    has_default_options = all(option is None for option in options.values())
    if not (
        (is_cpu_backend() or (is_gpu_backend() and feature_group_count == 1))
        and is_supported
        and has_default_options
        and can_reshape_freely(lhs)
        and can_reshape_freely(rhs)
    ):
        return convolve_with_xla(lhs, rhs)
    # eval_shape also raises lax's errors for invalid arguments.
    if jax.eval_shape(convolve_with_xla, lhs, rhs).size == 0:
        return convolve_with_xla(lhs, rhs)

    dimensions = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    (batch_size, input_channels, *sizes), (output_channels, _, *window) = (
        [array.shape[axis] for axis in spec]
        for array, spec in [(lhs, dimensions.lhs_spec), (rhs, dimensions.rhs_spec)]
    )
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(sizes, window, window_strides, padding)
    rows, columns = map(
        Axis, sizes, window, map(int, window_strides), [(int(low), int(high)) for low, high in padding]
    )

    if is_gpu_backend():
        # XLA would swap the operands of such a convolution, and so transpose and reverse the kernel.
        use_im2col = math.prod(sizes) < math.prod(window) and precision is None
        return (
            _apply_algorithm(convolve_im2col_gpu, (rows, columns), dimensions, lhs, rhs)
            if use_im2col
            else convolve_with_xla(lhs, rhs)
        )

    is_native_layout = tuple(dimensions.lhs_spec) == (2, 3, 0, 1)

    def select_implementation(training: bool) -> Callable[[Array, Array], Array]:
        algorithm = select_algorithm(
            (rows, columns),
            batch_size,
            input_channels,
            output_channels,
            feature_group_count,
            training=training,
            is_native_layout=is_native_layout,
        )
        return (
            partial(_apply_algorithm, algorithm, (rows, columns), dimensions)
            if algorithm
            else convolve_with_xla
        )

    convolve = jax.custom_jvp(lambda lhs, rhs: select_implementation(training=False)(lhs, rhs))
    convolve.defjvp(
        lambda primals, tangents: jax.jvp(select_implementation(training=True), primals, tangents)
    )
    return convolve(lhs, rhs)


def convolve_in_native_layout(*args: Any, **kwargs: Any) -> Array:
    """Convolves for a `linen.Conv` whose input and output are in the native layout.

    Args:
      *args: the positional arguments of `conv_general_dilated`, with an HWIO kernel.
      **kwargs: its keyword arguments. `dimension_numbers` is overridden.

    Returns:
      The output, in the native layout.
    """
    kwargs["dimension_numbers"] = (get_native_layout(), "HWIO", get_native_layout())
    return conv_general_dilated(*args, **kwargs)


@partial(jax.jit, static_argnums=(0, 1, 2))  # so that layers of one shape are traced once
def _apply_algorithm(
    algorithm: Algorithm, axes: tuple[Axis, Axis], dimensions: Any, lhs: Array, rhs: Array
) -> Array:
    (n, c, *spatial_axes), (d, i, *tap_axes), (out_n, out_d, *out_spatial_axes) = dimensions
    y = algorithm(lhs.transpose(*spatial_axes, n, c), rhs.transpose(*tap_axes, i, d), axes)
    return jnp.moveaxis(y, (0, 1, 2, 3), (*out_spatial_axes, out_n, out_d))
