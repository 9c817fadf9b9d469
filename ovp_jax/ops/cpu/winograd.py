"""Winograd convolution, on feature maps laid out (height, width, batch, channels).

In the subscripts below, `a` and `b` index the points of a tile, and `t` and `u` the tiles, along height `h`
and width `w`. The axis order between a transform's two passes lets the first pass read from the cache.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ovp_jax.ops.cpu.cook_toom import Axis, build_transforms
from ovp_jax.ops.cpu.sparse import sparse_einsum
from ovp_jax.ops.matmul import get_accumulation_dtype, matmul


def convolve_winograd(
    x: Float[Array, "h w n c"], kernel: Float[Array, "kh kw c d"], axes: tuple[Axis, Axis]
) -> Float[Array, "oh ow n d"]:
    rows, columns = (build_transforms(axis) for axis in axes)
    # The transforms amplify bfloat16's rounding error tenfold, so only the input and output use that dtype.
    output_dtype, accumulation_dtype = x.dtype, get_accumulation_dtype(x.dtype)
    kernel_transform = jnp.asarray(np.kron(rows.kernel, columns.kernel), accumulation_dtype)
    weights = matmul(
        kernel_transform, kernel.astype(accumulation_dtype).reshape(kernel_transform.shape[1], -1)
    )
    weights = weights.reshape(-1, *kernel.shape[2:])
    x = sparse_einsum("ath,hw->twa", rows.input, x, accumulation_dtype)
    x = sparse_einsum("buw,twa->abtu", columns.input, x, accumulation_dtype)
    # At each point, one matrix product over the channels covers all tiles and images.
    y = matmul(x.reshape(len(weights), -1, x.shape[-1]), weights).reshape(*x.shape[:-1], -1)
    y = sparse_einsum("wbu,abtu->twa", columns.output, y, accumulation_dtype)
    return sparse_einsum("hat,twa->hw", rows.output, y, output_dtype)
