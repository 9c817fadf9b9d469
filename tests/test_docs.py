"""The code examples in the README and the manual run and give the documented results."""

import re
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from PIL import ExifTags, Image

from ovp_jax import collapse_params, load_model
from ovp_jax._cli import export
from ovp_jax.config import Config
from ovp_jax.data import load_dataset, read_batch
from ovp_jax.experiments.plan import PLANS, Plan, expand_arms, load_plan
from ovp_jax.factors import METHODS
from ovp_jax.models.preprocessing import Preprocessing
from ovp_jax.serving import Model, ModelSpec
from ovp_jax.serving.exporting import export_model

ROOT = Path(__file__).parent.parent


def run_examples(page):
    """Executes each Python block of `page` in order, and yields the namespace after each."""
    namespace = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, namespace)
        yield namespace


def test_readme_example_trains_and_collapses():
    (namespace,) = run_examples("README.md")
    model, images, params = namespace["model"], namespace["images"], namespace["state"].params
    assert namespace["compute_loss"](params) < namespace["compute_loss"](
        model.init(jax.random.key(1), images)
    )
    assert list(params["params"]["layers_0"]["kernel"]) == ["ovp_whitened"]
    chex.assert_trees_all_equal_shapes(namespace["served_params"], model.init(jax.random.key(1), images))


def test_library_page_examples_run():
    *_, namespace = run_examples("docs/library.md")
    assert namespace["y"].shape == (1, 8, 8, 16)


def test_auto_page_example_preserves_outputs():
    (namespace,) = run_examples("docs/auto.md")
    model, x = namespace["model"], namespace["x"]
    np.testing.assert_allclose(namespace["y"], model.apply(model.init(jax.random.key(0), x), x), atol=1e-5)


def test_methods_page_example_round_trips(monkeypatch):
    monkeypatch.setitem(METHODS, "weight_norm", None)  # so that it is removed afterwards
    (namespace,) = run_examples("docs/methods.md")
    chex.assert_trees_all_close(collapse_params(namespace["factored"]), namespace["params"], atol=1e-6)


def test_models_page_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (namespace,) = run_examples("docs/models.md")
    test = load_dataset("sample").test.subset(256)
    assert np.mean(namespace["model"](test.images).argmax(axis=1) == test.labels) > 0.3


def test_study_page_shows_compare_scores_output():
    (namespace,) = run_examples("docs/study.md")
    assert f"```text\n{namespace['comparison']}\n```" in (ROOT / "docs/study.md").read_text()


def test_study_page_plan_expands_and_keys_are_documented(tmp_path):
    page = (ROOT / "docs/study.md").read_text()
    (tmp_path / "plan.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    assert len(expand_arms(load_plan(tmp_path / "plan.toml"), {})) == 6
    assert all(f"`{name}`" in page for name in [*Plan.model_fields, *PLANS])


def test_serving_examples_give_same_logits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (training_namespace,) = run_examples("docs/training.md")
    model = load_model("runs/first")
    chex.assert_trees_all_close(training_namespace["variables"], model.variables, atol=1e-6)
    for file in ("model.onnx", "model.stablehlo"):
        export.main(["runs/first", "--output", file])
    Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)).resize(
        (450, 300)
    ).save("image.jpg")
    expected = model(read_batch(["image.jpg"], (28, 28, 1), resize=True))
    _, onnx, stablehlo, _, flax = [np.array(scope["logits"]) for scope in run_examples("docs/serving.md")]
    np.testing.assert_allclose([onnx, stablehlo, flax], [expected] * 3, atol=1e-5)


@pytest.mark.parametrize(
    "fields",
    [
        {"image_shape": (32, 48, 3)},
        {"image_shape": (32, 32, 1), "crop_fraction": 0.875, "interpolation": "bilinear"},
    ],
)
def test_onnx_example_preprocesses_as_predict_does(fields, trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = load_model(trained_run[0])
    preparation = Preprocessing(**model.spec.preparation.model_dump() | fields)
    export_model(
        Model(ModelSpec(**dict(model.spec) | {"preparation": preparation}), model.variables), "model.onnx"
    )
    example = re.search(
        r"```python\n(import json\n[^`]*onnxruntime[^`]*)```", (ROOT / "docs/serving.md").read_text()
    )[1]
    noise = np.random.default_rng(0).integers(256, size=(250, 300, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for pixels, options in [
        (noise, {"format": "PNG"}),
        (noise[..., :2], {"format": "PNG"}),
        (noise[..., 0], {"format": "GIF", "transparency": 3}),
        (noise.view(np.uint16)[..., 0], {"format": "PNG"}),
        (noise[..., :3], {"format": "JPEG", "exif": exif}),
    ]:
        Image.fromarray(pixels).save("image.jpg", **options)
        exec(example, namespace := {})
        expected = read_batch(["image.jpg"], preparation.image_shape, resize=preparation.resizing)
        np.testing.assert_array_equal(namespace["images"], expected)


@pytest.mark.parametrize("name", Config.model_fields)
def test_config_field_is_documented(name):
    assert f"`{name}`" in (ROOT / "docs/training.md").read_text()
