"""BatchNorm's moments and affine transform.

The moments, and the gradient of the transform, each need two sums over a feature map. On a CPU, XLA would
read the feature map once for each sum, and a bfloat16 one from a float32 copy, so both sums are computed in
one reduction. JAX cannot transpose that reduction, so the transform is a primitive whose transpose rule
calls it.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from ovp_jax.ops.layout import can_reshape_freely
from ovp_jax.ops.matmul import get_accumulation_dtype
from ovp_jax.ops.platforms import is_cpu_backend

FeatureMap = Float[Array, "*positions c"]
PerChannel = Float[Array, "c"]


@jax.custom_jvp
def compute_moments(x: FeatureMap) -> tuple[PerChannel, PerChannel]:
    """Computes the first two moments of each channel.

    Args:
      x: a feature map, with the channel axis last.

    Returns:
      The mean and the mean square, in at least float32.
    """
    total, square_total = _compute_channel_sums(x, x)
    return total / math.prod(x.shape[:-1]), square_total / math.prod(x.shape[:-1])


@compute_moments.defjvp
def _compute_moments_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    x, dx = _upcast_array(*primals), _upcast_array(*tangents)
    return compute_moments(*primals), (
        dx.mean(_get_reduction_axes(x)),
        2 * (x * dx).mean(_get_reduction_axes(x)),
    )


def scale_and_shift(x: FeatureMap, gain: PerChannel, shift: PerChannel, *, train: bool) -> FeatureMap:
    """Applies an affine transform to each channel.

    Args:
      x: a feature map, with the channel axis last.
      gain: the multiplier of each channel.
      shift: the offset of each channel.
      train: whether `gain` and `shift` are derived from `compute_moments(x)`.

    Returns:
      `x * gain + shift`, in the dtype of `x`.
    """
    use_primitive = train and is_cpu_backend() and can_reshape_freely(x)
    return (_scale_and_shift_p.bind if use_primitive else _apply_affine)(x, gain, shift)


def pool_scale_and_shift(
    x: FeatureMap, gain: PerChannel, shift: PerChannel, max_pool: Callable[[Array], Array]
) -> FeatureMap:
    """Applies an affine transform and max pooling in training, pooling first to transform fewer values.

    Args:
      x: a feature map of rank 4, with the channel axis last.
      gain: the multiplier of each channel.
      shift: the offset of each channel.
      max_pool: the pooling function.

    Returns:
      `max_pool(x * gain + shift)`, in the dtype of `x`. At a gain of zero, where it is not differentiable,
      the gradient is that for a positive gain.
    """
    sign = jnp.where(gain < 0, -1, 1).astype(x.dtype)  # a negative gain reverses the order
    return scale_and_shift(
        max_pool(x * sign[None, None, None]), gain * sign.astype(gain.dtype), shift, train=True
    )


def _compute_channel_sums(y: FeatureMap, x: FeatureMap) -> tuple[PerChannel, PerChannel]:
    """Returns the per-channel sums of `y` and of `y * x`."""
    terms = [_upcast_array(y), _upcast_array(y) * _upcast_array(x)]
    if is_cpu_backend() and can_reshape_freely(x):
        # XLA vectorizes this reduction only if it is short enough to unroll, so sum chunks of 16 rows.
        chunks = [term.reshape(-1, math.gcd(math.prod(x.shape[:-1]), 16), x.shape[-1]) for term in terms]
        zero = jnp.zeros((), terms[0].dtype)
        terms = lax.reduce(chunks, [zero, zero], lambda a, b: [a[0] + b[0], a[1] + b[1]], (1,))
    first, second = (term.sum(_get_reduction_axes(term)) for term in terms)
    return first, second


def _apply_affine(x: FeatureMap, gain: PerChannel, shift: PerChannel | None = None) -> FeatureMap:
    y = _upcast_array(x) * jnp.expand_dims(gain, _get_reduction_axes(x))
    return (y if shift is None else y + jnp.expand_dims(shift, _get_reduction_axes(x))).astype(x.dtype)


def _scale_and_shift_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, gain, _), (dx, dgain, dshift) = primals, map(ad.instantiate_zeros, tangents)
    return _scale_and_shift_p.bind(*primals), _apply_affine(dx, gain) + _scale_and_shift_p.bind(
        x, dgain, dshift
    )


def _scale_and_shift_transpose(cotangent: Any, x: Array, gain: Any, shift: Any) -> list[Array | None]:
    dshift, dgain = _compute_channel_sums(ad.instantiate_zeros(cotangent), x)
    return [None, dgain.astype(gain.aval.dtype), dshift.astype(shift.aval.dtype)]


def _upcast_array(x: Array) -> Array:
    return x.astype(get_accumulation_dtype(x.dtype))


def _get_reduction_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(x.ndim - 1))


_scale_and_shift_p = Primitive("scale_and_shift")
_scale_and_shift_p.def_impl(_apply_affine)
_scale_and_shift_p.def_abstract_eval(lambda x, gain, shift: x)
ad.primitive_jvps[_scale_and_shift_p] = _scale_and_shift_jvp
ad.primitive_transposes[_scale_and_shift_p] = _scale_and_shift_transpose
batching.primitive_batchers[_scale_and_shift_p] = lambda arrays, axes: (
    jax.vmap(_apply_affine, axes)(*arrays),
    0,
)
mlir.register_lowering(_scale_and_shift_p, mlir.lower_fun(_apply_affine, multiple_results=False))
