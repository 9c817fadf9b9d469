"""Post-training INT8 quantization of an ONNX export, which keeps sensitive layers in float32."""

from typing import NamedTuple

import numpy as np

from ovp_jax.data import Split
from ovp_jax.errors import InputError
from ovp_jax.serving.onnx_model import OnnxModel
from ovp_jax.serving.quantization.layers import Layer
from ovp_jax.serving.quantization.quantizer import Quantizer
from ovp_jax.serving.quantization.selection import compute_relative_noise, select_quantized_layers

MIN_IMAGE_COUNT, CALIBRATION_IMAGE_COUNT = 8, 256
NOISE_IMAGE_COUNT = 128
RANKING_IMAGE_COUNT = 16  # fewer, since the model runs once for each layer


class QuantizedModel(NamedTuple):
    """The result of `quantize_model`.

    Attributes:
      content: the ONNX file.
      layers: all layers, in execution order.
      float_layers: those that stay in float32.
      noise: the result of `compute_relative_noise` on training images.
    """

    content: bytes
    layers: list[Layer]
    float_layers: list[Layer]
    noise: float


def quantize_model(content: bytes, train: Split, max_noise: float) -> QuantizedModel:
    """Quantizes the layers of a classifier, except those that would make its logits too noisy.

    Args:
      content: the float32 ONNX export of a `Model`.
      train: training images, for calibration and for selecting the layers.
      max_noise: the limit of `compute_relative_noise`.

    Returns:
      The quantized model.

    Raises:
      InputError: if `train` has too few images, or no layer can be quantized within `max_noise`.
    """
    if len(train) < MIN_IMAGE_COUNT:
        raise InputError(f"Calibration needs at least {MIN_IMAGE_COUNT} training images, got {len(train)}.")
    images = train.take(sample_balanced_indices(train.labels, CALIBRATION_IMAGE_COUNT))
    quantizer, reference = Quantizer(content, images), OnnxModel(content)(images[:NOISE_IMAGE_COUNT])

    def measure_noise(layers: list[Layer], image_count: int = NOISE_IMAGE_COUNT) -> float:
        logits = OnnxModel(quantizer.quantize_layers(layers))(images[:image_count])
        return compute_relative_noise(logits, reference[:image_count])

    selected, noise = select_quantized_layers(
        quantizer.layers, measure_noise, lambda layer: measure_noise([layer], RANKING_IMAGE_COUNT), max_noise
    )
    if not selected:
        raise InputError(
            f"No layer can be quantized with a logit noise of at most {100 * max_noise:g}%. Raise that limit."
        )
    float_layers = [layer for layer in quantizer.layers if layer not in selected]
    return QuantizedModel(quantizer.quantize_layers(selected), quantizer.layers, float_layers, noise)


def sample_balanced_indices(labels: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` indices in a fixed random order, with the classes as balanced as possible."""
    rng = np.random.default_rng(0)
    indices = np.lexsort((rng.random(len(labels)), labels))
    rank_in_class = np.arange(len(labels)) - np.searchsorted(labels[indices], labels[indices])
    return rng.permutation(indices[np.lexsort((rng.random(len(labels)), rank_in_class))[:count]])
