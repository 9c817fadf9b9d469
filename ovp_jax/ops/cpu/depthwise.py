"""Depthwise convolution, on feature maps laid out (height, width, batch, channels).

Each pixel is then a contiguous block, and the output and both gradients are sums of products of gathered
blocks. Padding and strides affect only the constant indices, so no padded or dilated copy is made. The three
sums are the partial derivatives of one trilinear form, so one primitive computes them, and its transpose is
the same primitive with another `result`.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, Float, Int

from ovp_jax.ops.cpu.barriers import call_without_fusion
from ovp_jax.ops.cpu.cook_toom import Axis
from ovp_jax.ops.matmul import get_accumulation_dtype

# Blocks often map to the same cache sets, so a loop that reads more of them at once is several times slower.
MAX_TERMS_PER_PASS = 9
PIXELS_PER_ITERATION = 4

_ROLES = ("input", "kernel", "output")  # the primitive's operands are the two other than `result`, in order


def convolve_depthwise(
    x: Float[Array, "h w n c"], kernel: Float[Array, "kh kw 1 d"], axes: tuple[Axis, Axis]
) -> Float[Array, "oh ow n d"]:
    x = jnp.repeat(x, kernel.shape[-1] // x.shape[-1], axis=-1)
    # Within `shard_map`, both operands must vary over the same mesh axes.
    x, kernel = x + jnp.zeros_like(kernel, shape=()), kernel + jnp.zeros_like(x, shape=())
    return _depthwise_p.bind(x, kernel[:, :, 0], axes=axes, result="output")


class _Terms(NamedTuple):
    """The terms of the sum along one axis.

    Attributes:
      indices: the source index of each pixel of the result, clipped to the source.
      is_valid: whether the term exists at that pixel.
      taps: the kernel index, which repeats periodically along the result.
    """

    indices: Int[np.ndarray, "terms size"]
    is_valid: Bool[np.ndarray, "terms size"]
    taps: Int[np.ndarray, "terms period"]


def _build_terms(axis: Axis, transposed: bool) -> _Terms:
    """Builds the terms of the output or, if `transposed`, of the gradient of the input."""
    if transposed:
        positions = np.arange(axis.size) + axis.padding[0]
        taps = np.arange(0, axis.window, axis.stride)[:, None] + positions % axis.stride
        indices, source_size, period = (positions - taps) // axis.stride, axis.output_size, axis.stride
    else:
        taps = np.arange(axis.window)[:, None]
        indices, source_size, period = (
            np.arange(axis.output_size) * axis.stride + taps - axis.padding[0],
            axis.size,
            1,
        )
    is_valid = (indices >= 0) & (indices < source_size) & (taps < axis.window)
    used_terms = np.flatnonzero(is_valid.any(1)).tolist() or [0]  # on a small input, some read only padding
    tables = indices.clip(0, source_size - 1), is_valid, taps[:, :period].clip(max=axis.window - 1)
    return _Terms(*(table[used_terms[0] : used_terms[-1] + 1] for table in tables))


def _combine_axes(operation: np.ufunc, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Combines a table for each axis into one of shape (term, row, column)."""
    table = operation(rows[:, None, :, None], columns[None, :, None, :])
    return table.reshape(-1, *table.shape[2:])


def _gather_pixels(x: Float[Array, "h w *block"], indices: Any) -> Array:
    """Gathers by row-major pixel index, in at least float32."""
    blocks = x.reshape(-1, *x.shape[2:]).at[indices.astype(np.uint32)].get(mode="promise_in_bounds")
    return blocks.astype(get_accumulation_dtype(x.dtype))


def _apply_kernel(x: Array, kernel: Array, axes: tuple[Axis, Axis], transposed: bool) -> Array:
    """Computes the output or, if `transposed`, the gradient of the input from that of the output."""
    rows, columns = (_build_terms(axis, transposed) for axis in axes)
    accumulation_dtype = get_accumulation_dtype(x.dtype)
    indices = _combine_axes(np.add, rows.indices * x.shape[1], columns.indices)
    masks = _combine_axes(np.multiply, rows.is_valid, columns.is_valid).astype(accumulation_dtype)
    taps = _combine_axes(np.add, rows.taps * kernel.shape[1], columns.taps)
    height, width = indices.shape[1:]
    repeats = (-(-height // taps.shape[1]), -(-width // taps.shape[2]), 1)

    def add_terms(terms: np.ndarray, dtype: Any, x: Array, weights: Array, *partial_sums: Array) -> Array:
        products = [
            _gather_pixels(x, indices[term])
            * (jnp.tile(weights[index], repeats)[:height, :width] * masks[term, ..., None])[:, :, None]
            for index, term in enumerate(terms)
        ]
        return reduce(lax.add, [*partial_sums, *products]).astype(dtype)

    # The weights are an argument, so that passes with equally many terms share one compiled loop.
    partial_sums: list[Array] = []
    for terms in np.array_split(np.arange(len(taps)), -(-len(taps) // MAX_TERMS_PER_PASS)):
        dtype = x.dtype if terms[-1] == len(taps) - 1 else accumulation_dtype
        weights = _gather_pixels(kernel, taps[terms])
        partial_sums = [call_without_fusion(partial(add_terms, terms, dtype), x, weights, *partial_sums)]
    return partial_sums[0]


def _compute_kernel_gradient(x: Array, cotangent: Array, axes: tuple[Axis, Axis]) -> Array:
    """Accumulates over the pixels in a loop. XLA's reduction would read both operands once for each tap."""
    rows, columns = (_build_terms(axis, transposed=False) for axis in axes)
    accumulation_dtype = get_accumulation_dtype(x.dtype)
    indices = _combine_axes(np.add, rows.indices * x.shape[1], columns.indices)
    masks = _combine_axes(np.multiply, rows.is_valid, columns.is_valid).astype(accumulation_dtype)
    output_indices = np.broadcast_to(np.arange(indices[0].size).reshape(indices.shape[1:]), indices.shape)

    def split_pixels(table: np.ndarray) -> np.ndarray:
        """Reshapes (term, row, column) to (iteration, pixel, term), padding the last iteration."""
        table = table.reshape(len(table), -1).T
        table = np.pad(table, [(0, -len(table) % PIXELS_PER_ITERATION), (0, 0)])
        return table.reshape(-1, PIXELS_PER_ITERATION, table.shape[-1])

    def add_pixels(total: Array, tables: Any) -> tuple[Array, None]:
        for input_index, output_index, mask in zip(*tables, strict=True):
            total += (
                _gather_pixels(x, input_index) * _gather_pixels(cotangent, output_index) * mask[:, None, None]
            )
        return total, None

    zeros = jnp.zeros_like(x, accumulation_dtype, shape=(len(indices), *x.shape[2:]))
    total, _ = lax.scan(add_pixels, zeros, tuple(map(split_pixels, (indices, output_indices, masks))))
    gradient = total.sum(1).astype(x.dtype).reshape(len(rows.taps), len(columns.taps), -1)
    omitted_taps = [
        (terms.taps.min(), axis.window - 1 - terms.taps.max())
        for axis, terms in zip(axes, (rows, columns), strict=True)
    ]
    return jnp.pad(gradient, [*omitted_taps, (0, 0)])


@partial(jax.jit, static_argnames=("axes", "result"))
def _compute_result(first: Array, second: Array, *, axes: tuple[Axis, Axis], result: str) -> Array:
    if result == "output":
        return _apply_kernel(first, second, axes, transposed=False)
    if result == "input":
        return _apply_kernel(second, first, axes, transposed=True)
    return _compute_kernel_gradient(first, second, axes)


def _get_result_type(first: Any, second: Any, *, axes: tuple[Axis, Axis], result: str) -> Any:
    feature_map = second if result == "input" else first
    batch_size, channel_count = feature_map.shape[2:]
    shapes = {
        "input": (*(axis.size for axis in axes), batch_size, channel_count),
        "kernel": (*(axis.window for axis in axes), channel_count),
        "output": (*(axis.output_size for axis in axes), batch_size, channel_count),
    }
    sharding = feature_map.sharding.update(spec=())
    return feature_map.update(shape=shapes[result], sharding=sharding, weak_type=False)


def _transpose_operand(
    index: int, cotangent: Array, *operands: Any, axes: tuple[Axis, Axis], result: str
) -> Array:
    """Returns the cotangent of `operands[index]`."""
    roles = [role for role in _ROLES if role != result]
    arrays = dict(zip(roles, operands, strict=True)) | {result: cotangent}
    return _depthwise_p.bind(
        *(arrays[role] for role in _ROLES if role != roles[index]), axes=axes, result=roles[index]
    )


_depthwise_p = Primitive("depthwise_convolution")
_depthwise_p.def_impl(_compute_result)
_depthwise_p.def_abstract_eval(_get_result_type)
ad.defbilinear(_depthwise_p, partial(_transpose_operand, 0), partial(_transpose_operand, 1))
batching.primitive_batchers[_depthwise_p] = lambda arrays, batch_axes, **params: (
    jax.vmap(partial(_compute_result, **params), batch_axes)(*arrays),
    0,
)
mlir.register_lowering(_depthwise_p, mlir.lower_fun(_compute_result, multiple_results=False))
