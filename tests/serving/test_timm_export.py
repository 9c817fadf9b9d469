"""Tests `export --format timm`. test_compact_models.py compares its arrays with timm's own checkpoints."""

import json
import math

import chex
import pytest

from ovp_jax._cli import export
from ovp_jax._cli.timm_export import export_timm_checkpoint
from ovp_jax.errors import InputError
from ovp_jax.models.preprocessing import Preprocessing
from ovp_jax.serving import Model, ModelSpec, save_model
from ovp_jax.serving.formats.timm_format import serialize_checkpoint
from ovp_jax.serving.pretrained import load_pretrained


def create_model_without_variables(side=64, crop_fraction=1.0, **fields):
    preprocessing = Preprocessing(image_shape=(side, side, 1), mean=[0], std=[1], crop_fraction=crop_fraction)
    defaults = {"model": "mobilenetv2", "width": 1, "stem": "imagenet", "class_names": ["a"]}
    return Model(ModelSpec(preparation=preprocessing, **defaults | fields), {})


def test_export_round_trips_and_keeps_user_files(create_random_model, tmp_path):
    model = create_random_model("resnet18", "imagenet", (71, 71, 1), width=1, crop_fraction=0.875)
    path, output_directory = tmp_path / "model.safetensors", tmp_path / "timm"
    save_model(model, path)
    export.main([str(path), "--format", "timm", "--output", str(output_directory)])
    loaded = load_pretrained(str(output_directory))
    chex.assert_trees_all_equal(loaded.variables, model.variables)
    assert loaded.class_names == ("a", "b", "犬")
    preprocessing = loaded.spec.preparation
    assert (preprocessing.image_shape, preprocessing.cropped_shape) == ((71, 71, 1), (63, 63))
    assert (*preprocessing.mean, *preprocessing.std) == pytest.approx((99, 70))

    (output_directory / "config.json").write_text("edited")
    for output, force, message in [
        (output_directory, False, "pass --force"),
        (tmp_path, True, "would replace the model file"),
        (path, True, "must be a directory"),
    ]:
        with pytest.raises(InputError, match=message):
            export_timm_checkpoint(path, None, output, force)
    assert (output_directory / "config.json").read_text() == "edited"


def test_crop_pct_gives_resized_size_in_timm():
    for side in range(37, 100):
        files = serialize_checkpoint(create_model_without_variables(side, crop_fraction=0.875))
        config = json.loads(files["config.json"])["pretrained_cfg"]
        assert math.floor(config["input_size"][1] / config["crop_pct"]) == side


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "vgg11", "stem": "small"}, "one of the models resnet18, .* but got vgg11"),
        ({"width": 0.6}, "width=0.35 or 0.5 .* but got width=0.6"),
        ({"stem": "small"}, "needs stem='imagenet'"),
        ({"side": 28}, r"pads its inputs from \(28, 28\)"),
    ],
)
def test_export_rejects_model_that_timm_lacks(fields, message):
    with pytest.raises(InputError, match=message):
        serialize_checkpoint(create_model_without_variables(**fields))


def test_unknown_format_error_suggests_timm():
    with pytest.raises(InputError, match=r"Unknown format 'tim'.*timm"):
        export.main(["run", "--format", "tim", "--output", "checkpoint"])
