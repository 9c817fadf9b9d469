"""Max pooling whose gradient is elementwise, not XLA's slow select-and-scatter."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ovp_jax.ops.layout import get_spatial_axes
from ovp_jax.ops.platforms import get_platform

Padding = Sequence[tuple[int, int]]


def max_pool(x: Float[Array, "_ _ _ c"]) -> Float[Array, "_ _ _ c"]:
    """Applies 2x2 max pooling with stride 2.

    Args:
      x: a feature map in the native layout. An odd last row or column is dropped.

    Returns:
      The pooled feature map, with the height and width halved and rounded down.
    """
    if get_platform() == "portable":
        return _reduce_windows(x, size=2, padding=[(0, 0), (0, 0)])
    height_axis, width_axis = get_spatial_axes()
    row_count, column_count = x.shape[height_axis] // 2, x.shape[width_axis] // 2
    x = lax.slice_in_dim(
        lax.slice_in_dim(x, 0, 2 * row_count, axis=height_axis), 0, 2 * column_count, axis=width_axis
    )
    return _compute_window_max(x.reshape(-1, 2, column_count, 2, *x.shape[width_axis + 1 :])).reshape(
        *x.shape[:height_axis], row_count, column_count, *x.shape[width_axis + 1 :]
    )


def overlapping_max_pool(
    x: Float[Array, "_ _ _ c"], padding: Padding = ((1, 1), (1, 1))
) -> Float[Array, "_ _ _ c"]:
    """Applies padded 3x3 max pooling with stride 2, as in ResNet's ImageNet stem.

    Args:
      x: a feature map in the native layout.
      padding: the (low, high) padding of the height and of the width.

    Returns:
      The pooled feature map. With the default padding, its height and width are halved and rounded up.
    """
    if get_platform() == "portable":
        return _reduce_windows(x, size=3, padding=padding)
    for axis, widths in zip(get_spatial_axes(), padding, strict=True):
        x = jnp.pad(x, [widths if axis == other else (0, 0) for other in range(4)], constant_values=-jnp.inf)
        a, b, c = (lax.slice_in_dim(x, tap, tap + x.shape[axis] - 2, 2, axis) for tap in range(3))
        x = jnp.maximum(jnp.maximum(a, b), c)
    return x


def select_max_pool(
    params: Mapping[str, Any], spatial_axes: tuple[int, int]
) -> Callable[[Array], Array] | None:
    """Selects the function of this module that computes a `reduce_window_max` primitive.

    Args:
      params: the primitive's parameters.
      spatial_axes: the height and width axes of its operand.

    Returns:
      A function of a feature map in the native layout, or None if no function has that geometry.
    """

    def has_values(name: str, spatial_value: int) -> bool:
        return params[name] == tuple(spatial_value if axis in spatial_axes else 1 for axis in range(4))

    is_dilated = not (has_values("base_dilation", 1) and has_values("window_dilation", 1))
    padded_axes = {axis for axis, widths in enumerate(params["padding"]) if any(widths)}
    if is_dilated or not has_values("window_strides", 2) or not padded_axes <= set(spatial_axes):
        return None
    if has_values("window_dimensions", 3) and np.min(params["padding"]) >= 0:
        return partial(overlapping_max_pool, padding=[params["padding"][axis] for axis in spatial_axes])
    return max_pool if has_values("window_dimensions", 2) and not padded_axes else None


def _reduce_windows(x: Float[Array, "n h w c"], size: int, padding: Padding) -> Float[Array, "n _ _ c"]:
    return lax.reduce_window(
        x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), [(0, 0), *padding, (0, 0)]
    )


def _get_corners(windows: Array) -> list[Array]:
    return [windows[:, row, :, column] for row in range(2) for column in range(2)]


@jax.custom_jvp
def _compute_window_max(windows: Array) -> Array:
    a, b, c, d = _get_corners(windows)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


@_compute_window_max.defjvp
def _compute_window_max_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (windows,), (tangent,) = primals, tangents
    maximum = _compute_window_max(windows)
    max_index = jnp.int8(3)
    for index, corner in reversed(list(enumerate(_get_corners(windows)[:3]))):  # ties go to the first
        max_index = jnp.where(corner == maximum, np.int8(index), max_index)
    corner_indices = np.arange(4, dtype=np.int8).reshape(1, 2, 1, 2, *[1] * (windows.ndim - 4))
    return maximum, jnp.where(jnp.expand_dims(max_index, (1, 3)) == corner_indices, tangent, 0).sum((1, 3))
