import csv
import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ovp_jax import load_model
from ovp_jax.__main__ import dispatch_command
from ovp_jax._cli import evaluate, predict
from ovp_jax.data import load_dataset
from ovp_jax.errors import InputError


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_evaluate_in_new_process_matches_reported_accuracy(
    trained_run, tiny_run_settings, run_python, tmp_path
):
    shutil.copy(trained_run[0] / "model.safetensors", tmp_path / "copy.safetensors")
    result = run_python("-m", "ovp_jax.evaluate", "copy.safetensors", "--data", tiny_run_settings["data"])
    last_metrics = json.loads((trained_run[0] / "metrics.jsonl").read_text().splitlines()[-1])
    assert f"Test accuracy: {last_metrics['test_accuracy']:.2f}%" in result.stdout
    with Image.open("confusion.png") as image:
        assert image.format == "PNG"


def test_evaluate_matches_classes_by_name(trained_run, tiny_run_settings, tmp_path, capsys):
    data, model = load_dataset(tiny_run_settings["data"]), load_model(trained_run[0])
    for index, (image, label) in enumerate(zip(data.test.images, data.test.labels, strict=True)):
        if label:  # one class is missing, and the others sort differently as directories
            (directory := tmp_path / "images" / "test" / data.class_names[label]).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(image).save(directory / f"{index}.png")
    evaluate.main([str(trained_run[0]), "--data", "images", "--output", "c.png"])
    output, predicted = capsys.readouterr().out, model(data.test.images).argmax(1)
    for label in (1, 2):
        accuracy = 100 * np.mean(predicted[data.test.labels == label] == label)
        assert re.search(
            rf"^{re.escape(data.class_names[label])} +12 +{accuracy:.2f}% ", output, re.MULTILINE
        )
    with pytest.raises(InputError, match="The model has no class Ankle boot"):
        evaluate.main([str(trained_run[0]), "--data", "sample", "--output", "c.png"])


def test_predict_writes_top_k_csv_and_table(trained_run, tiny_run_settings, tmp_path, capsys):
    images, model = load_dataset(tiny_run_settings["data"]).test.images[:2], load_model(trained_run[0])
    (tmp_path / "more").mkdir()
    names = ["=1+1 \x1b[2J.PNG", "more/猫.png"]
    for image, name in zip(images, names, strict=True):
        Image.fromarray(image).save(name)
    predict.main([str(trained_run[0]), names[0], "more", "--top-k", "5", "--output", "out.csv"])
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    exponentials = np.exp(model(images))
    assert [row["path"] for row in rows] == [f"'{names[0]}"] * 3 + [names[1]] * 3
    for image_rows, expected in zip(
        (rows[:3], rows[3:]), exponentials / exponentials.sum(1, keepdims=True), strict=True
    ):
        assert [row["label"] for row in image_rows] == [
            ["dark", "'=mid", "[red]light"][c] for c in np.argsort(-expected)
        ]
        assert [float(row["probability"]) for row in image_rows] == pytest.approx(
            sorted(expected)[::-1], abs=1e-5
        )

    Image.new("L", (300, 200)).save("more/large.jpg")
    capsys.readouterr()
    predict.main([str(trained_run[0]), "."])
    header, *lines = capsys.readouterr().out.splitlines()
    assert (header.split(), len(lines)) == (["path", "label", "probability"], 3)
    assert lines[0].startswith("=1+1 \\x1b[2J.PNG")

    (tmp_path / "more" / "broken.jpg").write_text("not an image")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        predict.main([str(trained_run[0]), "more", "--output", "out.csv"])
    assert len((tmp_path / "out.csv").read_bytes().splitlines()) == 3
    (tmp_path / "labels.csv").write_text("path,label\n")
    with pytest.raises(InputError, match="is not replaced"):
        predict.main([str(trained_run[0]), "more", "--output", "labels.csv"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train --config vgg11_tqdr", "Did you mean 'vgg11_tqrd'?"),
        ("train --config vgg11 --epoch 3", "Did you mean '--epochs'?"),
        ("train --config vgg11 --model resnet-18", "Did you mean 'resnet18'?"),
        ("train --config vgg11 --lr fast", "Invalid lr: 'fast'"),
        ("train --config vgg11 --data sampel", "Did you mean 'sample'?"),
        ("train --config custom --pretrained resnet18.a1_in1k", "Did you mean 'timm/resnet18.a1_in1k'?"),
        ("train --config quickstart --logger tensorbord", "Did you mean 'tensorboard'?"),
        ("evaluate nowhere --data sample", "There is no file nowhere"),
        ("predict RUN nowhere.jpg", "No such file"),
        ("export RUN --format onx --output m.onx", "Did you mean 'onnx'?"),
        ("export RUN --output RUN/model.safetensors", "Cannot export .safetensors files"),
        ("export RUN --output model.tflite --force", "must end in .onnx or .stablehlo"),
        ("export RUN --format onnx --output model.tflite", "--format is onnx, but --output ends in .tflite"),
        ("export RUN --format onnx --output m.stablehlo", "--format is onnx"),
        ("predict RUN nowhere.jpg --output out.xlsx", "must end in .csv"),
        ("predict RUN nowhere.jpg --output out.csv", "No such file"),
        ("evaluate RUN --data sample --output matrix.pdf", "must end in .png"),
        ("evaluate RUN --data sample --output RUN/curves.png", "is not replaced"),
        ("study --redraw .", "is not a study directory"),
    ],
)
def test_invalid_arguments_raise_one_line_error_and_write_nothing(arguments, message, trained_run, tmp_path):
    with pytest.raises(InputError) as error:
        dispatch_command(arguments.replace("RUN", str(trained_run[0])).split())
    assert message in str(error.value)
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())


def test_input_error_exits_without_traceback(run_python):
    result = run_python("-m", "ovp_jax.train", "--config", "quickstrat")
    assert result.returncode == 2
    assert result.stderr == "error: No preset or file is named 'quickstrat'. Did you mean 'quickstart'?\n"


def read_help(arguments, capsys):
    """Returns the text of each option in a command's help, on one line."""
    with pytest.raises(SystemExit, match="0"):
        dispatch_command(arguments.split())
    entries = re.split(r"\n  (?=-)|\n\n", capsys.readouterr().out)
    return {entry.split()[0].rstrip(","): " ".join(entry.split()) for entry in entries}


def test_help_describes_each_command(capsys):
    dispatch_command(["--help"])
    commands = re.findall(r"^  (\w+) +\w+ .+\.$", capsys.readouterr().out, re.MULTILINE)
    assert sorted(commands) == ["evaluate", "export", "predict", "study", "train"]
    for command in commands:
        assert "--help" in read_help(f"{command} --help", capsys)["-h"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train --help", {"--epochs": 150, "--data": "cifar10"}),
        ("train --help --config=resnet50b_rsvd", {"--model": "resnet50", "--stages": "C1,C2"}),
        ("train --config mine.toml -h", {"--lr": 0.5, "--data": "100%s", "--flip": True}),
        ("train --config custom --optimizer adamw -h", {"--lr": 0.003, "--weight-decay": 0.1}),
        ("study --optimizer muon -h", {"--lr": 0.01}),
        ("study --help", {"--seeds": 5, "--epochs": 150}),
        (
            "study --config plan.toml -h",
            {"--seeds": 7, "--lr": 0.5, "--epochs": 9, "--method": "set per arm"},
        ),
        ("study --config plan.toml --recipe resnet18 -h", {"--model": "resnet18", "--lr": 0.002}),
    ],
)
def test_help_shows_values_of_chosen_config(arguments, expected, capsys):
    Path("mine.toml").write_text("lr = 0.5\ndata = '100%s'\nflip = true")
    Path("plan.toml").write_text("recipe = 'mine.toml'\nseeds = 7\nsettings.epochs = 9\narms.a.method = 'lu'")
    entries = read_help(arguments, capsys)
    for option, value in expected.items():
        assert entries[option].endswith(f"[{value}]")


def test_version_option(capsys):
    dispatch_command(["--version"])
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"ovp {project['version']}\n"
