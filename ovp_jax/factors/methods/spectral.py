"""Spectral initialization (Khodak et al., arXiv 2105.01029): a k x 1 layer, then a 1 x k layer.

    K[h, w] = U[h] V[w]        u (height, c, rank)    v (*other axes of the window, rank, d)

`U` and `V` are initialized from the SVD of the `height*c x width*d` matrix, each scaled by the square roots
of the singular values. The original method truncates the rank for compression. Here the rank is full by
default. With `size`, the rank is `size` and the remaining components are trained as a plain kernel, `rest`.
A dense kernel has no window, and its factors are `left` (c, rank) and `right` (rank, d).
"""

import jax.numpy as jnp
from jaxtyping import Array

from ovp_jax.factors.method import Factors, Kernel, Method, einsum

MIN_RELATIVE_SINGULAR_VALUE = 0.01  # a component that is zero in both factors would get no gradient


def _decompose(kernel: Kernel, key: Array, size: int | None = None) -> Factors:
    if kernel.ndim == 2:
        factors = _decompose(kernel[None], key, size)
        rest = {"rest": factors["rest"][0]} if "rest" in factors else {}
        return {"left": factors["u"][0], "right": factors["v"]} | rest
    height, *other_axes, input_count, output_count = kernel.shape
    u, s, vt = jnp.linalg.svd(
        jnp.moveaxis(kernel, -2, 1).reshape(height * input_count, -1), full_matrices=False
    )
    square_roots = jnp.sqrt(jnp.maximum(s, jnp.where(s[0] > 0, MIN_RELATIVE_SINGULAR_VALUE * s[0], 1)))
    u, vt = (u * square_roots[None])[:, :size], (vt * (s / square_roots)[:, None])[:size]
    factors = {
        "u": u.reshape(height, input_count, -1),
        "v": jnp.moveaxis(vt.reshape(-1, *other_axes, output_count), 0, -2),
    }
    return factors if len(vt) == len(s) else factors | {"rest": kernel - _compose(factors)}


def _compose(factors: Factors) -> Kernel:
    if "left" in factors:
        return einsum("cr,rd->cd", factors["left"], factors["right"]) + factors.get("rest", 0)
    return einsum("hcr,...rd->h...cd", factors["u"], factors["v"]) + factors.get("rest", 0)


def _get_matrices(factors: Factors) -> Factors:
    if "left" in factors:
        return {name: factors[name] for name in ("left", "right")}
    u, v = factors["u"], jnp.moveaxis(factors["v"], -2, 0)
    return {"u": u.reshape(-1, len(v)), "v": v.reshape(len(v), -1)}


SPECTRAL = Method(_decompose, _compose, matrices=_get_matrices)
