"""A learned matrix over the taps, as in `tqrd`, times a constant preconditioner for images.

    K = P (R Q)        kernel (*window, c, d)    r (n, n)        R = sqrt(n) r / ‖r‖

Training `Q` multiplies the gradient of `K` by `P R Rᵀ P`. Weight decay on `Q` is a Gaussian prior on `K` with
that covariance.

- `P` is symmetric, depends only on the shape, and is not stored. A 2-D kernel with three inputs reads RGB
  pixels, which are strongly correlated, so its `P²` is proportional to the inverse of their covariance. In
  any other kernel, `P²` is diagonal, and largest for the central tap.
- `R` is initialized to the identity. It is normalized, so weight decay shrinks the kernel once, not twice.
  `r` is initialized to the norm of `Q`, so the two have the same effective learning rate at any width.

`Q` is stored under the name "kernel" and in the kernel's shape, as in `scaled_qr.py`.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ovp_jax.factors.method import Factors, Kernel, Method, Shape, einsum, get_single_tap_reason
from ovp_jax.factors.methods.matrix import contract_factors, reshape_to_matrix

RGB_CHANNEL_COUNT = 3
LUMINANCE_VARIANCE_RATIO = 10  # to the variance of each of the two chrominance components
CORRELATION_DECAY, CORRELATION_EXPONENT = 0.09, 1.4  # adjacent pixels have a correlation of 0.91
NOISE_VARIANCE = 0.01
CENTER_RATIO = 2  # of the learning rate at the center of each window axis to that at its ends
EPSILON = 1e-12  # keeps `R` finite if `r` gets no gradient and decays to zero
MIN_MEAN_SQUARE = 1e-4  # a kernel below this, such as a zero one, would give `r` an excessive learning rate


def _decompose(kernel: Kernel, key: Array) -> Factors:
    window, tap_count = kernel.shape[:-2], math.prod(kernel.shape[:-2])
    if _has_rgb_input(kernel):
        q = _apply_whitening_matrix(kernel, power=-1)
    else:
        q = kernel / _compute_tap_scales(window).reshape(*window, 1, 1).astype(kernel.dtype)
    mean_square = _compute_squared_norm(q) / tap_count
    diagonal = jnp.sqrt(jnp.where(mean_square > MIN_MEAN_SQUARE, mean_square, 1))
    return {"kernel": q, "r": diagonal * jnp.eye(tap_count, dtype=kernel.dtype)}


def _compose(factors: Factors) -> Kernel:
    q, r = factors["kernel"], factors["r"]
    tap_matrix = r * lax.rsqrt(_compute_squared_norm(r) / len(r) + EPSILON)
    if not _has_rgb_input(q):
        tap_matrix *= _compute_tap_scales(q.shape[:-2])[None].astype(r.dtype)
    product = contract_factors(tap_matrix, q.reshape(-1, *q.shape[-2:])).reshape(q.shape)
    return _apply_whitening_matrix(product, power=1) if _has_rgb_input(q) else product


def _has_rgb_input(kernel: Kernel) -> bool:
    return kernel.ndim == 4 and kernel.shape[-2] == RGB_CHANNEL_COUNT


def _compute_squared_norm(array: Array) -> Float[Array, ""]:
    return jnp.sum((array * array.conj()).real)


def _apply_whitening_matrix(kernel: Kernel, power: int) -> Kernel:
    """Multiplies an RGB kernel by `P ** power`."""
    matrix = _compute_whitening_matrix(kernel.shape[:-2], power).astype(kernel.dtype)
    return einsum("rs,so->ro", matrix, kernel.reshape(len(matrix), -1)).reshape(kernel.shape)


@functools.cache
def _compute_whitening_matrix(window: Shape, power: int) -> Float[np.ndarray, "rows rows"]:
    """Returns `P ** power`, with a row for each tap and color, from a model of the covariance of patches."""
    positions = _get_tap_positions(window)
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    spatial = np.exp(-CORRELATION_DECAY * distances**CORRELATION_EXPONENT) + NOISE_VARIANCE * np.eye(
        len(positions)
    )
    color = np.eye(RGB_CHANNEL_COUNT) + (LUMINANCE_VARIANCE_RATIO - 1) / RGB_CHANNEL_COUNT
    eigenvalues, eigenvectors = np.linalg.eigh(np.kron(spatial, color))
    eigenvalues /= np.exp(np.log(eigenvalues).mean())
    return (eigenvectors * eigenvalues ** (-power / 2)) @ eigenvectors.T


def _compute_tap_scales(window: Shape) -> Float[np.ndarray, "taps"]:
    """Returns the diagonal of `P`. Its square falls linearly from the center of each axis, and has mean 1."""
    radii = np.maximum(np.subtract(window, 1) / 2, 0.5)
    weights = np.interp(abs(_get_tap_positions(window) / radii - 1), (0, 1), (CENTER_RATIO, 1)).prod(axis=1)
    return np.sqrt(weights / weights.mean())


def _get_tap_positions(window: Shape) -> Int[np.ndarray, "taps axes"]:
    return np.indices(window).reshape(len(window), -1).T


def _get_matrices(factors: Factors) -> Factors:
    return {"kernel": reshape_to_matrix(factors["kernel"]), "r": factors["r"]}


WHITENED = Method(_decompose, _compose, get_single_tap_reason, _get_matrices, sharded=("kernel",))
