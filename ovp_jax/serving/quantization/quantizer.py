"""Calibrates onnxruntime's static quantizer once, and applies it to any subset of the layers."""

import copy

import numpy as np
import onnx
from jaxtyping import UInt8
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import add_infer_metadata

from ovp_jax.serving.quantization.activation_ranges import calibrate_ranges
from ovp_jax.serving.quantization.layers import OPERATORS, Layer, find_layers
from ovp_jax.serving.quantization.weight_ranges import create_weight_overrides


class Quantizer:
    """Produces models in the QDQ format, with int8 weights per channel and uint8 activations per tensor.

    Args:
      content: the float32 ONNX export of a `Model`.
      images: the calibration images.

    Attributes:
      layers: the layers that can be quantized.
    """

    def __init__(self, content: bytes, images: UInt8[np.ndarray, "n h w c"]) -> None:
        self._proto = onnx.shape_inference.infer_shapes(content)
        add_infer_metadata(self._proto)  # otherwise each quantization infers the shapes again
        for node in self._proto.graph.node:
            node.name = node.output[0]
        self.layers = find_layers(self._proto.graph)
        self._ranges = calibrate_ranges(self._proto, images)

    def quantize_layers(self, layers: list[Layer]) -> bytes:
        """Returns the ONNX file in which only `layers`, of which there is at least one, are quantized."""
        quantizer = quantization.QDQQuantizer(
            copy.deepcopy(self._proto),
            per_channel=True,
            reduce_range=False,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=copy.deepcopy(self._ranges),
            nodes_to_quantize=[name for layer in layers for name in layer.node_names],
            nodes_to_exclude=[],
            op_types_to_quantize=OPERATORS,
            extra_options={
                "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],  # 8-bit logits would tie
                "TensorQuantOverrides": {
                    layer.node.input[1]: create_weight_overrides(layer) for layer in layers
                },
            },
        )
        proto = quantizer.quantize_model()
        quantizer.model.topological_sort()
        proto.graph.ClearField("value_info")
        proto.producer_name = self._proto.producer_name
        return proto.SerializeToString()
