"""Chooses the range of each output channel's weights, so that no integer kernel saturates.

On x86 processors without VNNI, onnxruntime adds each pair of neighboring uint8 x int8 products in 16 bits.
Its own remedy, `reduce_range`, halves the range of all weights, which quadruples their rounding noise.
Bounding the sum of each pair of weights instead prevents the same overflow, and costs less than half a bit.
"""

from typing import Any

import numpy as np

from ovp_jax.serving.quantization.layers import Layer


def create_weight_overrides(layer: Layer) -> list[dict[str, Any]]:
    """Returns the quantizer's `TensorQuantOverrides` entry for the weights of `layer`."""
    axis = layer.output_axis
    # Each row is in the order of onnxruntime's dot product, with the input channel last.
    rows = np.moveaxis(layer.weights, (axis, 1 - axis), (0, -1)).reshape(layer.weights.shape[axis], -1)
    limits = np.abs(rows).max(axis=1)
    if not layer.is_depthwise:  # whose kernel accumulates in 32 bits
        pair_sums = np.add.reduceat(rows, np.arange(0, rows.shape[1], 2), axis=1)
        limits = np.maximum(limits, np.abs(pair_sums).max(axis=1))
    return [{"axis": axis, "rmin": -limit, "rmax": limit} for limit in limits]
