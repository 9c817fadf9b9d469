"""Elementwise primitives, from which activations and normalizations are composed."""

from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from ovp_jax.inference.graph import Node
from ovp_jax.serving.formats.onnx_translation import layers, reductions
from ovp_jax.serving.formats.onnx_translation.builder import (
    GraphBuilder,
    Operand,
    Translator,
    UnsupportedError,
    get_scalar,
)
from ovp_jax.serving.formats.onnx_translation.shapes import add_reshape, get_aligned_shape

OPERATORS = {
    **{name: name.title() for name in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "mul", "neg")},
    **{name: name.title() for name in ("pow", "sign", "sin", "sqrt", "sub", "tanh")},
    **{"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"},
    **{"add_any": "Add", "logistic": "Sigmoid"},
}


def _get_operands(builder: GraphBuilder, node: Node) -> list[Operand]:
    """Returns the inputs of `node`, without the explicit broadcasts that ONNX would repeat implicitly."""
    if not any(x.shape == node.shape and x.operation != "broadcast_in_dim" for x in node.inputs):
        return list(node.inputs)
    return [
        add_reshape(builder, x.inputs[0], get_aligned_shape(x)) if x.operation == "broadcast_in_dim" else x
        for x in node.inputs
    ]


def _translate_directly(op_type: str, builder: GraphBuilder, node: Node) -> str:
    return builder.add_node(op_type, *_get_operands(builder, node))


def _translate_logical(builder: GraphBuilder, node: Node) -> str:
    if node.dtype != bool:
        raise UnsupportedError(f"dtype {node.dtype}")
    return _translate_directly(node.operation.title(), builder, node)


def _translate_add(builder: GraphBuilder, node: Node) -> str:
    return layers.fuse_bias(builder, node) or _translate_directly("Add", builder, node)


def _translate_div(builder: GraphBuilder, node: Node) -> str:
    return (
        reductions.fuse_mean(builder, node)
        or _fuse_hard_sigmoid(builder, node)
        or _translate_directly("Div", builder, node)
    )


def _match_scalar_operation(node: Node, operation: str) -> tuple[Node, Any] | None:
    """Returns `(x, scalar)` if `node` is the commutative float32 `operation` of `x` and a constant scalar."""
    if node.operation != operation or node.dtype != np.float32:
        return None
    x, constant = sorted(node.inputs, key=lambda operand: operand.is_static)
    scalar = get_scalar(constant)
    return None if scalar is None or x.shape != node.shape else (x, scalar)


def _match_clip(node: Node) -> tuple[Node, Any, Any] | None:
    """Returns `(x, low, high)` if `node` is `min(max(x, low), high)`, as `relu6` is."""
    upper = _match_scalar_operation(node, "min")
    lower = upper and _match_scalar_operation(upper[0], "max")
    return (*lower, upper[1]) if upper and lower else None


def _fuse_hard_sigmoid(builder: GraphBuilder, division: Node) -> str | None:
    """Emits `clip(x + shift, 0, high) / high` as one operator, which runtimes fuse into a convolution."""
    numerator, divisor = division.inputs
    if numerator.shape != division.shape or not (clip := _match_clip(numerator)):
        return None
    shifted, low, high = clip
    if not low == 0 < high < np.inf or get_scalar(divisor) != high:
        return None
    x, shift = _match_scalar_operation(shifted, "add") or (shifted, 0)
    return builder.add_node("HardSigmoid", x, alpha=1 / float(high), beta=float(shift / high))


def _translate_extremum(builder: GraphBuilder, node: Node) -> str:
    """Emits Relu or Clip for constant bounds, since runtimes fuse those into a convolution."""
    if clip := _match_clip(node):
        return builder.add_node("Clip", clip[0], *map(np.asarray, clip[1:]))
    if not (match := _match_scalar_operation(node, node.operation)):
        return _translate_directly(node.operation.title(), builder, node)
    x, bound = match
    if node.operation == "min":
        return builder.add_node("Clip", x, "", np.asarray(bound))
    if bound == 0:
        return reductions.fuse_relu(builder, x) or builder.add_node("Relu", x)
    return builder.add_node("Clip", x, np.asarray(bound))


def _translate_select(builder: GraphBuilder, node: Node) -> str:
    if node.inputs[0].dtype != bool or len(node.inputs) != 3:
        raise UnsupportedError("an integer selector")
    condition, if_false, if_true = _get_operands(builder, node)
    return builder.add_node("Where", condition, if_true, if_false)


def _translate_power(builder: GraphBuilder, node: Node) -> str:
    (x,), exponent = node.inputs, node.params.get("y", 2)
    if exponent not in (2, 3):
        return builder.add_node("Pow", x, np.array(exponent, node.dtype))
    square = builder.add_node("Mul", x, x)
    return square if exponent == 2 else builder.add_node("Mul", square, x)


def _translate_clamp(builder: GraphBuilder, node: Node) -> str:
    low, x, high = node.inputs
    return builder.add_node("Min", builder.add_node("Max", x, low), high)


def _create_one(node: Node) -> np.ndarray:
    return np.ones((), node.dtype)


TRANSLATORS: dict[str, Translator] = {
    **{name: partial(_translate_directly, op_type) for name, op_type in OPERATORS.items()},
    **dict.fromkeys(("and", "not", "or"), _translate_logical),
    **dict.fromkeys(("max", "min"), _translate_extremum),
    **dict.fromkeys(("integer_pow", "square"), _translate_power),
    "add": _translate_add,
    "clamp": _translate_clamp,
    "div": _translate_div,
    "select_n": _translate_select,
    "convert_element_type": lambda builder, node: builder.add_node(
        "Cast", *node.inputs, to=helper.np_dtype_to_tensor_dtype(node.dtype)
    ),
    "erfc": lambda builder, node: builder.add_node(
        "Sub", _create_one(node), builder.add_node("Erf", *node.inputs)
    ),
    "expm1": lambda builder, node: builder.add_node(
        "Sub", builder.add_node("Exp", *node.inputs), _create_one(node)
    ),
    "is_finite": lambda builder, node: builder.add_node(
        "Less", builder.add_node("Abs", *node.inputs), np.array(np.inf, np.float32)
    ),
    "log1p": lambda builder, node: builder.add_node(
        "Log", builder.add_node("Add", *node.inputs, _create_one(node))
    ),
    "ne": lambda builder, node: builder.add_node("Not", builder.add_node("Equal", *node.inputs)),
    "rsqrt": lambda builder, node: builder.add_node("Reciprocal", builder.add_node("Sqrt", *node.inputs)),
}
