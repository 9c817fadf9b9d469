"""The training loss: cross-entropy with label smoothing and, for imbalanced classes, logit adjustment.

Logit adjustment is from Menon et al., "Long-tail learning via logit adjustment" (ICLR 2021). The loss adds
the log frequency of each class to its logit, so the network itself learns the logits for equally frequent
classes, and inference needs no correction.
"""

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int

IMBALANCE_RATIO = 2  # of the largest class to the smallest
DEFAULT_LOGIT_ADJUSTMENT = 1.0  # for imbalanced data


def is_imbalanced(labels: Int[np.ndarray, "count"]) -> bool:
    """Returns whether any class is at least `IMBALANCE_RATIO` times as frequent as another in `labels`."""
    _, counts = np.unique(labels, return_counts=True)
    return bool(counts.max() >= IMBALANCE_RATIO * counts.min())


def compute_logit_offsets(
    class_counts: Int[np.ndarray, "classes"], weight: float | None
) -> Float[np.ndarray, "classes"] | None:
    """Returns `weight` times the log frequencies relative to the largest class, or None if all are zero."""
    # An offset of -inf for an empty class would leave its logit untrained, and free to be the highest.
    frequencies = np.where(class_counts > 0, class_counts / class_counts.max(), 1)
    offsets = ((weight or 0) * np.log(frequencies)).astype(np.float32)
    return offsets if offsets.any() else None


def compute_cross_entropy(
    logits: Float[Array, "n classes"],
    targets: Float[Array, "n classes"],
    label_smoothing: float,
    logit_offsets: Float[np.ndarray, "classes"] | None = None,
) -> Float[Array, ""]:
    """Returns the mean cross-entropy of `logits + logit_offsets` and the smoothed `targets`."""
    if logit_offsets is None:
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, label_smoothing)).mean()
    # Uniform smoothing would make a class that is rare enough the prediction for every image.
    offsets = logit_offsets[None]
    smoothed_targets = (1 - label_smoothing) * targets + label_smoothing * jax.nn.softmax(offsets)
    return optax.softmax_cross_entropy(logits + offsets, smoothed_targets).mean()
