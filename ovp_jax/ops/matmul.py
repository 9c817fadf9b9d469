"""A matrix product whose gradient uses XLA's fast CPU kernels.

The gradients of `a @ b` are `g @ bᵀ` and `aᵀ @ g`. On a CPU, XLA runs at a fraction of its usual throughput
if the left operand is transposed (before jax 0.12), and in float32 if either operand of a bfloat16 product
is. The custom JVP therefore transposes them in memory first.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from ovp_jax.ops.platforms import is_cpu_backend


def get_accumulation_dtype(dtype: Any) -> Any:
    """Returns float32 if `dtype` has fewer than 32 bits, otherwise `dtype`."""
    return jnp.dtype("float32") if dtype.itemsize < 4 else dtype


def matmul(
    a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"], precision: lax.PrecisionLike = "highest"
) -> Float[Array, "*batch m n"]:
    """Multiplies matrices, with a gradient that is fast on a CPU.

    Args:
      a: the left operand.
      b: the right operand, with the same batch axes.
      precision: as in `jnp.matmul`. The default costs nothing on a CPU, and prevents TF32 rounding if the
        program later runs on a GPU.

    Returns:
      `a @ b`.
    """
    if is_cpu_backend() and (jax.__version_info__ < (0, 12) or a.dtype == jnp.bfloat16):
        return _matmul(a, b, precision)
    return jnp.matmul(a, b, precision=precision)


def matmul_tall(
    rows: Float[Array, "m k"], kernel: Float[Array, "k n"], precision: lax.PrecisionLike = "highest"
) -> Float[Array, "m n"]:
    """Computes `rows @ kernel` for a `rows` that is too large to transpose in memory for the gradient.

    The kernel's gradient is a product of two tall matrices, which is faster with the narrower on the left.
    """
    if kernel.shape[0] <= kernel.shape[1]:
        return jnp.matmul(rows, kernel, precision=precision)
    return lax.dot_general(rows, _materialize_transpose(kernel), (((1,), (1,)), ((), ())), precision)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _matmul(a: Array, b: Array, precision: lax.PrecisionLike) -> Array:
    return jnp.matmul(a, b, precision=precision)


@partial(_matmul.defjvp, symbolic_zeros=True)
def _matmul_jvp(precision: lax.PrecisionLike, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    batch_axes, row_axis, column_axis = tuple(range(a.ndim - 2)), (a.ndim - 2,), (a.ndim - 1,)

    def contract_axes(left: Array, right: Array, axes: tuple) -> Array:
        return lax.dot_general(left, right, (axes, (batch_axes, batch_axes)), precision)

    terms = []
    if not isinstance(da, SymbolicZero):
        is_bfloat16 = b.dtype == jnp.bfloat16
        terms.append(
            contract_axes(
                da,
                _materialize_transpose(b) if is_bfloat16 else b,
                (column_axis, column_axis if is_bfloat16 else row_axis),
            )
        )
    if not isinstance(db, SymbolicZero):
        terms.append(contract_axes(_materialize_transpose(a), db, (row_axis, row_axis)))
    return _matmul(a, b, precision), sum(terms[1:], terms[0])


def _materialize_transpose(x: Array) -> Array:
    """Transposes `x` in memory. The barriers prevent fusion, and the extra axis prevents elision."""
    return lax.optimization_barrier(lax.optimization_barrier(x).mT[None])[0]
