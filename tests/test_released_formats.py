"""Backward compatibility of stored files. Never regenerate these fixtures; add a directory instead."""

import json
import shutil
from pathlib import Path

import chex
import flax
import numpy as np
import pytest
from PIL import Image

from ovp_jax import collapse_params, load_model
from ovp_jax._cli import evaluate
from ovp_jax._cli.data_loading import load_model_splits
from ovp_jax.config import load_config
from ovp_jax.errors import InputError
from ovp_jax.experiments import run_study
from ovp_jax.experiments.scheduler import Scheduler
from ovp_jax.training import restore, train
from ovp_jax.training.legacy import load_run_task

V1 = Path(__file__).parent / "fixtures" / "v1"
V2 = V1.with_name("v2")
V3 = V1.with_name("v3")  # written by release 0.3.1, on class directories that contain duplicate images
V3_SETTINGS = {"data": "noise", "width": 0.015625, "validation": 0.25}


def test_v1_model_file_gives_stored_logits():
    expected, model = np.load(V1 / "expected.npz"), load_model(V1 / "run" / "model.safetensors")
    assert model.class_names == ("dark", "light")
    np.testing.assert_allclose(model(np.load(V1 / "data.npz")["x_test"]), expected["logits"], atol=1e-5)


@pytest.mark.parametrize("stored", [V1, V2], ids=["v1", "v2"])
def test_released_run_directory_restores_and_resumes(stored, tmp_path):
    directory = shutil.copytree(stored / "run", tmp_path / "run")
    chex.assert_trees_all_close(
        restore(directory).collapsed_variables(), load_model(directory).variables, atol=1e-6
    )
    train(directory / "config.toml", directory, quiet=True, data=V1 / "data.npz", epochs=2)
    first, second = (directory / "metrics.jsonl").read_text().splitlines()
    assert json.loads(first) == json.loads((stored / "run" / "metrics.jsonl").read_text())
    np.testing.assert_allclose(
        json.loads(second)["train_loss"], np.load(stored / "expected.npz")["next_loss"], rtol=1e-3
    )


def test_v1_factorized_tree_collapses_to_kernel():
    tree = flax.serialization.msgpack_restore((V1 / "factored.msgpack").read_bytes())
    kernel = np.sin(np.arange(120.0)).reshape(3, 2, 4, 5)
    chex.assert_trees_all_close(
        collapse_params(tree), {name: {"kernel": kernel} for name in ("qr", "svd")}, atol=1e-5
    )


@pytest.mark.parametrize("file", ["factored.msgpack", "normed.msgpack"])
def test_v2_factors_collapse_to_stored_kernels(file):
    stored = flax.serialization.msgpack_restore((V2 / file).read_bytes())
    chex.assert_trees_all_close(collapse_params(stored["factored"]), stored["collapsed"], atol=1e-5)


@pytest.fixture
def v3_expected(tmp_path, monkeypatch):
    """Recreates the image directory of the V3 fixtures in the working directory."""
    monkeypatch.chdir(tmp_path)
    expected = np.load(V3 / "expected.npz")
    for name, image in zip(expected["paths"], expected["images"], strict=True):
        Path("noise", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("noise", name))
    return expected


def test_legacy_run_resumes_on_its_split(v3_expected, capsys, caplog, monkeypatch):
    monkeypatch.setattr(evaluate, "MAX_PLOTTED_CLASSES", 0)
    directory = shutil.copytree(V3 / "run", Path("run"))
    task = load_run_task(load_config("vgg11", **V3_SETTINGS), (), directory)
    for name in ("train", "validation", "test"):
        np.testing.assert_array_equal(getattr(task, name).images, v3_expected[name])
    training_images = {image.tobytes() for name in ("train", "validation") for image in v3_expected[name]}
    leaked_count = sum(image.tobytes() in training_images for image in v3_expected["test"])
    assert f"{leaked_count} of the 8 test images are also used for training" in caplog.text

    evaluate.main(["run", "--data", "noise"])
    output, metrics = capsys.readouterr().out, json.loads((directory / "metrics.jsonl").read_text())
    assert "no record" in output
    assert f"Test accuracy: {metrics['test_accuracy']:.2f}%" in output

    train("vgg11", directory, quiet=True, epochs=2, **V3_SETTINGS)
    metrics = json.loads((directory / "metrics.jsonl").read_text().splitlines()[1])
    np.testing.assert_allclose(metrics["train_loss"], v3_expected["next_loss"], rtol=1e-3)
    evaluate.main(["run", "--data", "noise"])
    assert f"Excluded {leaked_count} of 8 images" in capsys.readouterr().out

    # The default directory's name depends on the batch size, which the legacy split determines.
    config = load_config("vgg11", epochs=2, **V3_SETTINGS)
    default_name = load_config(directory / "config.toml").get_run_name()
    assert load_run_task(config, (), None).config.get_run_name() != default_name
    shutil.copytree(directory, Path("runs", default_name))
    assert load_run_task(config, (), None).config.get_run_name() == default_name
    caplog.clear()
    new_task = load_run_task(load_config(config, epochs=3), (), None)
    assert not new_task.training_record.has_legacy_split
    assert "release 0.3.1" not in caplog.text


def test_calibration_of_legacy_model_excludes_test_images(v3_expected):
    splits = load_model_splits(load_model(V3 / "run"), "noise", None, test_only=False)
    np.testing.assert_array_equal(splits["test"].images, v3_expected["test"])
    assert not splits["train"].match_digests(splits["test"].get_digests()).any()


def test_ambiguous_pixel_range_is_rejected_for_legacy_model(tmp_path):
    images = np.random.default_rng(0).random((4, 8, 8))
    images[0, 0, 0] = 1.02
    np.savez(tmp_path / "floats.npz", x_test=images, y_test=[0, 1, 0, 1])
    output = tmp_path / "confusion.png"
    with pytest.raises(InputError, match=r"to 1\.02"):
        evaluate.main([str(V3 / "run"), f"--data={tmp_path / 'floats.npz'}", f"--output={output}"])


@pytest.mark.parametrize(("is_legacy", "expected_method"), [(True, "normed"), (False, "whitened")])
def test_auto_arm_keeps_its_method_in_legacy_study(is_legacy, expected_method, v3_expected, monkeypatch):
    if is_legacy:
        shutil.copytree(V3 / "study", "study")
        shutil.copytree(V3 / "study_runs", "study/runs")
    Path("plan.toml").write_text((V3 / "plan.toml").read_text() + 'auto = { method = "auto" }')
    jobs = []
    monkeypatch.setattr(Scheduler, "run_jobs", lambda self, new_jobs: jobs.extend(new_jobs))
    run_study("plan.toml", "study", quiet=True, epochs=1, **V3_SETTINGS)
    assert [job.task.config.method for job in jobs if job.arm.name == "auto"] == [expected_method]


def test_legacy_study_resumes_on_its_split(v3_expected):
    directory = shutil.copytree(V3 / "study", Path("study"))
    shutil.copytree(V3 / "study_runs", directory / "runs")  # stored apart, since git ignores runs/
    stored = {path: path.read_bytes() for path in directory.glob("runs/*/seed0/result.json")}
    results = run_study(V3 / "plan.toml", directory, quiet=True, seeds=2, epochs=1, **V3_SETTINGS)
    assert {path: path.read_bytes() for path in directory.glob("runs/*/seed0/result.json")} == stored
    fingerprints = [run.fingerprint for arm in results.arms for run in arm.runs]
    assert fingerprints == 4 * [json.loads(next(iter(stored.values())))["fingerprint"]]
