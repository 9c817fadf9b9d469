import jax
import numpy as np
import pytest
import scipy.optimize

from ovp_jax.training.losses import compute_cross_entropy, compute_logit_offsets


@pytest.mark.parametrize("label_smoothing", [0, 0.1])
def test_adjusted_loss_is_minimized_by_most_likely_class(label_smoothing):
    """Each row is a distinct input, and the last class is empty. Plain cross-entropy predicts 0 for all."""
    counts = np.array([[600, 5, 0, 0], [300, 40, 1, 0], [100, 5, 4, 0]])
    offsets, targets = compute_logit_offsets(counts.sum(axis=0), 1), counts / counts.sum(1, keepdims=True)
    compute_loss_and_gradient = jax.jit(
        jax.value_and_grad(
            lambda logits: compute_cross_entropy(logits.reshape(3, 4), targets, label_smoothing, offsets)
        )
    )
    result = scipy.optimize.minimize(compute_loss_and_gradient, np.zeros(12), jac=True)
    assert result.x.reshape(3, 4).argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("counts", "weight"), [([7, 7, 0], 1), ([9, 1], 0), ([9, 1], None)])
def test_offsets_are_none_if_balanced_or_disabled(counts, weight):
    assert compute_logit_offsets(np.array(counts), weight) is None
