"""Evaluation after each epoch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ovp_jax._utils.metrics import ClassificationMetrics
from ovp_jax.data import Split
from ovp_jax.inference import InferenceRunner
from ovp_jax.models.adapters import ModelAdapter
from ovp_jax.models.preprocessing import Preprocessing


class SplitMetrics(NamedTuple):
    """The result of evaluating a split.

    Attributes:
      accuracy: the top-1 accuracy, in percent.
      balanced_accuracy: the mean recall of the classes in the split, in percent.
      loss: the mean cross-entropy without smoothing or adjustment; None if non-finite, for valid JSON.
    """

    accuracy: float
    balanced_accuracy: float
    loss: float | None


class Evaluator:
    """Runs the same program as the evaluate command, so that the two report the same accuracy.

    Args:
      adapter: the model, whose variables are passed to `compute_metrics`.
      preprocessing: converts the images to the model's input.
      split: the labelled images.
      device: the device that holds the variables.
      keep_on_device: whether to copy the images to `device` once, instead of in every evaluation.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        preprocessing: Preprocessing,
        split: Split,
        device: Any,
        keep_on_device: bool,
    ) -> None:
        self.split, self._adapter, self._preprocessing, self._device = split, adapter, preprocessing, device
        self._resident_batches = list(self._load_batches()) if keep_on_device else None

    def compute_metrics(self, variables: Any) -> SplitMetrics:
        """Evaluates the collapsed `variables` on the split."""
        runner = InferenceRunner(self._adapter, self._preprocessing)  # its cached weights are freed on return
        results = []
        for images, labels in self._resident_batches or self._load_batches():
            logits = runner(variables, images)
            results.append(_compute_predictions_and_losses(logits, labels))
            if not self._resident_batches:
                jax.block_until_ready(results[-1])  # otherwise pending batches would accumulate on the device
        predicted, losses = (
            np.concatenate(column)[: len(self.split)] for column in zip(*jax.device_get(results), strict=True)
        )
        metrics = ClassificationMetrics.from_predictions(self.split.labels, predicted, logits.shape[1])
        loss = float(losses.mean(dtype=np.float64))
        return SplitMetrics(metrics.accuracy, metrics.balanced_accuracy, loss if np.isfinite(loss) else None)

    def _load_batches(self) -> Iterator[tuple[Array, Array]]:
        """Yields images and labels on the device. The last batch is padded to the size of the others."""
        image_count = len(self.split)
        batch_size = InferenceRunner(self._adapter, self._preprocessing).get_padded_batch_size(image_count)
        for start in range(0, image_count, batch_size):
            indices = np.arange(start, start + batch_size) % image_count
            yield jax.device_put((self.split.take(indices), self.split.labels[indices]), self._device)


@jax.jit
def _compute_predictions_and_losses(
    logits: Float[Array, "batch classes"], labels: Int[Array, "batch"]
) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    return logits.argmax(axis=1), optax.softmax_cross_entropy_with_integer_labels(logits, labels)
