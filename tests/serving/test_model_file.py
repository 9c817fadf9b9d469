import json

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

from ovp_jax import load_model
from ovp_jax.data import Split
from ovp_jax.errors import InputError
from ovp_jax.serving import Model, save_model
from ovp_jax.serving.evaluation import predict_labels
from ovp_jax.serving.model_file import read_safetensors

IMAGES = np.random.default_rng(0).integers(256, size=(11, 28, 28, 1), dtype=np.uint8)


@pytest.fixture(scope="module")
def model(create_random_model):
    return create_random_model("vgg11")


def test_model_file_round_trip(model, tmp_path):
    fortran_order_model = Model(model.spec, jax.tree.map(np.asfortranarray, model.variables))
    save_model(fortran_order_model, tmp_path / "m.safetensors")
    loaded = load_model(tmp_path / "m.safetensors")
    assert loaded.spec == model.spec
    chex.assert_trees_all_equal(loaded.variables, model.variables)


def test_logits_are_independent_of_batch_size(model, monkeypatch):
    expected = model(IMAGES)
    monkeypatch.setattr(Model, "batch_size", 4)
    for image_count in (0, 3, 11):
        np.testing.assert_allclose(model(IMAGES[:image_count]), expected[:image_count], atol=1e-5)


def test_predict_labels_covers_each_image_once():
    class OneHotModel:
        batch_size = 4

        def __call__(self, images):
            return np.eye(11)[images.ravel()]

    split = Split(np.arange(11, dtype=np.uint8).reshape(11, 1, 1, 1), np.zeros(11, np.int32))
    assert list(predict_labels(OneHotModel(), split)) == list(range(11))


@pytest.mark.parametrize("images", [IMAGES / 255, IMAGES[0], IMAGES[..., 0], IMAGES[:, :20]])
def test_model_rejects_wrong_dtype_or_shape(model, images):
    with pytest.raises(InputError, match=r"uint8 images of shape \(N, 28, 28, 1\)"):
        model(images)


def test_load_model_rejects_invalid_files(model, tmp_path):
    path = tmp_path / "m.safetensors"
    save_model(model, path)
    valid_content, (arrays, metadata) = path.read_bytes(), read_safetensors(path)
    newer_metadata = {"ovp_jax": json.dumps(json.loads(metadata["ovp_jax"]) | {"format_version": 3})}
    for content, message in [
        (valid_content[:-100], "truncated"),
        (valid_content[:-1] + bytes([valid_content[-1] ^ 1]), "corrupt"),
        (safetensors.numpy.save(arrays), "not written by ovp_jax"),
        (safetensors.numpy.save(arrays, newer_metadata), "Upgrade ovp_jax"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            load_model(path)
    with pytest.raises(InputError, match="in which an epoch has finished"):
        load_model(tmp_path)
