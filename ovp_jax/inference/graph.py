"""A traced function as a graph of JAX primitives, and the traversals that its transformations share."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive


@dataclass(eq=False, repr=False)
class Node:
    """One array in a traced function. Nodes are not modified, and are compared by identity.

    Attributes:
      operation: the name of the primitive, or for a leaf "input", "variable" or "constant".
      shape: the array's shape, which may have symbolic dimensions.
      dtype: the array's dtype.
      inputs: the operands.
      params: the primitive's parameters. A variable has its "index" among the leaves of the model's
        variables, and a constant has its "value".
      primitive: the primitive, or None for a leaf.
      output_index: which result of the primitive this is, if it has several.
      is_static: whether the array is independent of the input, including a symbolic batch size.
    """

    operation: str
    shape: tuple[Any, ...]
    dtype: Any
    inputs: tuple["Node", ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    primitive: Primitive | None = None
    output_index: int = 0
    is_static: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_static = (
            self.operation not in ("input", "dim_as_value")
            and not any(map(jax.export.is_symbolic_dim, self.shape))
            and all(operand.is_static for operand in self.inputs)
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)


def create_constant(value: Any) -> Node:
    """Returns a leaf that holds the array `value`."""
    return Node("constant", value.shape, value.dtype, params={"value": value})


def is_plain_reshape(node: Node) -> bool:
    """Returns whether `node` is a `reshape` that does not also transpose its operand."""
    return node.operation == "reshape" and node.params["dimensions"] is None


def sort_nodes(outputs: Sequence[Node], known: Container[Node] = ()) -> list[Node]:
    """Returns the nodes needed to compute `outputs` from `known`, each after its inputs."""
    ordered: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(outputs)]  # a deep network would exceed the recursion limit
    while stack:
        node, has_inputs = stack.pop()
        if has_inputs:
            ordered[node] = None
        elif node not in ordered and node not in known:
            stack += [(node, True), *((operand, False) for operand in reversed(node.inputs))]
    return list(ordered)


def count_consumers(nodes: Iterable[Node]) -> Counter[Node]:
    """Returns how many times each node is an operand of `nodes`."""
    return Counter(operand for node in nodes for operand in node.inputs)


def find_static_operands(output: Node) -> list[Node]:
    """Returns the static nodes that the input-dependent part of the graph reads."""
    dynamic_nodes = [node for node in sort_nodes([output]) if not node.is_static]
    return [node for node in [*count_consumers(dynamic_nodes), output] if node.is_static]


def rewrite_graph(output: Node, rewrite_node: Callable[[Node, Node], Node]) -> Node:
    """Replaces each node with `rewrite_node(node, copy)`, where `copy` has the rewritten inputs."""
    rewritten: dict[Node, Node] = {}
    for node in sort_nodes([output]):
        inputs = tuple(rewritten[operand] for operand in node.inputs)
        rewritten[node] = rewrite_node(node, node if inputs == node.inputs else replace(node, inputs=inputs))
    return rewritten[output]


def apply_primitive(node: Node, *operands: Any) -> Any:
    """Returns the value of `node`, given the values of its inputs."""
    if node.primitive is None:
        return node.params["value"]
    result = node.primitive.bind(*operands, **node.params)
    return result[node.output_index] if node.primitive.multiple_results else result


def evaluate_nodes(
    outputs: Sequence[Node], known: Mapping[Node, Any], apply_node: Callable[..., Any] = apply_primitive
) -> list[Any]:
    """Returns the values of `outputs`. `known` must cover the input and the variables that they need."""
    values = dict(known)
    for node in sort_nodes(outputs, known):
        values[node] = apply_node(node, *(values[operand] for operand in node.inputs))
    return [values[node] for node in outputs]


def get_expression_key(output: Node) -> Hashable:
    """Returns a key that is equal for nodes of any graphs that apply the same operations to equal leaves."""
    indices = {node: index for index, node in enumerate(sort_nodes([output]))}

    def get_params_key(node: Node) -> Hashable:
        if node.operation != "constant":
            return tuple(node.params.items())
        return node.params["value"].tobytes() if isinstance(node.params["value"], np.ndarray) else node

    return tuple(
        (
            node.operation,
            node.shape,
            node.dtype,
            node.output_index,
            get_params_key(node),
            *map(indices.get, node.inputs),
        )
        for node in indices
    )
