"""Fast convolution, pooling, normalization and matrix products, independent of models and training."""

from ovp_jax.ops.conv import conv_general_dilated, convolve_in_native_layout
from ovp_jax.ops.cpu.barriers import apply_fusion_barrier, apply_relu_with_barrier
from ovp_jax.ops.layout import COMPILER_OPTIONS, get_native_layout, get_spatial_axes, to_native_layout
from ovp_jax.ops.matmul import matmul
from ovp_jax.ops.normalize import compute_moments, pool_scale_and_shift, scale_and_shift
from ovp_jax.ops.platforms import get_platform, is_cpu_backend, use_platform
from ovp_jax.ops.pool import max_pool, overlapping_max_pool, select_max_pool
from ovp_jax.ops.rewriting import call_with_fast_operations
from ovp_jax.ops.tap_mixing import mix_taps

__all__ = [
    "COMPILER_OPTIONS",
    "apply_fusion_barrier",
    "apply_relu_with_barrier",
    "call_with_fast_operations",
    "compute_moments",
    "conv_general_dilated",
    "convolve_in_native_layout",
    "get_native_layout",
    "get_platform",
    "get_spatial_axes",
    "is_cpu_backend",
    "matmul",
    "max_pool",
    "mix_taps",
    "overlapping_max_pool",
    "pool_scale_and_shift",
    "scale_and_shift",
    "select_max_pool",
    "to_native_layout",
    "use_platform",
]
