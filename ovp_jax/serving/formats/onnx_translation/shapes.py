"""Primitives that rearrange or repeat an array."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from onnx import helper

from ovp_jax.inference.graph import Node, is_plain_reshape
from ovp_jax.serving.formats.onnx_translation.builder import (
    GraphBuilder,
    Operand,
    Translator,
    UnsupportedError,
)


def add_reshape(builder: GraphBuilder, x: Operand, shape: Sequence[Any]) -> str:
    """Reshapes `x` to `shape`, which may have symbolic dimensions."""
    while isinstance(x, Node) and _is_pure_reshape(x):
        x = x.inputs[0]
    if isinstance(x, Node) and x.shape == tuple(shape):
        return builder.get_name(x)
    sizes = [-1 if jax.export.is_symbolic_dim(size) else size for size in shape]
    return builder.add_node("Reshape", x, sizes if sizes.count(-1) < 2 else _add_shape(builder, shape))


def add_padding(builder: GraphBuilder, x: Operand, padding: ArrayLike, *value: Operand) -> str:
    """Pads each axis of `x` by a (low, high) pair, with zero or `value`. A negative amount crops."""
    amounts = np.ravel(padding, "F").tolist()
    return builder.add_node("Pad", x, amounts, *value) if any(amounts) else builder.get_name(x)


def get_aligned_shape(broadcast: Node) -> tuple[Any, ...]:
    """Returns the shape of the operand of `broadcast_in_dim`, with size 1 along the axes that it lacks."""
    sizes = dict(zip(broadcast.params["broadcast_dimensions"], broadcast.inputs[0].shape, strict=True))
    return tuple(sizes.get(axis, 1) for axis in range(broadcast.ndim))


def _is_pure_reshape(node: Node) -> bool:
    if node.operation == "broadcast_in_dim":
        return get_aligned_shape(node) == node.shape
    return node.operation == "squeeze" or is_plain_reshape(node)


def _add_shape(builder: GraphBuilder, shape: Sequence[Any]) -> Operand:
    """Returns `shape` as a vector. Multiples of the batch size are computed from the graph's input."""
    multiples = [_get_batch_multiple(size) for size in shape]
    offsets = [0 if multiple else size for size, multiple in zip(shape, multiples, strict=True)]
    if not any(multiples):
        return offsets
    batch_size = builder.add_node("Shape", builder.input_name, end=1)
    return builder.add_node("Add", builder.add_node("Mul", batch_size, multiples), offsets)


def _get_batch_multiple(size: Any) -> int:
    if not jax.export.is_symbolic_dim(size):
        return 0
    (batch_size,) = jax.export.symbolic_shape("batch", scope=size.scope)
    multiple, remainder = divmod(size, batch_size)
    if jax.export.is_symbolic_dim(multiple) or remainder != 0:
        raise UnsupportedError(f"a dimension of size {size}")
    return multiple


def _translate_reshape(builder: GraphBuilder, node: Node) -> str:
    x: Operand = node.inputs[0]
    if node.operation == "reshape" and node.params["dimensions"] is not None:
        x = builder.add_node("Transpose", x, perm=node.params["dimensions"])
    return add_reshape(builder, x, node.shape)


def _translate_broadcast(builder: GraphBuilder, node: Node) -> str:
    shape = get_aligned_shape(node)
    repeats = [1 if old == new else new for old, new in zip(shape, node.shape, strict=True)]
    x = add_reshape(builder, node.inputs[0], shape)
    return x if shape == node.shape else builder.add_node("Expand", x, _add_shape(builder, repeats))


def _translate_stack(builder: GraphBuilder, node: Node) -> str:
    axis = node.params["axis"]
    return builder.add_node(
        "Concat", *(builder.add_node("Unsqueeze", x, [axis]) for x in node.inputs), axis=axis
    )


def _translate_tile(builder: GraphBuilder, node: Node) -> str:
    return builder.add_node("Tile", *node.inputs, _add_shape(builder, node.params["reps"]))


def _translate_pad(builder: GraphBuilder, node: Node) -> str:
    (x, value), config = node.inputs, node.params["padding_config"]
    if any(jax.export.is_symbolic_dim(size) for sizes in config for size in sizes):
        raise UnsupportedError("an amount that depends on the batch size")
    if any(interior for _, _, interior in config):
        raise UnsupportedError("interior padding")
    is_zero = value.operation == "constant" and value.params["value"] == 0
    return add_padding(builder, x, [sizes[:2] for sizes in config], *([] if is_zero else [value]))


def _translate_dimension(builder: GraphBuilder, node: Node) -> str:
    size = add_reshape(builder, _add_shape(builder, [node.params["dim"]]), ())
    return builder.add_node("Cast", size, to=helper.np_dtype_to_tensor_dtype(node.dtype))


TRANSLATORS: dict[str, Translator] = {
    "broadcast_in_dim": _translate_broadcast,
    "concatenate": lambda builder, node: builder.add_node(
        "Concat", *node.inputs, axis=node.params["dimension"]
    ),
    "dim_as_value": _translate_dimension,
    "pad": _translate_pad,
    "reshape": _translate_reshape,
    "squeeze": _translate_reshape,
    "stack": _translate_stack,
    "tile": _translate_tile,
    "transpose": lambda builder, node: builder.add_node(
        "Transpose", *node.inputs, perm=node.params["permutation"]
    ),
}
