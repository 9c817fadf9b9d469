"""A thin QR, scaled so that it trains at the plain layer's learning rate and weight decay.

With the kernel reshaped to a matrix `A = Q R`, as in `matrix.py`, and `d` outputs:

    A = q (I + s r)        q (*window, c, d)    r (n, n)        s = 1 / (4 sqrt(d))

`q` is initialized to `‖R‖ Q` and `I + s r` to `R / ‖R‖`, in the spectral norm. For a gradient `G`, one SGD
step changes `A` by about `-learning_rate (G RᵀR / ‖R‖² + s² q qᵀ G)`:

- The first term multiplies the learning rate by between 2/3 and 1, for a kernel of any scale and rank.
- `s` makes the second term independent of the width. It adds `1 / (16 n)` at LeCun's initialization. A
  larger `s` lowers the maximum stable learning rate of narrow and of depthwise layers.
- Weight decay moves `I + s r` toward the identity and not toward zero, so the kernel decays once.

`q` is stored under the name "kernel" and in the kernel's shape, so that an optimizer mask or a sharding rule
that selects kernels by name or by rank selects it.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from ovp_jax.factors.method import Factors, Kernel, Method, Shape, einsum
from ovp_jax.factors.methods.matrix import contract_factors, reshape_to_matrix

MAX_EIGENVALUE_RATIO = 1.5  # of RᵀR, whose eigenvalues are the learning rate multipliers


def _get_scale(kernel_shape: Shape) -> float:
    return 1 / (4 * math.sqrt(kernel_shape[-1]))


def _decompose(kernel: Kernel, key: Array) -> Factors:
    """Returns the QR of `A` stacked on `sqrt(damping) I`, as in ridge regression. The product is still `A`.

    `damping` is the minimum that satisfies `MAX_EIGENVALUE_RATIO`. It is zero for a wide random kernel, and
    positive for a narrow, trained or rank-deficient one.
    """
    matrix = reshape_to_matrix(kernel)
    identity = jnp.eye(matrix.shape[1], dtype=kernel.dtype)
    # The product does not depend on the eigenvalues, and `sqrt(damping)` has no derivative at zero.
    eigenvalues = jnp.linalg.eigvalsh(lax.stop_gradient(einsum("ms,mt->st", matrix.conj(), matrix)))
    smallest, largest = eigenvalues[0], eigenvalues[-1]
    damping = jnp.maximum(largest - MAX_EIGENVALUE_RATIO * smallest, 0) / (MAX_EIGENVALUE_RATIO - 1)
    damping = jnp.where(largest > 0, damping, 1)
    q, r = jnp.linalg.qr(jnp.concatenate([matrix, jnp.sqrt(damping) * identity]))
    # The signs make the diagonal of R positive, and so R / ‖R‖ close to the identity.
    signed_norms = jnp.sign(jnp.diagonal(r))[:, None] * jnp.sqrt(largest + damping)
    return {
        "kernel": (q[: len(matrix)].T * signed_norms).reshape(kernel.shape),
        "r": (r / signed_norms - identity) / _get_scale(kernel.shape),
    }


def _get_tap_matrix(factors: Factors) -> Inexact[Array, "taps taps"]:
    r = factors["r"]
    return jnp.eye(len(r), dtype=r.dtype) + _get_scale(factors["kernel"].shape) * r


def _compose(factors: Factors) -> Kernel:
    q = factors["kernel"]
    return contract_factors(_get_tap_matrix(factors), q.reshape(-1, *q.shape[-2:])).reshape(q.shape)


def _get_matrices(factors: Factors) -> Factors:
    return {"kernel": reshape_to_matrix(factors["kernel"]), "r": _get_tap_matrix(factors)}


SCALED_QR = Method(_decompose, _compose, matrices=_get_matrices, sharded=("kernel",))
