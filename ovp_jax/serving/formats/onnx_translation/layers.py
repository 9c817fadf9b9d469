"""Convolutions and matrix products."""

import string
from typing import Any

import numpy as np

from ovp_jax.inference.folding import get_channel_axes, is_per_channel
from ovp_jax.inference.graph import Node
from ovp_jax.serving.formats.onnx_translation.builder import (
    GraphBuilder,
    Translator,
    UnsupportedError,
)
from ovp_jax.serving.formats.onnx_translation.shapes import add_padding


def fuse_bias(builder: GraphBuilder, addition: Node) -> str | None:
    """Emits one fused operator if `addition` adds a bias to a layer's output. Otherwise returns None."""
    layer, bias = addition.inputs
    axes = get_channel_axes(layer)
    if not axes or builder.consumer_counts[layer] > 1 or not is_per_channel(bias, layer):
        return None
    vector = np.broadcast_to(bias.params["value"].ravel(), layer.shape[axes.output])
    if layer.operation == "dot_general":
        return _translate_dot(builder, layer, vector) if layer.ndim == 2 else None
    return _translate_convolution(builder, layer, vector)


def _translate_convolution(builder: GraphBuilder, node: Node, *bias: np.ndarray) -> str:
    (x, kernel), params = node.inputs, node.params
    if params["batch_group_count"] != 1:
        raise UnsupportedError(f"batch_group_count={params['batch_group_count']}")
    if set(params["lhs_dilation"]) != {1}:
        return _add_transposed_convolution(builder, node, *bias)
    padding = np.array(params["padding"])
    return builder.add_node(
        "Conv",
        add_padding(builder, x, [(0, 0), (0, 0), *np.minimum(padding, 0)]),
        kernel,
        *bias,
        **get_window_attributes(kernel.shape[2:], params["window_strides"], params["rhs_dilation"], padding),
        **({"group": group_count} if (group_count := params["feature_group_count"]) > 1 else {}),
    )


def _add_transposed_convolution(builder: GraphBuilder, node: Node, *bias: np.ndarray) -> str:
    (x, kernel), params = node.inputs, node.params
    if kernel.operation != "constant" or set(params["window_strides"]) != {1}:
        raise UnsupportedError("lhs_dilation, and also strides or a kernel that depends on the input")
    group_count, (output_count, input_count, *window) = params["feature_group_count"], kernel.shape
    # ONNX stores the kernel of the convolution whose gradient this is, and crops the full output.
    weights = np.flip(kernel.params["value"], tuple(range(2, kernel.ndim)))
    weights = weights.reshape(group_count, -1, input_count, *window).swapaxes(1, 2)
    cropping = ((np.array(window) - 1) * params["rhs_dilation"])[:, None] - np.array(params["padding"])
    has_margin = np.any(cropping < 0)  # outputs that no input reaches, which hold only the bias
    y = builder.add_node(
        "ConvTranspose",
        x,
        weights.reshape(-1, output_count // group_count, *window),
        *(() if has_margin else bias),
        group=group_count,
        **get_window_attributes(window, params["lhs_dilation"], params["rhs_dilation"], cropping),
    )
    y = add_padding(builder, y, [(0, 0), (0, 0), *np.maximum(-cropping, 0)])
    return builder.add_node("Add", y, bias[0].reshape(-1, *[1] * len(window))) if bias and has_margin else y


def get_window_attributes(window: Any, strides: Any, dilations: Any, padding: np.ndarray) -> dict[str, Any]:
    """Returns the attributes of a convolution or a pool. Negative padding is left to the caller."""
    attributes = {"kernel_shape": window, "strides": strides, "pads": np.maximum(padding, 0).ravel("F")}
    if set(dilations) != {1}:
        attributes["dilations"] = dilations
    return {name: list(map(int, values)) for name, values in attributes.items()}


def _translate_dot(builder: GraphBuilder, node: Node, *bias: np.ndarray) -> str:
    (x, y), ((x_axes, y_axes), (x_batch_axes, y_batch_axes)) = node.inputs, node.params["dimension_numbers"]
    if y.ndim == 2 and tuple(x_axes) == (x.ndim - 1,) and not x_batch_axes:
        if x.ndim == 2:
            return builder.add_node("Gemm", x, y, *bias, transB=int(y_axes[0]))
        if y.operation == "constant":
            return builder.add_node("MatMul", x, np.moveaxis(y.params["value"], y_axes[0], 0))
    x_letters, y_letters = string.ascii_lowercase[: x.ndim], list(string.ascii_lowercase[x.ndim :][: y.ndim])
    for x_axis, y_axis in zip((*x_axes, *x_batch_axes), (*y_axes, *y_batch_axes), strict=True):
        y_letters[y_axis] = x_letters[x_axis]
    output_letters = [x_letters[axis] for axis in x_batch_axes]
    output_letters += [
        letter for letter in (*x_letters, *y_letters) if (letter in x_letters) != (letter in y_letters)
    ]
    equation = f"{x_letters},{''.join(y_letters)}->{''.join(output_letters)}"
    product = builder.add_node("Einsum", x, y, equation=equation)
    return builder.add_node("Add", product, *bias) if bias else product


TRANSLATORS: dict[str, Translator] = {
    "conv_general_dilated": _translate_convolution,
    "dot_general": _translate_dot,
}
