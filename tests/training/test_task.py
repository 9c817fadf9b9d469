import numpy as np
import pytest

from ovp_jax.config import load_config
from ovp_jax.training.task import load_task


@pytest.mark.parametrize(
    ("side", "expected_side", "stem"), [(32, 32, "small"), (64, 64, "small"), (200, 128, "imagenet")]
)
def test_custom_preset_adapts_to_image_size(side, expected_side, stem, tmp_path):
    images, labels = (
        np.random.default_rng(0).integers(256, size=(4, side, side, 3), dtype=np.uint8),
        [0, 1, 0, 1],
    )
    np.savez(tmp_path / "a.npz", x_train=images, y_train=labels, x_test=~images, y_test=labels)
    task = load_task(load_config("custom", data=tmp_path / "a.npz"))
    assert (task.train.image_shape[0], task.config.stem, task.config.batch_size) == (expected_side, stem, 4)
    assert load_task(task.config).config == task.config


@pytest.mark.parametrize(
    ("settings", "epochs"), [({"min_steps": 8}, 3), ({"min_steps": 21}, 6), ({"min_steps": 10**6}, 30)]
)
def test_min_steps_increases_epochs(settings, epochs, tiny_run_settings):
    assert load_task(load_config("custom", **tiny_run_settings, **settings)).config.epochs == epochs


def test_explicit_epochs_disable_min_steps(tiny_run_settings):
    assert load_task(load_config("custom", **tiny_run_settings)).config.epochs == 3


def test_image_size_sets_height_and_width(tiny_run_settings):
    task = load_task(load_config("vgg11", image_size="12x40", **tiny_run_settings))
    assert task.test.image_shape == task.spec.preparation.image_shape == (12, 40, 3)


@pytest.mark.parametrize(
    ("class_counts", "settings", "legacy", "expected"),
    [
        ([20, 10], {}, False, 1),
        ([20, 11], {}, False, None),
        ([20, 20], {"train_limit": 3}, False, None),
        ([20, 10], {"logit_adjustment": 0}, False, 0),
        ([20, 10], {}, True, None),  # so a run of release 0.3.1 keeps its loss and its directory name
        ([20, 10], {"logit_adjustment": 0}, True, None),
    ],
)
def test_logit_adjustment_is_default_for_imbalanced_data(class_counts, settings, legacy, expected, tmp_path):
    labels = np.repeat([0, 1], class_counts)
    images = np.random.default_rng(0).integers(256, size=(len(labels), 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x_train=images, y_train=labels, x_test=~images, y_test=labels)
    task = load_task(load_config("vgg11", data=tmp_path / "a.npz", **settings), legacy=legacy)
    assert task.config.logit_adjustment == expected
