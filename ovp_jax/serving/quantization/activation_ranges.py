"""Calibrates the range of each activation tensor."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import TensorData, TensorsData

from ovp_jax.serving.quantization.layers import OPERATORS

CALIBRATION_BATCH_SIZE = 8  # a tensor's range is the mean of its ranges in batches, which discounts outliers
SIGMOID_LIMIT = 8.0  # beyond it, sigmoid is within 4e-4 of its limit, and SiLU within 3e-3 of 0


def calibrate_ranges(proto: onnx.ModelProto, images: np.ndarray) -> TensorsData:
    """Returns the range to quantize of each input and output of `OPERATORS` in `proto`."""
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(proto, path := Path(directory, "float.onnx"))
        calibrator = quantization.create_calibrator(
            path, OPERATORS, str(path.with_stem("augmented")), extra_options={"moving_average": True}
        )
        calibrator.collect_data(_BatchReader(images))
        ranges = calibrator.compute_data()
    for name, low, high in _find_saturation_bounds(proto.graph):
        observed = ranges[name].range_value
        # Rounding the zero point shifts the range by up to half a step, and it must still reach the bounds.
        step = np.ptp(np.clip(observed, low, high)) / 254
        lowest, highest = np.clip(observed, low - step, high + step).astype(np.float32)
        ranges[name] = TensorData(lowest=lowest, highest=highest)
    return ranges


class _BatchReader(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        batches = np.array_split(images, max(1, len(images) // CALIBRATION_BATCH_SIZE))
        self._inputs = ({"images": batch} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def _find_saturation_bounds(graph: onnx.GraphProto) -> Iterator[tuple[str, float, float]]:
    """Yields the name, lower bound and upper bound of each tensor that can be clipped without effect.

    onnxruntime does this only for Relu and Clip. In a MobileNetV3 or an EfficientNet, the input of hard-swish
    or SiLU has large negative values, which would otherwise take many of the 256 levels.
    """
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)
    for gate in graph.node:
        if gate.op_type == "Sigmoid":
            low, high = -SIGMOID_LIMIT, SIGMOID_LIMIT
        elif gate.op_type == "HardSigmoid":
            alpha, beta = (onnx.helper.get_node_attr_value(gate, name) for name in ("alpha", "beta"))
            low, high = -beta / alpha, (1 - beta) / alpha
        else:
            continue
        (x,), (y,) = gate.input, gate.output
        other_consumers = [(node.op_type, set(node.input)) for node in consumers[x] if node != gate]
        if not other_consumers:
            yield x, low, high
        elif other_consumers == [("Mul", {x, y})]:  # x * gate(x)
            yield x, low, math.inf
