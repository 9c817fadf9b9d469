"""Convolution as one matrix product of patches and kernel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ovp_jax.ops.cpu.barriers import apply_fusion_barrier
from ovp_jax.ops.cpu.cook_toom import Axis
from ovp_jax.ops.matmul import get_accumulation_dtype, matmul, matmul_tall


def convolve_im2col(
    x: Float[Array, "h w n c"], kernel: Float[Array, "kh kw c d"], axes: tuple[Axis, Axis]
) -> Float[Array, "oh ow n d"]:
    dtype, is_pointwise = x.dtype, kernel.shape[:2] == (1, 1)
    # bfloat16 is XLA's only fast low-precision product. A larger window's gradient would accumulate in it.
    use_bfloat16 = is_pointwise and dtype == jnp.bfloat16 and jax.__version_info__ >= (0, 11)
    if not use_bfloat16:
        x, kernel = x.astype(get_accumulation_dtype(dtype)), kernel.astype(get_accumulation_dtype(dtype))
    patches = _extract_patches(x, axes)
    multiply: Callable = matmul_tall if is_pointwise and not use_bfloat16 else matmul
    y = multiply(
        patches.reshape(-1, patches.shape[-1]), kernel.reshape(patches.shape[-1], -1), precision="highest"
    )
    return y.reshape(*patches.shape[:3], -1).astype(dtype)


def convolve_im2col_channels_first(
    x: Float[Array, "h w n c"], kernel: Float[Array, "kh kw c d"], axes: tuple[Axis, Axis]
) -> Float[Array, "oh ow n d"]:
    """Convolves an input with few channels, whose patches are faster to copy with the batch axis last."""
    accumulation_dtype = get_accumulation_dtype(x.dtype)
    patches = jnp.moveaxis(_pad_input(x.astype(accumulation_dtype), axes), -1, 1)
    for axis, dimension in [(axes[1], 2), (axes[0], 0)]:
        patches = jnp.concatenate(_slice_taps(apply_fusion_barrier(patches), axis, dimension), axis=1)
    # A separate product for each output row reads its patches from the cache.
    height, patch_size, width, batch_size = patches.shape
    kernels = lax.broadcast(kernel.astype(accumulation_dtype).reshape(patch_size, -1), [height])
    y = lax.dot_general(
        apply_fusion_barrier(patches).reshape(height, patch_size, -1),
        kernels,
        (((1,), (1,)), ((0,), (0,))),
        precision="highest",
    )
    return y.reshape(height, width, batch_size, -1).astype(x.dtype)


def convolve_im2col_gpu(
    x: Float[Array, "h w n c"], kernel: Float[Array, "kh kw c d"], axes: tuple[Axis, Axis]
) -> Float[Array, "oh ow n d"]:
    """Convolves in cuDNN's layouts at the default precision, and preserves the sharding of the batch."""
    kernel_matrix = jnp.moveaxis(kernel, -1, 0).reshape(kernel.shape[-1], -1)
    return jnp.moveaxis(
        jnp.einsum("nhwk,dk->nhwd", jnp.moveaxis(_extract_patches(x, axes), 2, 0), kernel_matrix), 0, 2
    )


def _extract_patches(
    x: Float[Array, "h w n c"], axes: tuple[Axis, Axis]
) -> Float[Array, "oh ow n taps_and_c"]:
    rows = _slice_taps(_pad_input(x, axes), axes[0], 0)
    return jnp.concatenate([patch for row in rows for patch in _slice_taps(row, axes[1], 1)], axis=-1)


def _pad_input(x: Float[Array, "h w n c"], axes: tuple[Axis, Axis]) -> Float[Array, "_ _ n c"]:
    return lax.pad(x, jnp.zeros((), x.dtype), [*((*axis.padding, 0) for axis in axes), (0, 0, 0), (0, 0, 0)])


def _slice_taps(padded: Array, axis: Axis, dimension: int) -> list[Array]:
    """Returns the values that each tap of `axis` multiplies."""
    extent = (axis.output_size - 1) * axis.stride + 1
    return [lax.slice_in_dim(padded, tap, tap + extent, axis.stride, dimension) for tap in range(axis.window)]
