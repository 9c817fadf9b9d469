"""OREPA (Hu et al., arXiv 2204.00826): six branches, each with a scale for every output channel.

    full         the full window
    point        1x1
    average      1x1, then the window's mean
    sequence     1x1 (`I + inner`) to `size` channels, by default all, then the full window
    cosine       1x1, then a fixed cosine over the window
    separable    `depthwise` filters, up to eight per channel, then 1x1

The first four are from the Diverse Branch Block (Ding et al., arXiv 2103.13425). The original method
initializes its branches randomly. Here each is initialized to a fraction of the kernel's projection onto it,
and `full` to the residual.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ovp_jax.factors.method import Factors, Kernel, Method, Shape, einsum, get_single_tap_reason
from ovp_jax.factors.methods.branches import get_center, pad_to_window, scale_outputs
from ovp_jax.ops import matmul

# The original method initializes the cosine scale to zero, which would give that branch no gradient.
INITIAL_SCALES = {
    "full": 0.25,
    "point": 1.0,
    "average": 0.25,
    "sequence": 0.5,
    "cosine": 0.25,
    "separable": 0.5,
}
MAX_DEPTHWISE_FILTER_COUNT = 8


def _decompose(kernel: Kernel, key: Array, size: int | None = None) -> Factors:
    *window, input_count, output_count = kernel.shape
    kernel_fraction = kernel.reshape(-1, input_count, output_count) / len(INITIAL_SCALES)
    tap_count, inner_channel_count = len(kernel_fraction), min(size or input_count, input_count)
    depthwise = (
        jax.random.normal(
            key, (input_count, tap_count, min(MAX_DEPTHWISE_FILTER_COUNT, tap_count)), kernel.dtype
        )
        / tap_count**0.5
    )
    factors = {
        "full": jnp.zeros_like(kernel),
        "point": get_center(kernel_fraction.reshape(kernel.shape), (1,) * len(window)),
        "average": kernel_fraction.sum(0),
        "sequence": kernel_fraction[:, :inner_channel_count],
        "inner": jnp.zeros((input_count, inner_channel_count), kernel.dtype),
        "cosine": (kernel_fraction * _make_cosine_basis(kernel.shape).astype(kernel.dtype)).sum(0)
        * 2
        / tap_count,
        "depthwise": depthwise,
        "separable": einsum("cte,tcd->ced", depthwise, kernel_fraction),
    }
    factors |= {
        f"{name}_scale": jnp.full(output_count, scale, kernel.dtype) for name, scale in INITIAL_SCALES.items()
    }
    return factors | {"full": (kernel - _compose(factors)) / INITIAL_SCALES["full"]}


def _compose(factors: Factors) -> Kernel:
    shape, tap_count = factors["full"].shape, len(factors["sequence"])
    scaled = {name: scale_outputs(factors[name], factors[f"{name}_scale"]) for name in INITIAL_SCALES}
    inner = _get_matrices(factors)["inner"]
    flat_kernel = (
        matmul(jnp.broadcast_to(inner, (tap_count, *inner.shape)), scaled["sequence"])
        + matmul(factors["depthwise"], scaled["separable"]).swapaxes(0, 1)
        + scaled["average"][None] / tap_count
        + scaled["cosine"][None] * _make_cosine_basis(shape).astype(inner.dtype)
    )
    return scaled["full"] + pad_to_window(scaled["point"], shape) + flat_kernel.reshape(shape)


def _make_cosine_basis(shape: Shape) -> Float[np.ndarray, "taps 1 outputs"]:
    """Returns the non-constant DCT basis functions of each window axis, cycled over the output channels."""
    window = shape[:-2]
    basis_functions = [
        np.cos(np.pi * frequency * (positions.ravel() + 0.5) / size)
        for size, positions in zip(window, np.indices(window), strict=True)
        for frequency in range(1, size)
    ]
    return np.stack(basis_functions, axis=1)[:, None, np.arange(shape[-1]) % len(basis_functions)]


def _get_matrices(factors: Factors) -> Factors:
    inner = factors["inner"]
    scales = {name: factors[f"{name}_scale"] for name in INITIAL_SCALES}
    return scales | {"inner": inner + jnp.eye(len(inner), inner.shape[1], dtype=inner.dtype)}


OREPA = Method(_decompose, _compose, get_single_tap_reason, _get_matrices)
