"""`einsum` with a constant that is mostly zeros: each output is a weighted sum of a few gathered blocks.

It is a primitive so that its transpose is also a gather. JAX's default transpose is a slow scatter.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from ovp_jax.ops.cpu.barriers import call_without_fusion
from ovp_jax.ops.matmul import get_accumulation_dtype


def sparse_einsum(subscripts: str, constant: np.ndarray, x: Array, dtype: Any) -> Array:
    """Contracts the leading axes of `x` with the sparse array `constant`.

    `sparse_einsum("ah,hw->wa", c, x, dtype)` equals `jnp.einsum("ah,hw...->wa...", c, x).astype(dtype)`.
    """
    constant_axes, input_axes, output_axes = subscripts.replace("->", ",").split(",")
    sizes = dict(zip(input_axes + constant_axes, x.shape[: len(input_axes)] + constant.shape, strict=True))
    return _sparse_einsum_p.bind(
        x, spec=_EinsumSpec(constant, constant_axes, input_axes, output_axes, sizes), dtype=dtype
    )


@dataclass(frozen=True, eq=False)
class _EinsumSpec:
    """The constant; the subscripts of the constant, the input and the output; and each subscript's size."""

    constant: np.ndarray
    constant_axes: str
    input_axes: str
    output_axes: str
    sizes: dict[str, int]

    def __repr__(self) -> str:
        return f"{self.constant_axes},{self.input_axes}->{self.output_axes}"

    def get_shape(self, subscripts: str) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in subscripts)

    def get_output_shape(self, x: Any) -> tuple[int, ...]:
        return self.get_shape(self.output_axes) + x.shape[len(self.input_axes) :]

    def build_terms(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns, for each term of the sums, the input block index and the weight of each output block."""
        contracted_axes = "".join(axis for axis in self.input_axes if axis not in self.output_axes)
        batch_axes = "".join(axis for axis in self.input_axes if axis in self.output_axes)
        new_axes = "".join(axis for axis in self.output_axes if axis not in self.input_axes)
        matrix = self._reshape_to_matrix(self.constant, self.constant_axes, new_axes, contracted_axes)
        blocks = self._reshape_to_matrix(
            np.arange(math.prod(self.get_shape(self.input_axes))),
            self.input_axes,
            contracted_axes,
            batch_axes,
        )

        term_count = max(1, np.count_nonzero(matrix, axis=1).max())
        columns = np.argsort(matrix == 0, kind="stable")[:, :term_count]
        weights = np.take_along_axis(matrix, columns, axis=1)
        columns = np.where(weights == 0, columns[:, :1], columns)  # padding terms reread a cached block

        def broadcast_to_outputs(table: np.ndarray) -> np.ndarray:
            table = np.broadcast_to(table, (len(matrix), blocks.shape[1]))
            return self._reshape_to_matrix(table, new_axes + batch_axes, self.output_axes, "").ravel()

        return [
            (broadcast_to_outputs(blocks[column]), broadcast_to_outputs(weight[:, None]))
            for column, weight in zip(columns.T, weights.T, strict=True)
        ]

    def _reshape_to_matrix(self, array: np.ndarray, subscripts: str, rows: str, columns: str) -> np.ndarray:
        transposed = np.einsum(f"{subscripts}->{rows}{columns}", array.reshape(self.get_shape(subscripts)))
        return transposed.reshape(math.prod(self.get_shape(rows)), -1)


def _gather_and_sum(x: Array, spec: _EinsumSpec, dtype: Any) -> Array:
    accumulation_dtype = get_accumulation_dtype(x.dtype)

    def compute_weighted_sum(blocks: Array) -> Array:
        first, *others = (
            blocks.at[np.uint32(index)].get(mode="promise_in_bounds").astype(accumulation_dtype)
            * np.expand_dims(weight.astype(accumulation_dtype), tuple(range(1, blocks.ndim)))
            for index, weight in spec.build_terms()
        )
        return sum(others, first).astype(dtype)

    blocks = x.reshape(math.prod(spec.get_shape(spec.input_axes)), *x.shape[len(spec.input_axes) :])
    y = call_without_fusion(compute_weighted_sum, blocks)  # fusing gathers would repeat work
    return y.reshape(spec.get_output_shape(x))


def _get_output_type(x: Any, spec: _EinsumSpec, dtype: Any) -> Any:
    return x.update(shape=spec.get_output_shape(x), dtype=dtype, sharding=x.sharding.update(spec=()))


def _sparse_einsum_transpose(cotangent: Array, x: Any, spec: _EinsumSpec, dtype: Any) -> list[Array]:
    transposed_spec = replace(spec, input_axes=spec.output_axes, output_axes=spec.input_axes)
    return [_sparse_einsum_p.bind(cotangent, spec=transposed_spec, dtype=x.aval.dtype)]


def _sparse_einsum_batch(arrays: Any, axes: Any, spec: _EinsumSpec, dtype: Any) -> tuple[Array, int]:
    x = jnp.moveaxis(arrays[0], axes[0], len(spec.input_axes))
    return _sparse_einsum_p.bind(x, spec=spec, dtype=dtype), len(spec.output_axes)


_sparse_einsum_p = Primitive("sparse_einsum")
_sparse_einsum_p.def_impl(_gather_and_sum)
_sparse_einsum_p.def_abstract_eval(_get_output_type)
ad.deflinear2(_sparse_einsum_p, _sparse_einsum_transpose)
batching.primitive_batchers[_sparse_einsum_p] = _sparse_einsum_batch
mlir.register_lowering(_sparse_einsum_p, mlir.lower_fun(_gather_and_sum, multiple_results=False))
