"""Translates a graph of JAX primitives, with NCHW convolutions and constant weights, to ONNX opset 17."""

import onnx

from ovp_jax.errors import InputError
from ovp_jax.inference.graph import Node, count_consumers, sort_nodes
from ovp_jax.serving.formats.onnx_translation import elementwise, indexing, layers, reductions, shapes
from ovp_jax.serving.formats.onnx_translation.builder import GraphBuilder, UnsupportedError

TRANSLATORS = {
    name: translator
    for module in (elementwise, indexing, layers, reductions, shapes)
    for name, translator in module.TRANSLATORS.items()
}


def translate_graph(
    output: Node, input_name: str, output_name: str
) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """Translates a graph.

    Args:
      output: the output of the graph.
      input_name: the name of the ONNX input.
      output_name: the name of the ONNX output.

    Returns:
      The ONNX nodes and initializers.

    Raises:
      InputError: if a primitive, or the way it is used, has no translation.
    """
    nodes = sort_nodes([output])
    operations = [node for node in nodes if node.primitive]
    if unknown := sorted({node.operation for node in operations} - TRANSLATORS.keys()):
        raise _create_unsupported_error(", ".join(map(repr, unknown)))
    builder = GraphBuilder(input_name, count_consumers(nodes))
    for node in operations:
        try:
            builder.names[node] = TRANSLATORS[node.operation](builder, node)
        except UnsupportedError as error:
            raise _create_unsupported_error(f"{node.operation!r} with {error}") from None
    return builder.finish_graph(output, output_name)


def _create_unsupported_error(description: str) -> InputError:
    return InputError(
        f"ONNX export does not support the JAX primitive {description}. "
        "Change the model, or use format='stablehlo'."
    )
