"""Selects the layers to quantize, by the noise that quantizing them adds to the logits.

Accuracy would be a poor criterion: a loss of half a point takes thousands of labelled images to detect, and
is smaller on training images, whose margins are wide. The noise needs a hundred images and no labels.
"""

import bisect
import functools
import statistics
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from ovp_jax.serving.quantization.layers import Layer

Logits = Float[np.ndarray, "images classes"]

MAX_BISECTION_COUNT = 4


def compute_relative_noise(logits: Logits, reference: Logits) -> float:
    """Returns the mean squared error of `logits`, relative to the variance of `reference` across images."""
    # A shift of all of an image's logits changes no probability.
    logits, reference = (array - array.mean(axis=1, keepdims=True) for array in (logits, reference))
    return float(np.mean((logits - reference) ** 2) / max(reference.var(axis=0).mean(), 1e-12))


def select_quantized_layers(
    layers: list[Layer],
    measure_noise: Callable[[list[Layer]], float],
    measure_sensitivity: Callable[[Layer], float],
    max_noise: float,
) -> tuple[list[Layer], float]:
    """Selects as many of the least sensitive layers as can be quantized within `max_noise`.

    Args:
      layers: the candidates.
      measure_noise: returns the noise of the model in which only the given layers are quantized.
      measure_sensitivity: estimates that noise for one layer.
      max_noise: the limit of the noise.

    Returns:
      The selected layers and their noise.
    """
    if not layers:
        return [], 0.0
    if (noise := measure_noise(layers)) <= max_noise:
        return layers, noise
    # Quantizing a layer saves its share of the file, and about an equal share of the run time.
    mean_count = statistics.fmean(layer.weights.size for layer in layers)
    ranked = sorted(layers, key=lambda layer: measure_sensitivity(layer) / (layer.weights.size + mean_count))
    selected: list[Layer] = []
    for _ in range(MAX_BISECTION_COUNT):
        count, noise = _find_longest_prefix(selected, ranked, measure_noise, max_noise)
        selected, ranked = selected + ranked[:count], ranked[count + 1 :]
        # With most of the limit unused, the next layer was misranked: its noise depends on other layers.
        if not ranked or noise > max_noise / 2:
            break
    return selected, noise


def _find_longest_prefix(
    selected: list[Layer],
    ranked: list[Layer],
    measure_noise: Callable[[list[Layer]], float],
    max_noise: float,
) -> tuple[int, float]:
    """Returns how many of `ranked` can join `selected` within `max_noise`, and the resulting noise."""

    @functools.cache
    def measure_prefix(count: int) -> float:
        return measure_noise(selected + ranked[:count]) if selected or count else 0.0

    count = bisect.bisect(range(1, len(ranked) + 1), max_noise, key=measure_prefix)
    return count, measure_prefix(count)
