"""The evaluate command uses only unseen images, and matches classes by name."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ovp_jax import load_model
from ovp_jax._cli import evaluate, predict
from ovp_jax.config import load_config
from ovp_jax.data import load_dataset, resize
from ovp_jax.errors import InputError
from ovp_jax.serving import Model, save_model
from ovp_jax.training import train
from ovp_jax.training.task import load_task

IMAGES = np.random.default_rng(0).integers(256, size=(120, 12, 12, 1), dtype=np.uint8)
SETTINGS = {"width": 0.015625, "epochs": 1, "image_size": 8, "validation": 0.25}


def save_images(directory, images, class_names=("1", "2", "3"), prefix=""):
    for index, image in enumerate(images):
        path = Path(directory, class_names[index % len(class_names)], f"{prefix}{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(path)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A run with `--data .` on 60 images: 36 for training, 12 for validation and 12 for testing."""
    data_directory = tmp_path_factory.mktemp("noise")
    save_images(data_directory, IMAGES[:60])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(data_directory)
        train("vgg11", data=".", quiet=True, **SETTINGS)
    (directory,) = (data_directory / "runs").iterdir()
    return directory


@pytest.fixture
def run_evaluate(run_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(data, *options, model=run_directory):
        evaluate.main([str(model), "--data", str(data), "--output", "confusion.png", *options])
        return capsys.readouterr().out

    monkeypatch.setattr(evaluate, "MAX_PLOTTED_CLASSES", 0)  # plotting would dominate the duration
    return run_command


def test_run_inside_data_directory_resumes_and_prints_classes(run_directory, monkeypatch, capsys):
    monkeypatch.chdir(run_directory.parents[1])
    train("vgg11", data=".", **SETTINGS)
    output = capsys.readouterr().out
    assert "Resuming after epoch 1" in output
    assert "36 training, 12 validation, 12 test images" in output
    assert "3 (training images): 1 (12), 2 (12), 3 (12)" in output


def test_renamed_files_give_reported_accuracy(run_directory, run_evaluate):
    save_images("renamed", IMAGES[:60], prefix="IMG_")
    accuracy = json.loads((run_directory / "metrics.jsonl").read_text())["test_accuracy"]
    output = run_evaluate("renamed")
    assert "Excluded 0 of 12 images" in output
    assert f"Test accuracy: {accuracy:.2f}%" in output


def test_added_images_do_not_expose_training_images(run_directory, run_evaluate):
    save_images("extended", IMAGES)
    test = load_dataset("extended").test
    original = load_dataset(run_directory.parents[1]).train
    seen_count = len(
        {image.tobytes() for image in test.images} & {image.tobytes() for image in original.images}
    )
    assert seen_count > 0
    output = run_evaluate("extended")
    assert f"Excluded {seen_count} of 24 images" in output
    assert f" of {24 - seen_count} images)" in output


@pytest.mark.parametrize("size", [12, 8], ids=["original", "resized_copies"])
def test_training_and_validation_images_are_evaluated_only_with_whole_option(run_evaluate, size):
    save_images("moved/test", [resize(image, size) for image in IMAGES[:60]])
    output = run_evaluate("moved")
    assert "Excluded 48 of 60 images" in output
    assert " of 12 images)" in output
    output = run_evaluate("moved", "--whole")
    assert "Included 48 of 60 images" in output
    assert " of 60 images)" in output


def test_dataset_of_only_training_images_is_rejected(run_directory, run_evaluate):
    split = load_dataset(run_directory.parents[1]).train
    np.savez("seen.npz", x_test=split.images, y_test=split.labels + 1)
    with pytest.raises(InputError, match="all 48 test images"):
        run_evaluate("seen.npz")


def test_fine_tuned_model_inherits_record(run_directory, run_evaluate, caplog):
    save_images("new/train", IMAGES[60:])
    save_images("new/test", IMAGES[:60])
    task = load_task(load_config("vgg11", data="new", pretrained=run_directory, image_size=10))
    assert len(task.test) == 12
    assert "48 of the 60 test images" in caplog.text
    save_model(Model(task.spec, task.pretrained.variables, task.training_record), "tuned.safetensors")
    save_images("all/test", IMAGES)
    assert "Excluded 108 of 120 images" in run_evaluate("all", model="tuned.safetensors")


def test_test_limit_counts_only_unseen_images(run_directory, run_evaluate):
    save_images("new/train", IMAGES[60:])
    save_images("new/test", IMAGES[:60])
    for test_limit in (1, 10):  # a study's tuning trials have a limit of 1
        config = load_config("vgg11", data="new", pretrained=run_directory, test_limit=test_limit)
        assert len(load_task(config).test) == test_limit
    assert " of 10 images)" in run_evaluate("new", "--test-limit=10")


def test_validation_images_of_pretrained_model_are_reported(run_directory, caplog):
    load_task(load_config("vgg11", data=run_directory.parents[1], pretrained=run_directory, validation=0.5))
    assert "24 of the 24 validation images" in caplog.text


def test_missing_record_is_reported(run_directory, run_evaluate, caplog):
    model, data_directory = load_model(run_directory), run_directory.parents[1]
    save_model(Model(model.spec, model.variables), "no_record.safetensors")
    assert "The model has no record" in run_evaluate(data_directory, model="no_record.safetensors")
    task = load_task(load_config("vgg11", data=data_directory, pretrained="no_record.safetensors"))
    assert "missing or incomplete" in caplog.text
    save_model(Model(task.spec, model.variables, task.training_record), "tuned.safetensors")
    assert "fine-tuned from one that has no record" in run_evaluate(data_directory, model="tuned.safetensors")


def test_numeric_class_names_are_matched_by_name(run_evaluate):
    save_images("shifted", IMAGES[60:], class_names=("0", "1", "2"))
    np.savez("shifted.npz", x_test=IMAGES[60:63], y_test=[0, 1, 2])
    for data in ("shifted", "shifted.npz"):
        with pytest.raises(InputError, match="The model has no class 0"):
            run_evaluate(data, "--whole")
    shutil.rmtree("shifted/0")
    assert [line.split()[0] for line in run_evaluate("shifted", "--whole").splitlines()[2:4]] == ["1", "2"]


def test_only_unnamed_classes_are_matched_by_index(run_directory, run_evaluate):
    model = load_model(run_directory)
    spec = model.spec.model_copy(update={"class_names": ("ant", "bee", "cow")})
    save_model(replace(model, spec=spec), "named.safetensors")
    np.savez("unnamed.npz", x_test=IMAGES[60:63], y_test=[0, 1, 2])
    assert "\ncow " in run_evaluate("unnamed.npz", model="named.safetensors")
    save_images("numbered", IMAGES[60:], class_names=("0", "1", "2"))
    with pytest.raises(InputError, match="The model has no class 0, 1, 2"):
        run_evaluate("numbered", model="named.safetensors")


def test_images_are_resized_for_non_square_model(run_directory, run_evaluate, capsys):
    model = load_model(run_directory)
    preparation = model.spec.preparation.model_copy(update={"image_shape": (8, 16, 1)})
    save_model(
        replace(model, spec=model.spec.model_copy(update={"preparation": preparation})), "wide.safetensors"
    )
    save_images("large", [resize(image, (64, 128)) for image in IMAGES[60:63]])
    predict.main(["wide.safetensors", "large"])
    assert len(capsys.readouterr().out.splitlines()) == 4
    assert " of 3 images)" in run_evaluate("large", "--whole", model="wide.safetensors")
