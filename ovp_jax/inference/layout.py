"""Converts a graph's convolutions to one layout, and carries it through the operations between them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ovp_jax.inference.folding import get_channel_axes
from ovp_jax.inference.graph import Node, is_plain_reshape, sort_nodes
from ovp_jax.inference.tracing import trace_function

ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "ceil", "clamp", "convert_element_type", "cos", "div", "eq", "erf"),
    *("erfc", "exp", "expm1", "floor", "ge", "gt", "integer_pow", "le", "log", "log1p", "logistic", "lt"),
    *("max", "min", "mul", "ne", "neg", "not", "or", "pow", "rsqrt", "select_n", "sign", "sin", "sqrt"),
    *("is_finite", "square", "sub", "tanh"),
}
REDUCTIONS = {"reduce_max", "reduce_min", "reduce_sum"}
_WINDOW_PARAMS = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
# The parameters that have one entry for each axis.
PER_AXIS_PARAMS = {
    "concatenate": (),
    "pad": ("padding_config",),
    "reduce_window_max": _WINDOW_PARAMS,
    "reduce_window_sum": _WINDOW_PARAMS,
    "rev": (),
    "slice": ("start_indices", "limit_indices", "strides"),
}

Order = tuple[int, ...]


class Layout(NamedTuple):
    """Axis orders, in which "S" stands for all spatial axes.

    Attributes:
      feature_map: a permutation of "NCS", for the batch, channel and spatial axes.
      kernel: a permutation of "OIS", for the output, input and spatial axes. Dense kernels follow it too.
    """

    feature_map: str
    kernel: str


class _Transposed(NamedTuple):
    """A node that holds `original.transpose(order)`, for a node of the original graph."""

    node: Node
    order: Order

    def to_order(self, order: Sequence[int] | None = None) -> Node:
        """Returns the original array transposed by `order`. A scalar is returned unchanged."""
        if not self.order:
            return self.node
        return _transpose_node(self.node, [self.order.index(axis) for axis in order or sorted(self.order)])


def convert_layout(output: Node, layout: Layout) -> Node:
    """Rewrites a graph so that every convolution has `layout`, with few transposes.

    Args:
      output: the output of a graph.
      layout: the layout of feature maps and kernels.

    Returns:
      The output of an equivalent graph. Its input and output keep their axis order.
    """
    converted: dict[Node, _Transposed] = {}
    for node in sort_nodes([output]):
        operands = [converted[operand] for operand in node.inputs]
        if node.is_static or not operands:
            converted[node] = _Transposed(node, tuple(range(node.ndim)))
        elif node.operation == "conv_general_dilated":
            converted[node] = _convert_convolution(node, *operands, layout=layout)
        elif get_channel_axes(node):
            source = node.inputs[0]
            unflattened = converted[source.inputs[0]] if is_plain_reshape(source) else None
            converted[node] = _convert_dense(node, operands[0], unflattened, layout)
        elif (
            node.operation == "convert_element_type" and node.inputs[0].operation == "input" and node.ndim > 2
        ):
            # NHWC images are transposed before they are standardized, which then has a long innermost axis.
            order = _get_order(layout.feature_map, "NC", (0, node.ndim - 1, *range(1, node.ndim - 1)))
            converted[node] = _Transposed(_transpose_node(node, order), order)
        else:
            converted[node] = _propagate_order(node, operands)
    return converted[output].to_order()


def _get_order(layout: str, letters: str, spec: Sequence[int]) -> Order:
    """Returns the axes of `spec`, which lists those of `letters` and then the spatial ones, in `layout`."""
    axes = {letters[0]: spec[:1], letters[1]: spec[1:2], "S": spec[2:]}
    return tuple(axis for letter in layout for axis in axes[letter])


def _permute_values(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def _transpose_node(node: Node, order: Sequence[int]) -> Node:
    if list(order) == sorted(order):
        return node
    shape = _permute_values(node.shape, order)
    if _moves_only_unit_axes(node, order):
        return trace_function(lambda x: x.reshape(shape), node)
    if node.operation == "broadcast_in_dim":  # its operand is smaller
        axes = [order.index(axis) for axis in node.params["broadcast_dimensions"]]
        operand = _transpose_node(node.inputs[0], np.argsort(axes).tolist())
        return trace_function(lambda x: lax.broadcast_in_dim(x, shape, sorted(axes)), operand)
    if node.operation in ELEMENTWISE and all(_moves_only_unit_axes(x, order) for x in node.inputs):
        # An outer product, such as LayerNorm's gain, is computed in the new order.
        return replace(
            node, shape=shape, inputs=tuple(_transpose_node(x, order) if x.ndim else x for x in node.inputs)
        )
    return trace_function(lambda x: x.transpose(order), node)


def _moves_only_unit_axes(node: Node, order: Sequence[int]) -> bool:
    axes = [axis for axis in order if node.ndim and node.shape[axis] != 1]
    return axes == sorted(axes)


def _convert_convolution(node: Node, x: _Transposed, kernel: _Transposed, *, layout: Layout) -> _Transposed:
    specs = node.params["dimension_numbers"]
    x_order, kernel_order, order = orders = (
        _get_order(layout.feature_map, "NC", specs.lhs_spec),
        _get_order(layout.kernel, "OI", specs.rhs_spec),
        _get_order(layout.feature_map, "NC", specs.out_spec),
    )
    dimensions = lax.ConvDimensionNumbers(
        *(tuple(map(order.index, spec)) for order, spec in zip(orders, specs, strict=True))
    )
    inputs = x.to_order(x_order), kernel.to_order(kernel_order)
    return _replace_node(node, inputs, order, dimension_numbers=dimensions)


def _convert_dense(
    node: Node, x: _Transposed, unflattened: _Transposed | None, layout: Layout
) -> _Transposed:
    """Converts a dense layer. For a flattened feature map, it permutes the kernel instead of the input."""
    (x_axes, (kernel_axis,)), batch_axes = node.params["dimension_numbers"]
    features, kernel = x.to_order(), _transpose_node(node.inputs[1], (kernel_axis, 1 - kernel_axis))
    if unflattened and unflattened.order[:1] == (0,) and tuple(x_axes) == (1,):
        feature_map, order = unflattened
        if features.shape == (feature_map.shape[0], math.prod(feature_map.shape[1:])):
            shape, axes = node.inputs[0].inputs[0].shape[1:], [axis - 1 for axis in order[1:]]
            features = trace_function(lambda x: lax.collapse(x, 1), feature_map)
            kernel = trace_function(
                lambda k: k.reshape(*shape, -1).transpose(*axes, len(axes)).reshape(k.shape), kernel
            )
    kernel_order = _get_order(layout.kernel, "OI", (1, 0))
    dimensions = (x_axes, (kernel_order.index(0),)), batch_axes
    inputs = features, _transpose_node(kernel, kernel_order)
    return _replace_node(node, inputs, tuple(range(node.ndim)), dimension_numbers=dimensions)


def _propagate_order(node: Node, operands: list[_Transposed]) -> _Transposed:
    """Applies `node` in its operands' current axis order if it supports that, or else in the original."""
    (x, order), params = operands[0], node.params
    if node.operation == "transpose":
        return _Transposed(x, tuple(map(list(params["permutation"]).index, order)))
    if node.operation in REDUCTIONS:
        kept_axes = [axis for axis in range(x.ndim) if axis not in params["axes"]]
        kept_order = tuple(kept_axes.index(axis) for axis in order if axis in kept_axes)
        return _replace_node(node, [x], kept_order, axes=tuple(sorted(map(order.index, params["axes"]))))
    if is_plain_reshape(node) and _splits_last_axis(node):  # as GroupNorm does
        index = order.index(x.ndim - 1)
        order = (*order[:index], *range(x.ndim - 1, node.ndim), *order[index + 1 :])
        return _Transposed(
            trace_function(lambda x: jnp.reshape(x, _permute_values(node.shape, order)), x), order
        )
    if node.operation not in ELEMENTWISE and node.operation not in PER_AXIS_PARAMS:
        return _replace_node(node, [operand.to_order() for operand in operands], tuple(range(node.ndim)))

    identity = tuple(range(node.ndim))
    order = next((operand.order for operand in operands if operand.order not in ((), identity)), identity)
    changes = {
        name: params[name] and _permute_values(params[name], order)
        for name in PER_AXIS_PARAMS.get(node.operation, ())
    }
    if node.operation == "concatenate":
        changes["dimension"] = order.index(params["dimension"])
    if node.operation == "rev":
        changes["dimensions"] = tuple(map(order.index, params["dimensions"]))
    return _replace_node(node, [operand.to_order(order) for operand in operands], order, **changes)


def _splits_last_axis(reshape: Node) -> bool:
    shape = reshape.inputs[0].shape
    return 0 < len(shape) < reshape.ndim and reshape.shape[: len(shape) - 1] == shape[:-1]


def _replace_node(node: Node, inputs: Sequence[Node], order: Order, **params: Any) -> _Transposed:
    shape = _permute_values(node.shape, order)
    return _Transposed(
        replace(node, shape=shape, inputs=tuple(inputs), params={**node.params, **params}), order
    )
