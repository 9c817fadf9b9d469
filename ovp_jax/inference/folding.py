"""Folds per-channel affine maps, such as BatchNorm, into the convolution or dense layer before them."""

import operator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from ovp_jax.inference.graph import Node, count_consumers, rewrite_graph, sort_nodes
from ovp_jax.inference.tracing import trace_function

AFFINE_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


class ChannelAxes(NamedTuple):
    """The axis of the output channels in a layer's output and in its kernel."""

    output: int
    kernel: int


def get_channel_axes(node: Node) -> ChannelAxes | None:
    """Returns the channel axes of a convolution or dense layer with a static float32 kernel, or else None."""
    if node.is_static or len(node.inputs) != 2 or not node.inputs[1].is_static:
        return None
    if any(operand.dtype != jnp.float32 for operand in node.inputs):
        return None
    if node.operation == "conv_general_dilated":
        dimensions = node.params["dimension_numbers"]
        return ChannelAxes(dimensions.out_spec[1], dimensions.rhs_spec[0])
    if node.operation == "dot_general" and node.inputs[1].ndim == 2:
        (_, contracted_axes), (_, batch_axes) = node.params["dimension_numbers"]
        if len(contracted_axes) == 1 and not batch_axes:
            return ChannelAxes(node.ndim - 1, 1 - contracted_axes[0])
    return None


def is_per_channel(operand: Node, layer: Node) -> bool:
    """Returns whether `operand` is static, and varies along no axis but the output channels of `layer`."""
    axes = get_channel_axes(layer)
    return (
        axes is not None
        and operand.is_static
        and all(
            size == 1 or (axis == axes.output and size == layer.shape[axis])
            for axis, size in enumerate(operand.shape)
        )
    )


def fold_affine_maps(output: Node) -> Node:
    """Rewrites each layer, and the per-channel arithmetic after it, as one layer and at most one addition.

    Args:
      output: the output of a graph.

    Returns:
      The output of an equivalent graph. An operation is folded only if nothing else reads its operand.
    """
    consumer_counts = count_consumers(sort_nodes([output]))
    biased_layers: dict[Node, tuple[Node, Node | None]] = {}

    def fold_node(original: Node, node: Node) -> Node:
        if node.operation not in AFFINE_OPERATORS:
            return node
        index = int(node.operation in ("add", "mul") and node.inputs[0].is_static)
        source, operand = node.inputs[index], node.inputs[1 - index]
        layer, bias = biased_layers.get(source, (source, None))
        if consumer_counts[original.inputs[index]] > 1 or not is_per_channel(operand, layer):
            return node
        if node.operation in ("mul", "div"):
            layer = _scale_kernel(layer, node.operation, operand)
        if bias is not None:
            bias = trace_function(AFFINE_OPERATORS[node.operation], bias, operand)
        elif node.operation in ("add", "sub"):
            bias = operand if node.operation == "add" else trace_function(operator.neg, operand)
        folded = layer if bias is None else trace_function(operator.add, layer, bias)
        biased_layers[folded] = layer, bias
        return folded

    return rewrite_graph(output, fold_node)


def _scale_kernel(layer: Node, operation: str, factor: Node) -> Node:
    (x, kernel), axes = layer.inputs, get_channel_axes(layer)
    assert axes is not None
    shape = [-1 if axis == axes.kernel else 1 for axis in range(kernel.ndim)]
    kernel = trace_function(
        lambda kernel, factor: AFFINE_OPERATORS[operation](kernel, jnp.reshape(factor, shape)), kernel, factor
    )
    return replace(layer, inputs=(x, kernel))
