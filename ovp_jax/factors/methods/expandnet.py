"""ExpandNets (Guo et al., arXiv 1811.10495): a 1x1 layer, the window, and a 1x1 layer, `size` times as wide.

    K[t] = A W[t] B        a (c, size*c)    w (*window, size*c, size*d)    b (size*d, d)

The original method initializes all three randomly. Here `A` and `B` are random and orthonormal, and `W` is
random except for its projection onto them. If the remainder were zero, the added channels would get no
gradient.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ovp_jax.factors.method import Factors, Kernel, Method, einsum


def _decompose(kernel: Kernel, key: Array, size: int = 4) -> Factors:
    *window, input_count, output_count = kernel.shape
    keys, initialize_orthogonal = jax.random.split(key, 3), jax.nn.initializers.orthogonal()
    a = initialize_orthogonal(keys[0], (input_count, size * input_count), kernel.dtype)
    b = initialize_orthogonal(keys[1], (size * output_count, output_count), kernel.dtype)
    standard_deviation = jnp.where(kernel.any(), jnp.sqrt(jnp.mean(kernel**2)), kernel[..., 0].size ** -0.5)
    w = standard_deviation * jax.random.normal(
        keys[2], (*window, size * input_count, size * output_count), kernel.dtype
    )
    residual = kernel - _compose({"a": a, "w": w, "b": b})
    return {"a": a, "w": w + _compose({"a": a.T, "w": residual, "b": b.T}), "b": b}


def _compose(factors: Factors) -> Kernel:
    a, w, b = factors["a"], factors["w"], factors["b"]
    projected = einsum("...pq,qd->...pd", w, b)
    # One matrix product per tap yields Flax's layout without a transpose.
    return einsum("...cp,...pd->...cd", jnp.broadcast_to(a, (*w.shape[:-2], *a.shape)), projected)


EXPANDNET = Method(_decompose, _compose, matrices=lambda factors: {name: factors[name] for name in "ab"})
