"""Selects the fastest CPU algorithm from the shapes. `benchmarks/benchmark_layers.py` times the result."""

import math

from ovp_jax.ops.cpu.cook_toom import Axis
from ovp_jax.ops.cpu.depthwise import convolve_depthwise
from ovp_jax.ops.cpu.grouped import Algorithm, GroupedAlgorithm
from ovp_jax.ops.cpu.winograd import convolve_winograd
from ovp_jax.ops.im2col import convolve_im2col, convolve_im2col_channels_first


def select_algorithm(
    axes: tuple[Axis, Axis],
    batch_size: int,
    input_channels: int,
    output_channels: int,
    group_count: int,
    *,
    training: bool,
    is_native_layout: bool,
) -> Algorithm | None:
    """Selects the fastest algorithm for a convolution on a CPU.

    Args:
      axes: the geometry along the height and the width.
      batch_size: the number of images.
      input_channels: the number of input channels.
      output_channels: the number of output channels.
      group_count: the number of channel groups.
      training: whether the convolution is differentiated.
      is_native_layout: whether the feature maps are already laid out (height, width, batch, channels).

    Returns:
      The algorithm, or None for XLA's convolution, whose forward pass is fast and whose gradient is slow.
    """
    max_side, tap_count = max(axis.size for axis in axes), math.prod(axis.window for axis in axes)
    pixel_count = batch_size * math.prod(axis.output_size for axis in axes)
    is_strided = any(axis.stride > 1 for axis in axes)
    is_smaller_than_window = any(axis.size < axis.window for axis in axes)  # XLA is then 100 times slower
    is_xla_efficient = not (training or is_native_layout or is_smaller_than_window)
    has_transforms = max_side <= 128 and all(axis.has_transforms for axis in axes)
    tile_count = batch_size * math.prod(axis.tile_count for axis in axes) if has_transforms else 0
    if group_count == input_channels > 1:
        return convolve_depthwise
    if group_count > 1:  # XLA's gradient is many times slower than either algorithm
        if not (training or is_smaller_than_window):
            return None
        return GroupedAlgorithm(convolve_winograd if tile_count >= 16 else convolve_im2col)
    if tap_count == 1:
        return convolve_im2col
    if has_transforms:
        # The speedup grows with the channel count. The kernel's transform is amortized over the tiles.
        channel_count = min(input_channels, output_channels)
        min_channel_count = max(64 if tap_count > 9 else 16 if is_native_layout else 32, max_side / 2)
        if is_strided:
            is_faster = not is_xla_efficient and channel_count >= 64 and pixel_count >= 2048
        elif is_xla_efficient:
            is_faster = (
                tap_count <= 9 and channel_count >= 64 and output_channels >= 128 and tile_count >= 128
            )
        else:
            is_faster = channel_count >= min_channel_count and tile_count >= (16 if training else 32)
        if is_faster:
            return convolve_winograd
    if is_xla_efficient:
        return None
    has_small_patches = tap_count * input_channels <= 4 * output_channels  # relative to the output
    if training and input_channels <= 4 and batch_size >= 8 and has_small_patches:
        return convolve_im2col_channels_first
    has_few_channels, has_few_pixels = input_channels <= 4 and max_side <= 32, pixel_count <= 128
    fits_in_cache = pixel_count * tap_count * input_channels <= 2**21  # the element count of the patches
    if not training:
        is_faster = fits_in_cache and (has_few_channels or max_side <= 8)
    elif is_native_layout:
        is_faster = has_few_channels or has_few_pixels or is_strided or fits_in_cache
    else:
        is_faster = has_few_channels or has_few_pixels or (is_strided and fits_in_cache)
    return convolve_im2col if is_smaller_than_window or is_faster else None
