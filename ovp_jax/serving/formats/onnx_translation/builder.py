"""Collects ONNX nodes and initializers."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ovp_jax.inference.graph import Node

Operand = Node | str | np.ndarray | list[int]  # a translated node, an ONNX name, or a constant
Translator = Callable[["GraphBuilder", Node], str]


class UnsupportedError(Exception):
    """A primitive has parameters or operands that its translator does not cover. The message names them."""


class GraphBuilder:
    """An ONNX graph under construction.

    A translator may read the operands of its operands, to emit one fused operator. `finish_graph` removes
    the nodes that are then unused.

    Attributes:
      input_name: the name of the graph's input.
      consumer_counts: how many times each JAX node is read.
      names: the ONNX name of each translated JAX node.
    """

    def __init__(self, input_name: str, consumer_counts: Mapping[Node, int]) -> None:
        self.input_name, self.consumer_counts = input_name, consumer_counts
        self.names: dict[Node, str] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._names_by_content: dict[Hashable, str] = {}

    def add_node(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        """Appends an ONNX node, and returns the name of its output."""
        output = f"{op_type.lower()}{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(op_type, list(map(self.get_name, operands)), [output], **attributes)
        )
        return output

    def get_name(self, operand: Operand) -> str:
        """Returns the ONNX name of `operand`, adding an initializer if it is a new constant."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Node):
            if operand.operation == "constant" and operand not in self.names:
                self.names[operand] = self.get_name(operand.params["value"])
            return self.input_name if operand.operation == "input" else self.names[operand]
        name = f"w{len(self._constants)}"
        value = np.array(operand, np.int64) if isinstance(operand, list) else np.asarray(operand, order="C")
        if value.ndim >= 2:  # a layer that is applied several times has a transposed kernel for each call
            key = value.dtype, value.shape, hashlib.sha256(value.ravel().view(np.uint8).data).digest()
            name = self._names_by_content.setdefault(key, name)
        self._constants.setdefault(name, value)
        return name

    def finish_graph(self, output: Node, name: str) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
        """Names the output, and returns the nodes and the initializers that it depends on."""
        if not self._nodes or self.get_name(output) != self._nodes[-1].output[0]:
            self.add_node("Identity", output)
        self._nodes[-1].output[0] = name
        used_names, nodes = {name}, []
        for node in reversed(self._nodes):
            if node.output[0] in used_names:
                used_names.update(node.input)
                nodes.append(node)
        return nodes[::-1], [
            numpy_helper.from_array(value, name)
            for name, value in self._constants.items()
            if name in used_names
        ]


def get_scalar(node: Node) -> Any:
    """Returns the value of a constant whose elements are all equal, and otherwise None."""
    if node.operation != "constant":
        return None
    values = node.params["value"].ravel()
    return values[0] if values.size and np.all(values == values[0]) else None
