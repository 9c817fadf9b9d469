"""The native layout: the axis order in which each platform convolves fastest.

A CPU uses (height, width, batch, channels), where a transform along height or width moves long
contiguous blocks. Accelerators use the usual (batch, height, width, channels).
"""

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jaxtyping import Array, Shaped

from ovp_jax.ops.platforms import is_cpu_backend

# Use AVX-512 where it is available.
COMPILER_OPTIONS: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}


def get_native_layout() -> str:
    """Returns the axis order of feature maps: "HWNC" on a CPU, otherwise "NHWC"."""
    return "HWNC" if is_cpu_backend() else "NHWC"


def get_spatial_axes() -> tuple[int, int]:
    """Returns the indices of the height and width axes in the native layout."""
    return get_native_layout().index("H"), get_native_layout().index("W")


def to_native_layout(images: Shaped[Array, "n h w c"]) -> Shaped[Array, "_ _ _ c"]:
    """Transposes a batch to the native layout.

    Args:
      images: an NHWC batch.

    Returns:
      The same values, in the axis order of `get_native_layout()`.
    """
    return jnp.moveaxis(images, (1, 2), get_spatial_axes())


def can_reshape_freely(array: Array | ShapedArray) -> bool:
    """Returns whether `array` is 4-D, floating-point, non-empty, not symbolic and not explicitly sharded."""
    array_type = array if isinstance(array, ShapedArray) else jax.typeof(array)
    is_static = all(isinstance(size, int) and size > 0 for size in array.shape)
    is_floating = jnp.issubdtype(array.dtype, jnp.floating)
    return array.ndim == 4 and is_static and is_floating and not any(array_type.sharding.spec)
