"""Traces a model for a batch of any size."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from ovp_jax.inference.graph import Node, rewrite_graph
from ovp_jax.inference.tracing import trace_model

PLACEHOLDER_BATCH_SIZE = 100_003  # a prime, so that no other dimension is likely to be a multiple of it


def trace_with_dynamic_batch(
    apply: Callable[[Any, Any], Any], variables: Any, example_shape: tuple[int, ...], dtype: Any
) -> tuple[Node, Node]:
    """Traces a forward pass whose input has the symbolic first dimension "batch".

    A model that needs an integer, as for `len(x)`, is traced at a placeholder size, which is then replaced
    in every shape. Any other use of that integer stays in the graph, so verify the result at another size.

    Args:
      apply: a function of the variables and the input that returns one array.
      variables: a pytree of arrays.
      example_shape: the shape of the input, without the batch axis.
      dtype: the dtype of the input.

    Returns:
      The input and the output of the graph.

    Raises:
      ValueError: if the model needs an integer, and a constant or a loop has a batch axis. The errors of
        `apply` are propagated.
    """
    (batch_size,) = jax.export.symbolic_shape("batch")
    inputs = Node("input", (batch_size, *example_shape), dtype)
    try:
        return inputs, trace_model(apply, variables, inputs)
    except Exception:  # the exception type depends on which library required the integer
        output = trace_model(apply, variables, Node("input", (PLACEHOLDER_BATCH_SIZE, *example_shape), dtype))

    def replace_placeholder(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(replace_placeholder, value))
        is_multiple = isinstance(value, int) and value and value % PLACEHOLDER_BATCH_SIZE == 0
        return value // PLACEHOLDER_BATCH_SIZE * batch_size if is_multiple else value

    def rewrite_node(_: Node, node: Node) -> Node:
        if node.operation == "input":
            return inputs
        if node.primitive is None and replace_placeholder(node.shape) != node.shape:
            raise ValueError("a constant array has one entry for each example")
        if any(jaxprs_in_params(node.params)) and not all(operand.is_static for operand in node.inputs):
            raise ValueError(f"{node.operation!r} needs a symbolic batch size: use x.shape[0], not len(x)")
        params = {name: replace_placeholder(value) for name, value in node.params.items()}
        return replace(node, shape=replace_placeholder(node.shape), params=params)

    return inputs, rewrite_graph(output, rewrite_node)
