"""The layers that the networks share, with PyTorch's conventions, which the paper's recipe assumes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import promote_dtype
from jaxtyping import Array, Float

from ovp_jax import ops
from ovp_jax.factors import FactorizedConv, get_method

KERNEL_INITS = {
    "uniform": nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),  # ±1/sqrt(fan_in)
    "normal": nn.initializers.variance_scaling(2, "fan_in", "normal"),  # He
    "orthogonal": nn.initializers.orthogonal(),
}


def apply_conv(
    x: Array,
    features: int,
    window_size: int,
    stride: int = 1,
    *,
    bias: bool,
    method: str,
    init: str,
    groups: int = 1,
    stop_bias_gradient: bool = False,
    name: str | None = None,
) -> Array:
    """Applies a convolution to `x`, in the native layout, as a layer of the calling module.

    An odd window is padded to preserve the size, and an even one is not padded. Set `stop_bias_gradient` if
    BatchNorm follows in training mode: it cancels the bias, whose gradient is then zero.
    """

    def promote_operands(x: Array, kernel: Array, bias: Array | None, dtype: Any) -> list[Array]:
        bias = jax.lax.stop_gradient(bias) if stop_bias_gradient else bias
        return promote_dtype(x, kernel, bias, dtype=dtype)

    kernel_shape = (window_size, window_size, x.shape[-1] // groups, features)
    options: dict[str, Any] = {
        "strides": stride,
        "padding": window_size // 2 if window_size % 2 else 0,
        "feature_group_count": groups,
        "use_bias": bias,
        "dtype": x.dtype,
        "promote_dtype": promote_operands,
        "kernel_init": KERNEL_INITS[init],
        "bias_init": _create_bias_initializer(math.prod(kernel_shape[:-1])),
        "conv_general_dilated": ops.convolve_in_native_layout,
        "name": name,
    }
    if method == "none" or get_method(method).unsuited(kernel_shape):
        return nn.Conv(features, kernel_shape[:2], **options)(x)
    return FactorizedConv(features, kernel_shape[:2], method=method, **options)(x)


def apply_dense(
    x: Float[Array, "n inputs"], features: int, name: str | None = None
) -> Float[Array, "n features"]:
    # On a CPU, converting and transposing a bfloat16 kernel's gradient costs more than it saves.
    return nn.Dense(
        features,
        dtype=None if ops.is_cpu_backend() else x.dtype,
        kernel_init=KERNEL_INITS["uniform"],
        bias_init=_create_bias_initializer(x.shape[-1]),
        dot_general=lambda x, kernel, *_, **__: ops.matmul(x, kernel, precision=None),
        name=name,
    )(x).astype(x.dtype)


def _create_bias_initializer(fan_in: int) -> Callable[..., Array]:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -1, 1) / math.sqrt(fan_in)


class BatchNorm(nn.Module):
    """Equivalent to `linen.BatchNorm`, except that the running variance is unbiased.

    With `pool`, the output is also 2x2 max pooled. In training, pooling runs before the affine transform,
    which then processes a quarter of the values. In inference it runs after, so that the transform can be
    folded into the convolution.
    """

    train: bool
    pool: bool = False
    momentum: float = 0.9
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*positions c"]) -> Float[Array, "... c"]:
        channels = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, channels)
        bias = self.param("bias", nn.initializers.zeros, channels)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        running_var = self.variable("batch_stats", "var", jnp.ones, channels)
        mean, var = running_mean.value, running_var.value
        if self.train:
            mean, mean_square = ops.compute_moments(x)
            var = jnp.maximum(mean_square - mean * mean, 0)
            if not self.is_initializing():
                sample_count = math.prod(x.shape[:-1])
                running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
                running_var.value += (1 - self.momentum) * (
                    var * (sample_count / max(sample_count - 1, 1)) - running_var.value
                )
        gain = scale * jax.lax.rsqrt(var + self.epsilon)
        shift = bias - mean * gain
        if self.pool and self.train:
            return ops.pool_scale_and_shift(x, gain, shift, ops.max_pool)
        x = ops.scale_and_shift(x, gain, shift, train=self.train)
        return ops.max_pool(x) if self.pool else x


def apply_dropout(x: Float[Array, "n features"], key: Array) -> Float[Array, "n features"]:
    """Applies dropout with probability 0.5, using 1 random bit per unit where `linen.Dropout` uses 32."""
    bits = jax.random.bits(key, (len(x), -(-x.shape[1] // 8)), jnp.uint8)
    return jnp.where(jnp.unpackbits(bits, axis=1, count=x.shape[1]), 2 * x, 0)
