"""A pretrained model's crop and interpolation apply in training, evaluation and prediction."""

import itertools

import numpy as np
import pytest
from PIL import Image

from ovp_jax import load_model
from ovp_jax._cli import evaluate, predict
from ovp_jax.config import load_config
from ovp_jax.data import read_batch, resize
from ovp_jax.serving import Model, save_model
from ovp_jax.serving.timm_config import TimmConfig
from ovp_jax.training.task import load_task


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("shape", "crop_pct", "scaled_size", "corner"),
    [
        ((128, 192), 0.875, (96, 64), (4, 20)),
        ((75, 100), 0.875, (85, 64), (4, 14)),
        ((101, 75), 0.94, (59, 79), (12, 2)),
        ((75, 103), 0.94, (81, 59), (2, 12)),
    ],
)
def test_resizing_matches_resize_then_center_crop(interpolation, shape, crop_pct, scaled_size, corner):
    """timm scales the shorter side to size / crop_pct, then crops the center, both in whole pixels."""
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    scaled = np.asarray(Image.fromarray(pixels).resize(scaled_size, Image.Resampling[interpolation.upper()]))
    preprocessing = TimmConfig(
        input_size=(3, 56, 56), mean=[0], std=[1 / 255], crop_pct=crop_pct, interpolation=interpolation
    ).build_preprocessing()
    inputs = preprocessing(resize(pixels, preprocessing.resizing)[None])
    np.testing.assert_array_equal(inputs[0], scaled[corner[0] :, corner[1] :][:56, :56])


def test_elongated_image_is_not_scaled_in_full(monkeypatch):
    sizes, resize_image = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image,
        "resize",
        lambda image, size, *args, **kwargs: sizes.append(size) or resize_image(image, size, *args, **kwargs),
    )
    resize(np.zeros((1, 1000, 3), np.uint8), TimmConfig().build_preprocessing().resizing)
    assert sizes == [(256, 256)]


def test_crop_has_timm_input_size():
    for side, percentage in itertools.product((160, 176, 224, 288), range(50, 101)):
        config = TimmConfig(input_size=(3, side, side), crop_pct=percentage / 100)
        assert config.build_preprocessing().square_size == side


@pytest.mark.parametrize(("crop_pct", "shape"), [(1, (40, 61)), (0.95, (40, 40)), (0.875, (40, 60))])
def test_resizing_to_image_shape_gives_training_pixels(tmp_path, crop_pct, shape):
    """Programs written for release 0.3.1 use only `image_shape`, and so omit a cropping model's rounding."""
    paths = [tmp_path / "image.png"]
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)).save(paths[0])
    preprocessing = TimmConfig(crop_pct=crop_pct).build_preprocessing()
    np.testing.assert_array_equal(
        read_batch(paths, preprocessing.image_shape, resize=True),
        read_batch(paths, preprocessing.image_shape, resize=preprocessing.resizing),
    )


def test_fine_tuning_and_serving_use_pretrained_resizing(create_random_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    paths = [tmp_path / "data" / split / name / "0.png" for split in ("train", "test") for name in "ab"]
    originals = rng.integers(256, size=(len(paths), 64, 64, 3), dtype=np.uint8)
    for path, pixels in zip(paths, originals, strict=True):
        path.parent.mkdir(parents=True)
        Image.fromarray(pixels).save(path)
    model = create_random_model("vgg11", image_shape=(32, 32, 3))
    preprocessing = model.spec.preparation.model_copy(
        update={"crop_fraction": 0.5, "interpolation": "nearest"}
    )
    save_model(Model(model.spec.model_copy(update={"preparation": preprocessing}), model.variables), "model")
    expected = originals[2:, 1::2, 1::2]

    config = load_config("finetune", data="data", pretrained="model")
    task = load_task(config)
    np.testing.assert_array_equal(task.test.images, expected)
    assert task.spec.preparation == load_model("model").spec.preparation == preprocessing
    legacy_task = load_task(config, legacy=True)
    np.testing.assert_array_equal(legacy_task.test.images, read_batch(paths[2:], (16, 16, 3), resize=True))
    assert legacy_task.spec.preparation.model_dump().keys() == {"image_shape", "mean", "std"}

    batches = []
    monkeypatch.setattr(Model, "__call__", lambda _, images: batches.append(images) or np.zeros((2, 3)))
    predict.main(["model", "data/test"])
    evaluate.main(["model", "--data", "data"])
    np.testing.assert_array_equal(batches, [expected, expected])
