"""DO-Conv (Cao et al., arXiv 2006.12030): a matrix over the taps for each input channel.

    K[t, i, o] = Σₛ (I + D[t, i, s]) W[i, s, o]        w (c, *window, d)    d (n, c, n)

`D` is initialized to zero, so weight decay moves `I + D` toward the identity. `W` stores the input axis
first, which saves two transposes in `compose`.
"""

import jax.numpy as jnp
from jaxtyping import Array

from ovp_jax.factors.method import Factors, Kernel, Method, get_single_tap_reason
from ovp_jax.ops import matmul


def _decompose(kernel: Kernel, key: Array) -> Factors:
    tap_count = kernel[..., 0, 0].size
    return {
        "w": jnp.moveaxis(kernel, -2, 0),
        "d": jnp.zeros((tap_count, kernel.shape[-2], tap_count), kernel.dtype),
    }


def _compose(factors: Factors) -> Kernel:
    input_count, *window, output_count = factors["w"].shape
    product = matmul(_get_matrices(factors)["d"], factors["w"].reshape(input_count, -1, output_count))
    return product.swapaxes(0, 1).reshape(*window, input_count, output_count)


def _get_matrices(factors: Factors) -> Factors:
    d = factors["d"]
    return {"d": d.swapaxes(0, 1) + jnp.eye(len(d), dtype=d.dtype)[None]}


DOCONV = Method(_decompose, _compose, get_single_tap_reason, _get_matrices)
