import numpy as np
import pytest

from ovp_jax._utils.metrics import ClassificationMetrics


def test_metrics_match_worked_example():
    """Class 2 is never predicted, and class 3 is predicted but has no images."""
    labels, predicted = np.array([0, 0, 0, 0, 0, 1, 1, 2]), np.array([0, 0, 0, 1, 3, 1, 1, 0])
    metrics = ClassificationMetrics.from_predictions(labels, predicted, class_count=4)
    assert metrics.accuracy == 62.5
    assert metrics.recall == pytest.approx([60, 100, 0, 0])
    assert metrics.precision == pytest.approx([75, 200 / 3, 0, 0])
    assert metrics.f1 == pytest.approx([2 / (1 / 60 + 1 / 75), 80, 0, 0])
    assert metrics.balanced_accuracy == pytest.approx(160 / 3)
