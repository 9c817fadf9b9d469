"""The paper's factorizations (Li and Li, 2023), and LU, which it mentions but does not evaluate.

A kernel with `n` taps, `c` inputs and `d` outputs is reshaped to a `c*d x n` matrix `A`: one row per
channel pair, one column per tap. With `k = min(c*d, n)`:

    tqrd    A = Q R        q (k, c, d)    r (k, *window)
    rsvd    A = U S Vᵀ     u (k, c, d)    s (k, k)    vt (k, *window)
    lu      A = L U        l (k, c, d)    u (k, *window)

Every entry of every factor is trained, with no triangular, diagonal or orthogonality constraint. The channel
factor (`q`, `u` or `l`) is stored transposed, so the product has Flax's layout without a copy.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from ovp_jax.factors.method import Factors, Kernel, Method
from ovp_jax.ops import matmul, mix_taps


def _decompose_tqrd(kernel: Kernel, key: Array) -> Factors:
    q, r = _make_full_rank(*jnp.linalg.qr(reshape_to_matrix(kernel)))
    return {"q": q.T.reshape(-1, *kernel.shape[-2:]), "r": r.reshape(-1, *kernel.shape[:-2])}


def _compose_tqrd(factors: Factors) -> Kernel:
    return contract_factors(factors["r"], factors["q"])


def _decompose_rsvd(kernel: Kernel, key: Array) -> Factors:
    u, singular_values, vt = jnp.linalg.svd(reshape_to_matrix(kernel), full_matrices=False)
    u, s = _make_full_rank(u, jnp.diag(singular_values))
    return {"u": u.T.reshape(-1, *kernel.shape[-2:]), "s": s, "vt": vt.reshape(-1, *kernel.shape[:-2])}


def _compose_rsvd(factors: Factors) -> Kernel:
    vt = factors["vt"]
    tap_factor = matmul(factors["s"], vt.reshape(len(vt), -1))
    return contract_factors(tap_factor.reshape(vt.shape), factors["u"])


def _decompose_lu(kernel: Kernel, key: Array) -> Factors:
    packed, _, permutation = lax.linalg.lu(reshape_to_matrix(kernel))
    pair_count, rank = len(packed), min(packed.shape)
    lower = jnp.tril(packed[:, :rank], -1) + jnp.eye(pair_count, rank, dtype=kernel.dtype)
    lower = jnp.zeros_like(lower).at[permutation].set(lower)
    # L's entries are of order one, which would multiply U's effective learning rate by `pair_count`.
    column_norms = jnp.linalg.norm(lower, axis=0, keepdims=True)
    lower, upper = _make_full_rank(lower / column_norms, jnp.triu(packed[:rank]) * column_norms.T)
    return {"l": lower.T.reshape(-1, *kernel.shape[-2:]), "u": upper.reshape(-1, *kernel.shape[:-2])}


def _compose_lu(factors: Factors) -> Kernel:
    return contract_factors(factors["u"], factors["l"])


def _make_full_rank(
    channel_factor: Inexact[Array, "pairs k"], tap_factor: Inexact[Array, "k taps"]
) -> tuple[Array, Array]:
    """Returns factors with the same product, moving any rank deficiency into `channel_factor`.

    The gradient of `channel_factor` is multiplied by `tap_factor`, so a zero kernel would barely train. The
    paper reinitializes such a kernel, but a given kernel must be preserved. Full-rank factors are unchanged.
    """
    u, singular_values, vt = jnp.linalg.svd(tap_factor, full_matrices=False)
    null_basis = jnp.where(singular_values[None] <= 1e-6 * singular_values[0], u, 0)
    scale = jnp.where(singular_values[0] > 0, singular_values[0], 1)
    full_rank_factor = tap_factor + scale * matmul(null_basis, vt)
    return channel_factor - matmul(matmul(channel_factor, null_basis), null_basis.conj().T), full_rank_factor


def reshape_to_matrix(kernel: Kernel) -> Inexact[Array, "pairs taps"]:
    return kernel.reshape(-1, kernel.shape[-2] * kernel.shape[-1]).T


def contract_factors(
    tap_factor: Inexact[Array, "k *window"], channel_factor: Inexact[Array, "k inputs outputs"]
) -> Kernel:
    product = mix_taps(tap_factor.reshape(len(tap_factor), -1), channel_factor)
    return product.reshape(*tap_factor.shape[1:], *channel_factor.shape[1:])


TQRD = Method(_decompose_tqrd, _compose_tqrd, sharded=("q",))
RSVD = Method(_decompose_rsvd, _compose_rsvd, sharded=("u",))
LU = Method(_decompose_lu, _compose_lu, sharded=("l",))
