"""Groups the nodes of an ONNX graph into layers, each of which is either quantized or kept in float32."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx.numpy_helper import to_array

WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul")  # onnxruntime has no integer ConvTranspose
# Quantizing these saves a conversion to float32 between two quantized layers.
CONNECTING_OPERATORS = (
    *("Relu", "Clip", "Sigmoid", "HardSigmoid", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Concat", "Flatten", "Reshape"),
)
OPERATORS = (*WEIGHTED_OPERATORS, *CONNECTING_OPERATORS)


@dataclass(eq=False)
class Layer:
    """A convolution or a dense layer, with the activation, pooling and residual addition that follow it.

    Attributes:
      node: the node that has the weights.
      weights: its kernel.
      node_names: the names of `node` and of the nodes that are quantized with it.
    """

    node: onnx.NodeProto
    weights: np.ndarray
    node_names: list[str]

    @property
    def output_axis(self) -> int:
        """The axis of `weights`, 0 or 1, that indexes the output channels."""
        return 0 if self.node.op_type == "Conv" or self._get_attribute("transB", default=0) else 1

    @property
    def is_depthwise(self) -> bool:
        return self.weights.shape[:2] == (self._get_attribute("group", default=0), 1)

    def _get_attribute(self, name: str, default: int) -> int:
        return next((attribute.i for attribute in self.node.attribute if attribute.name == name), default)


def find_layers(graph: onnx.GraphProto) -> list[Layer]:
    """Returns the layers of `graph` in execution order. Each node must have the name of its output."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    weighted_names = {
        node.name for node in graph.node if node.op_type in WEIGHTED_OPERATORS and node.input[1] in constants
    }
    connecting_names = _find_connecting_nodes(graph, weighted_names)
    layers: list[Layer] = []
    layer_indices: dict[str, int] = {}
    for node in graph.node:
        if node.name in weighted_names:
            layer_indices[node.name] = len(layers)
            layers.append(Layer(node, to_array(constants[node.input[1]]), [node.name]))
        elif node.name in connecting_names:
            layer_indices[node.name] = max(layer_indices.get(name, 0) for name in node.input)
            layers[layer_indices[node.name]].node_names.append(node.name)
    return layers


def _find_connecting_nodes(graph: onnx.GraphProto, weighted_names: set[str]) -> set[str]:
    """Returns the connecting nodes all of whose neighbors can be quantized.

    The additions and products within LayerNorm, GELU or the preprocessing therefore stay in float32.
    """
    edges = [
        {name, node.name}
        for node in graph.node
        for name in (node.input[:1] if node.op_type in ("Clip", "Reshape") else node.input)
    ]
    names = {node.name for node in graph.node if node.op_type in CONNECTING_OPERATORS}
    while True:
        quantizable = names | weighted_names
        if not (rejected := names & {name for edge in edges if not edge <= quantizable for name in edge}):
            return names
        names -= rejected
