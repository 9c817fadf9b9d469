"""Weight normalization (Salimans and Kingma, arXiv 1602.07868), with a small, fixed initial direction norm.

    K[..., o] = length[o] V[..., o] / ‖V[..., o]‖        direction (*window, c, d)    length (d)

SGD rotates a filter at an effective learning rate of `learning_rate / ‖V‖²`. Initializing every `V` to the
same small norm gives every layer the same high effective learning rate, for any width and initializer. The
gradient is orthogonal to `V`, so `‖V‖` grows with each update: an excessive effective learning rate decreases
automatically (Arora et al., arXiv 1812.03981), and an update of `V` never rescales the filter.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ovp_jax.factors.method import Factors, Kernel, Method, Shape

# Multiplies the effective learning rate by 16 at PyTorch's initialization, which suits the paper's recipe.
INITIAL_DIRECTION_NORM = 1 / 7
EPSILON = 1e-12  # keeps a filter finite if it gets no gradient and its direction decays to zero


def _decompose(kernel: Kernel, key: Array) -> Factors:
    squared_norms = _compute_squared_norms(kernel)
    # A zero filter has no direction, so it is assigned a random one.
    direction = jnp.where(squared_norms > 0, kernel, jax.random.normal(key, kernel.shape, kernel.dtype))
    return {
        "direction": direction * (INITIAL_DIRECTION_NORM * jax.lax.rsqrt(_compute_squared_norms(direction))),
        "length": jnp.sqrt(squared_norms).ravel(),
    }


def _compose(factors: Factors) -> Kernel:
    squared_norms = _compute_squared_norms(factors["direction"])
    return factors["direction"] * (
        factors["length"].reshape(squared_norms.shape) * jax.lax.rsqrt(squared_norms + EPSILON)
    )


def _compute_squared_norms(kernel: Kernel) -> Float[Array, "*ones outputs"]:
    return jnp.sum((kernel * kernel.conj()).real, range(kernel.ndim - 1), keepdims=True)


def _get_scalar_filter_reason(shape: Shape) -> str | None:
    return "each of its filters is a scalar" if math.prod(shape[:-1]) == 1 else None


def _get_matrices(factors: Factors) -> Factors:
    return {
        "direction": factors["direction"].reshape(-1, len(factors["length"])),
        "length": factors["length"],
    }


NORMED = Method(_decompose, _compose, _get_scalar_filter_reason, _get_matrices, steers=False)
