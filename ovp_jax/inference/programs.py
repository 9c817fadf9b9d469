"""Compiles a graph with `ovp_jax.ops`, as a function of its input and of precomputed weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jaxtyping import Array

from ovp_jax import ops
from ovp_jax.inference.graph import (
    Node,
    apply_primitive,
    count_consumers,
    evaluate_nodes,
    find_static_operands,
    get_expression_key,
    sort_nodes,
)

# A CPU would otherwise transform every kernel before processing the images, using twice the memory.
LOW_MEMORY_COMPILER_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
CONVOLUTION_PARAMS = (
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"),
    *("feature_group_count", "batch_group_count", "precision"),
)


class Program:
    """A graph with the input `source`, divided into its weights and its forward pass.

    Attributes:
      weights: the nodes that depend only on the model's variables, by expression key.
      run: a jitted function of the values of `weights` and of `source`.
    """

    def __init__(self, source: Node, output: Node) -> None:
        weights = [
            node
            for node in find_static_operands(output)
            if any(leaf.operation == "variable" for leaf in sort_nodes([node]))
        ]
        self.weights = [(get_expression_key(node), node) for node in weights]
        nodes = sort_nodes([output])
        consumer_counts = count_consumers(nodes)
        # XLA would recompute a residual block's output from the feature maps of all preceding blocks.
        materialized = {
            node.inputs[0]
            for node in nodes
            if node.operation == "conv_general_dilated" and consumer_counts[node.inputs[0]] > 1
        }

        def apply_node(node: Node, *operands: Array) -> Array:
            value = _select_implementation(node)(*operands)
            return ops.apply_fusion_barrier(value) if node in materialized else value

        def run_inference(weight_values: Sequence[Array], inputs: Array) -> Array:
            known = dict(zip(weights, weight_values, strict=True))
            return evaluate_nodes([output], known | {source: inputs}, apply_node)[0]

        self.run = jax.jit(run_inference, compiler_options=ops.COMPILER_OPTIONS | LOW_MEMORY_COMPILER_OPTIONS)


def _select_implementation(node: Node) -> Callable[..., Any]:
    params = node.params
    if node.operation == "conv_general_dilated":
        options = {name: params[name] for name in CONVOLUTION_PARAMS}
        if all(operand.dtype == node.dtype for operand in node.inputs):
            return partial(ops.conv_general_dilated, **options)
    if node.operation == "dot_general" and all(operand.dtype == node.dtype for operand in node.inputs):
        return partial(
            lax.dot_general, dimension_numbers=params["dimension_numbers"], precision=params["precision"]
        )
    if node.operation == "reduce_window_max" and node.dtype == "float32":
        return ops.select_max_pool(params, ops.get_spatial_axes()) or partial(apply_primitive, node)
    return partial(apply_primitive, node)
