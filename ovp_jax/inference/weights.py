"""Evaluates the parts of a graph that do not depend on its input."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jaxtyping import Array

from ovp_jax.inference.graph import (
    Node,
    create_constant,
    evaluate_nodes,
    find_static_operands,
    rewrite_graph,
    sort_nodes,
)


def compute_weights(nodes: Sequence[Node], variable_leaves: Sequence[Any]) -> list[Array]:
    """Returns the values of the static `nodes`, given the leaves of the model's variables."""
    # Scalar constants are compiled in, so that they need no transfer. Larger ones would slow compilation.
    leaves = tuple(
        node
        for node in sort_nodes(nodes)
        if node.operation == "variable" or (node.operation == "constant" and node.ndim > 0)
    )
    values = [
        variable_leaves[node.params["index"]] if node.operation == "variable" else node.params["value"]
        for node in leaves
    ]
    return _evaluate_weights(tuple(nodes), leaves, values)


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate_weights(nodes: tuple[Node, ...], leaves: tuple[Node, ...], values: list[Any]) -> list[Array]:
    return evaluate_nodes(nodes, dict(zip(leaves, values, strict=True)))


def embed_weights(output: Node, variables: Any) -> Node:
    """Replaces each static subexpression of a graph with a NumPy constant.

    Args:
      output: the output of a graph.
      variables: the variables with which the graph was traced.

    Returns:
      The output of a graph that depends on its input only.
    """
    nodes = find_static_operands(output)
    with jax.ensure_compile_time_eval():  # a call inside `jax.jit` would return tracers
        values = jax.device_get(compute_weights(nodes, jax.tree.leaves(variables)))
    constants = dict(zip(nodes, map(create_constant, values), strict=True))
    return rewrite_graph(output, lambda original, node: constants.get(original, node))
