"""The product of a small matrix and a kernel-sized factor, which mixes the factor's taps.

cuDNN reads kernels as (outputs, taps, inputs). A matrix product would fix the layout to (taps, inputs,
outputs), so each step would transpose every kernel and its gradient. A GPU therefore uses elementwise
operations in cuDNN's layout, and XLA keeps the factor in that layout for all the steps of a scan.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from ovp_jax.ops.matmul import matmul
from ovp_jax.ops.platforms import is_gpu_backend

MAX_UNROLLED_RANK = 9


def mix_taps(
    matrix: Inexact[Array, "rank taps"], factor: Inexact[Array, "rank inputs outputs"]
) -> Inexact[Array, "taps inputs outputs"]:
    """Multiplies a factor by a small matrix along its first axis.

    Args:
      matrix: the weight of each slice of `factor` in each tap.
      factor: the kernel-sized factor.

    Returns:
      `einsum("kt,kio->tio", matrix, factor)`, in full precision.
    """
    if is_gpu_backend() and max(matrix.shape) <= MAX_UNROLLED_RANK:
        return jnp.moveaxis(_mix_outputs_first(matrix, jnp.moveaxis(factor, -1, 0)), 0, -1)
    return matmul(matrix.T, factor.reshape(len(factor), -1)).reshape(-1, *factor.shape[1:])


@jax.custom_jvp
def _mix_outputs_first(
    matrix: Inexact[Array, "rank taps"], factor: Inexact[Array, "outputs rank inputs"]
) -> Inexact[Array, "outputs taps inputs"]:
    terms = [matrix[None, index, :, None] * factor[:, index, None] for index in range(len(matrix))]
    return sum(terms[1:], terms[0])


@_mix_outputs_first.defjvp
def _mix_outputs_first_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Computes a JVP whose transpose is one elementwise fusion and one product batched over the outputs."""
    (matrix, factor), (matrix_tangent, factor_tangent) = primals, tangents
    factor_term = jnp.stack([(column[None, :, None] * factor_tangent).sum(1) for column in matrix.T], axis=1)
    matrix_tangents = jnp.broadcast_to(matrix_tangent, (len(factor), *matrix.shape))
    matrix_term = jnp.einsum("okt,oki->oti", matrix_tangents, factor)
    # Without the barrier, XLA slices the gradient before it is reshaped, and transposes each slice.
    return _mix_outputs_first(matrix, factor), lax.optimization_barrier(factor_term + matrix_term)
