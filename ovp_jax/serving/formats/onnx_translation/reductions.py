"""Pooling and reductions."""

import math
from functools import partial

import numpy as np

from ovp_jax.inference.graph import Node
from ovp_jax.serving.formats.onnx_translation.builder import (
    GraphBuilder,
    Translator,
    UnsupportedError,
    get_scalar,
)
from ovp_jax.serving.formats.onnx_translation.layers import get_window_attributes
from ovp_jax.serving.formats.onnx_translation.shapes import add_padding, add_reshape, get_aligned_shape


def fuse_mean(builder: GraphBuilder, division: Node) -> str | None:
    """Emits a mean or an average pool, if `division` divides a sum by its term count. Otherwise None."""
    total, divisor = division.inputs
    if total.operation == "broadcast_in_dim" and get_aligned_shape(total) == total.shape:  # keepdims=True
        total = total.inputs[0]
    count = get_scalar(divisor)
    if count is None or division.shape != division.inputs[0].shape or division.dtype != np.float32:
        return None
    if total.operation == "reduce_window_sum" and count == math.prod(total.params["window_dimensions"]):
        name, shape = _add_pool("AveragePool", builder, total), total.shape
    elif total.operation == "reduce_sum":
        (x,), axes = total.inputs, total.params["axes"]
        if math.prod(x.shape[axis] for axis in axes) != count.item():
            return None
        if tuple(axes) == tuple(range(2, x.ndim)):
            name, shape = builder.add_node("GlobalAveragePool", x), (*x.shape[:2], *[1] * len(axes))
            if division.ndim == 2:
                return builder.add_node("Flatten", name)
        else:
            name, shape = builder.add_node("ReduceMean", x, axes=axes, keepdims=0), total.shape
    else:
        return None
    return name if shape == division.shape else add_reshape(builder, name, division.shape)


def fuse_relu(builder: GraphBuilder, pool: Node) -> str | None:
    """Emits the ReLU of a max pool before it, where runtimes fuse it into a convolution. Otherwise None."""
    if pool.operation != "reduce_window_max" or builder.consumer_counts[pool] > 1:
        return None
    return _add_pool("MaxPool", builder, pool, builder.add_node("Relu", *pool.inputs))


def _add_pool(op_type: str, builder: GraphBuilder, node: Node, operand: str | None = None) -> str:
    params, is_max = node.params, op_type == "MaxPool"
    if set(params["base_dilation"]) != {1} or (not is_max and set(params["window_dilation"]) != {1}):
        raise UnsupportedError("dilation")
    window, strides, dilations, padding = (
        np.array(params[name])
        for name in ("window_dimensions", "window_strides", "window_dilation", "padding")
    )
    is_spatial = (window > 1) | (strides > 1) | padding.any(axis=1)
    if node.ndim < 3 or np.sum(~is_spatial) < 2:
        raise UnsupportedError(f"window_dimensions={params['window_dimensions']}")
    leading_axes = np.flatnonzero(~is_spatial)[:2].tolist()
    axes = [axis for axis in range(node.ndim) if axis not in leading_axes]
    x = operand or builder.get_name(node.inputs[0])
    if np.any(padding < 0) or np.any(padding >= window[:, None]):  # which ONNX pools do not accept
        x, padding = (
            add_padding(builder, x, padding, np.array(-np.inf if is_max else 0, node.dtype)),
            0 * padding,
        )
    if leading_axes != [0, 1]:
        x = builder.add_node("Transpose", x, perm=leading_axes + axes)
    attributes = get_window_attributes(window[axes], strides[axes], dilations[axes], padding[axes])
    y = builder.add_node(op_type, x, **attributes, **({} if is_max else {"count_include_pad": 1}))
    if leading_axes != [0, 1]:
        y = builder.add_node("Transpose", y, perm=np.argsort(leading_axes + axes).tolist())
    return y


def _translate_window_sum(builder: GraphBuilder, node: Node) -> str:
    term_count = np.array(math.prod(node.params["window_dimensions"]), node.dtype)
    return builder.add_node("Mul", _add_pool("AveragePool", builder, node), term_count)


def _translate_reduction(op_type: str, builder: GraphBuilder, node: Node) -> str:
    (x,), axes = node.inputs, list(node.params["axes"])
    if not axes:
        return builder.get_name(x)
    if op_type == "ReduceSum":  # in opset 17, only this reduction takes its axes as an input
        return builder.add_node(op_type, x, axes, keepdims=0)
    return builder.add_node(op_type, x, axes=axes, keepdims=0)


TRANSLATORS: dict[str, Translator] = {
    "reduce_max": partial(_translate_reduction, "ReduceMax"),
    "reduce_min": partial(_translate_reduction, "ReduceMin"),
    "reduce_sum": partial(_translate_reduction, "ReduceSum"),
    "reduce_window_max": partial(_add_pool, "MaxPool"),
    "reduce_window_sum": _translate_window_sum,
}
