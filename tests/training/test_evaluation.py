import jax
import numpy as np
import pytest
import scipy.special

from ovp_jax import load_model
from ovp_jax.data import Split, load_dataset
from ovp_jax.inference import InferenceRunner
from ovp_jax.training.evaluation import Evaluator


@pytest.mark.parametrize("keep_on_device", [False, True])
def test_evaluator_counts_each_image_once(trained_run, tiny_run_settings, monkeypatch, keep_on_device):
    model, images = load_model(trained_run[0]), load_dataset(tiny_run_settings["data"]).test.images
    logits = model(images).astype(np.float64)
    labels = logits.argmax(axis=1).astype(np.int32)
    labels[[3, 20, 36]] = (labels[[3, 20, 36]] + 1) % 3
    monkeypatch.setattr(InferenceRunner, "get_padded_batch_size", lambda self, image_count: 16)
    split = Split(images, labels)
    evaluator = Evaluator(model.adapter, model.spec.preparation, split, jax.devices()[0], keep_on_device)
    with jax.transfer_guard_host_to_device("disallow_explicit" if keep_on_device else "allow"):
        metrics = evaluator.compute_metrics(model.variables)
    recalls = [100 * np.mean(logits.argmax(axis=1)[labels == label] == label) for label in set(labels)]
    loss = -scipy.special.log_softmax(logits, axis=1)[np.arange(37), labels].mean()
    assert metrics == pytest.approx((100 * 34 / 37, np.mean(recalls), loss), rel=1e-4)
