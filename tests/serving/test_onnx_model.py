"""The evaluate and predict commands on ONNX exports."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from ovp_jax import load_model
from ovp_jax._cli import evaluate, predict
from ovp_jax.data import load_dataset
from ovp_jax.errors import InputError
from ovp_jax.serving import TrainingRecord, save_model
from ovp_jax.serving.exporting import export_model
from ovp_jax.serving.training_record import MAX_JSON_DIGESTS


@pytest.fixture(scope="module")
def exported_directory(trained_run, tmp_path_factory):
    """Holds a model with nearest-neighbor resizing, as a model file and as ONNX, and a noise image."""
    directory, model = tmp_path_factory.mktemp("exported"), load_model(trained_run[0])
    preprocessing = model.spec.preparation.model_copy(update={"interpolation": "nearest"})
    model = replace(model, spec=model.spec.model_copy(update={"preparation": preprocessing}))
    save_model(model, directory / "m.safetensors")
    export_model(model, directory / "m.onnx")
    pixels = np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(directory / "image.png")
    return directory


@pytest.fixture(autouse=True)
def working_directory(exported_directory, monkeypatch):
    monkeypatch.chdir(exported_directory)
    monkeypatch.setattr(evaluate, "MAX_PLOTTED_CLASSES", 0)  # plotting would dominate the duration


def save_with_metadata(path, **metadata):
    proto = onnx.load("m.onnx")
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, path)


def read_probabilities(path, capsys):
    predict.main([path, "image.png", "--top-k=3"])
    rows = map(str.split, capsys.readouterr().out.splitlines()[1:])
    return {label: float(probability) for _, label, probability in rows}


def test_predict_matches_model_file(capsys):
    Path("no_suffix").write_bytes(Path("m.onnx").read_bytes())
    expected = read_probabilities("m.safetensors", capsys)
    for path in ("m.onnx", "no_suffix"):
        assert read_probabilities(path, capsys) == pytest.approx(expected, abs=1e-4)


def test_evaluate_matches_model_file_and_excludes_training_images(tiny_run_settings, capsys):
    data = load_dataset(tiny_run_settings["data"])
    images = np.concatenate([data.test.images, data.train.images[:5]])
    labels = np.random.default_rng(0).choice(3, len(images), p=[0.6, 0.3, 0.1])
    np.savez("mixed.npz", x_test=images, y_test=labels)
    outputs = []
    for path in ("m.safetensors", "m.onnx"):
        evaluate.main([path, "--data", "mixed.npz"])
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert "Excluded 5 of 42 images" in outputs[1]

    labels, predicted = labels[:-5], load_model("m.safetensors")(data.test.images).argmax(axis=1)
    recalls = [100 * np.mean(predicted[labels == label] == label) for label in range(3)]
    assert f"Balanced accuracy: {np.mean(recalls):.2f}%" in outputs[1]
    label = np.bincount(predicted[predicted == labels]).argmax()
    recall, precision = recalls[label], 100 * np.mean(labels[predicted == label] == label)
    row = f"{recall:.2f}% +{precision:.2f}% +{2 / (1 / recall + 1 / precision):.2f}%"
    assert re.search(rf"{re.escape(data.class_names[label])} +\d+ +{row}\n", outputs[1])


def test_commands_import_no_jax(exported_directory, tiny_run_settings, run_python):
    """The `slow_modules`, which only annotations and datasets need, would delay the start of predict."""
    for command, argument, slow_modules in [
        ("predict", exported_directory / "image.png", {"jaxtyping", "filelock", "rich.console"}),
        ("evaluate", f"--data={tiny_run_settings['data']}", set()),
    ]:
        arguments = ["-m", f"ovp_jax.{command}", exported_directory / "m.onnx", argument]
        result = run_python("-X", "importtime", *arguments)
        modules = set(re.findall(r"\| +([\w.]+)$", result.stderr, re.MULTILINE))
        assert result.returncode == 0
        assert modules & {"onnxruntime", "jax", "jaxlib", "flax", "onnx", *slow_modules} == {"onnxruntime"}


def test_export_of_release_0_3_1_has_bicubic_resizing_and_no_record(trained_run, tiny_run_settings, capsys):
    save_with_metadata("old.onnx", class_names='["dark", "=mid", "[red]light"]')
    expected = read_probabilities(str(trained_run[0]), capsys)
    assert read_probabilities("old.onnx", capsys) == pytest.approx(expected, abs=1e-4)
    assert read_probabilities("m.onnx", capsys) != pytest.approx(expected, abs=1e-4)
    evaluate.main(["old.onnx", "--data", tiny_run_settings["data"]])
    assert "The model has no record" in capsys.readouterr().out


def test_large_record_is_exported_as_missing():
    record = TrainingRecord(np.arange(MAX_JSON_DIGESTS + 1, dtype=np.uint64))
    restored = TrainingRecord.from_json(record.to_json())
    assert (len(restored.digests), restored.is_complete, restored.has_legacy_split) == (0, False, False)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "lacks the class names"),
        ({"class_names": "[1"}, "metadata is invalid"),
        ({"class_names": '["a", "b"]'}, "metadata is invalid"),
        ({"class_names": '["a", "b", "c"]', "interpolation": '"cubic"'}, "metadata is invalid"),
        ({"class_names": '["a", "b", "c"]', "training_record": "[1]"}, "metadata is invalid"),
    ],
)
def test_invalid_metadata_is_rejected(metadata, message):
    save_with_metadata("invalid.onnx", **metadata)
    with pytest.raises(InputError, match=message):
        predict.main(["invalid.onnx", "image.png"])


@pytest.mark.parametrize("byte_count", [0, 1000])
def test_truncated_file_is_rejected_without_other_output(byte_count, capfd):
    Path("truncated.onnx").write_bytes(Path("m.onnx").read_bytes()[:byte_count])
    with pytest.raises(InputError, match=r"^truncated\.onnx is corrupt, or is not an ONNX file \(.*\)\.$"):
        predict.main(["truncated.onnx", "image.png"])
    assert capfd.readouterr() == ("", "")


def test_model_option_is_rejected():
    with pytest.raises(InputError, match="omit --model"):
        predict.main(["m.onnx", "image.png", "--model", "net.py:Net"])


def test_load_model_rejects_onnx_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"\x08\x08\x12\x07ovp_jax")
    with pytest.raises(InputError, match="only the evaluate and predict commands"):
        load_model(path)
