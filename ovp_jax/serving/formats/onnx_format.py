"""ONNX: input "images" and output "logits", with each metadata value as JSON."""

import json

import numpy as np
import onnx
from onnx import helper

from ovp_jax.inference.graph import Node
from ovp_jax.inference.layout import Layout, convert_layout
from ovp_jax.inference.weights import embed_weights
from ovp_jax.serving.formats import TracedModel
from ovp_jax.serving.formats.onnx_translation import translate_graph
from ovp_jax.serving.onnx_model import create_session

OPSET, IR_VERSION = 17, 8  # onnx's own defaults are newer than most runtimes accept


def serialize_model(model: TracedModel) -> bytes:
    """Returns the model as an ONNX file, or raises InputError if an operation has no translation."""
    logits = embed_weights(convert_layout(model.logits, Layout("NCS", "OIS")), model.variables)
    nodes, initializers = translate_graph(logits, input_name="images", output_name="logits")
    inputs, outputs = [_describe_tensor("images", model.images)], [_describe_tensor("logits", logits)]
    proto = helper.make_model(
        helper.make_graph(nodes, model.name, inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="ovp_jax",
    )
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in model.metadata.items()})
    return proto.SerializeToString()


def compute_logits(content: bytes, images: np.ndarray) -> np.ndarray:
    """Runs the serialized model `content` on `images`."""
    return create_session(content).run(["logits"], {"images": images})[0]


def _describe_tensor(name: str, node: Node) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in node.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), shape)
