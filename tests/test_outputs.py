"""No command overwrites a file that a user made or edited."""

import shutil
from pathlib import Path

import onnx
import pytest
from PIL import Image

from ovp_jax.__main__ import dispatch_command
from ovp_jax._utils import outputs
from ovp_jax._utils.files import remove_temporary_files
from ovp_jax.config import load_config
from ovp_jax.errors import InputError
from ovp_jax.training.run_directory import open_run
from ovp_jax.training.task import load_task


@pytest.fixture(autouse=True)
def working_directory(trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained_run[0] / "model.safetensors", tmp_path)
    for index in range(2):
        Image.new("RGB", (28, 28), (200 * index,) * 3).save(f"{index}.png")


def change_producer(path):
    model = onnx.load(path)
    model.producer_name = "pytorch"
    onnx.save(model, path)


def add_column(path):
    path.write_bytes(path.read_bytes().replace(b"\r\n", b",checked\r\n"))


def edit_cell(path):
    path.write_bytes(path.read_bytes().replace(b"1.png", b"2.png"))


@pytest.mark.parametrize(
    ("command", "edit_file"),
    [
        ("export model.safetensors --output out.onnx", change_producer),
        ("predict model.safetensors 0.png 1.png --output out.csv", add_column),
        ("predict model.safetensors 0.png 1.png --output out.csv", edit_cell),
    ],
)
def test_edited_output_is_replaced_only_with_force(command, edit_file):
    arguments = command.split()
    path = Path(arguments[-1])
    dispatch_command(arguments)
    dispatch_command(arguments)
    original = path.read_bytes()
    edit_file(path)
    edited = path.read_bytes()
    with pytest.raises(InputError, match="pass --force"):
        dispatch_command(arguments)
    assert path.read_bytes() == edited
    dispatch_command([*arguments, "--force"])
    assert path.read_bytes() == original
    assert not list(Path().glob("*backup*"))


def test_failed_predict_keeps_earlier_output():
    command = ["predict", "model.safetensors", "--output", "out.csv"]
    dispatch_command([*command, "0.png", "1.png"])
    complete_content = Path("out.csv").read_bytes()
    Path("1.png").write_text("corrupt")
    with pytest.raises(InputError, match=r"1\.png"):
        dispatch_command([*command, "1.png"])
    assert Path("out.csv").read_bytes() == complete_content
    with pytest.raises(InputError, match=r"1\.png"):
        dispatch_command([*command, "0.png", "1.png"])
    assert Path("out.backup-1.csv").read_bytes() == complete_content
    assert len(Path("out.csv").read_text().splitlines()) == 2


def test_default_output_renames_users_file(tiny_run_settings):
    for name in ("confusion.png", "confusion.backup-1.png"):
        Path(name).write_text(name)
    dispatch_command(["evaluate", "model.safetensors", "--data", tiny_run_settings["data"]])
    assert Path("confusion.backup-1.png").read_text() == "confusion.backup-1.png"
    assert Path("confusion.backup-2.png").read_text() == "confusion.png"
    assert Path("confusion.png").read_bytes().startswith(b"\x89PNG")


def test_output_records_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("OVP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(outputs, "MAX_RECORD_BYTES", 2 * 4096)
    for index in range(4):
        outputs.write_output(Path(f"{index}.csv"), bytes([index]))
    assert len(list(Path("cache/outputs").iterdir())) == 2


def test_eviction_keeps_other_files_in_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("OVP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(outputs, "MAX_RECORD_BYTES", 0)
    Path("outputs").mkdir()
    Path("outputs/thesis.pdf").write_text("a user's file")
    outputs.write_output(Path("out.csv"), b"content")
    assert [path.name for path in Path("outputs").iterdir()] == ["thesis.pdf"]


def test_only_temporary_files_are_removed():
    for name in (".123.config.toml", ".2026-draft.config.toml"):
        Path(name).touch()
    remove_temporary_files(Path("config.toml"))
    assert [path.name for path in Path().glob(".*.toml")] == [".2026-draft.config.toml"]


def test_run_renames_edited_plot():
    history = [{"epoch": 1, "train_loss": 1.0, "test_accuracy": 50.0}]
    with open_run(Path("run")) as run:
        Path("run/curves.png").write_text("annotated")
        run.save_plots(history)
        run.save_plots([*history, history[0] | {"epoch": 2}])
    assert [path.read_text() for path in Path("run").glob("*backup*")] == ["annotated"]


def test_run_keeps_edited_config_and_user_plot(tiny_run_settings):
    task = load_task(load_config("vgg11", **tiny_run_settings))
    edited = load_config("vgg11", lr=0.3).to_toml()
    with open_run(Path("run")) as run:
        Path("run/config.toml").write_text(edited)
        for _ in range(2):
            run.start_run(task)
        assert [path.read_text() for path in Path("run").glob("*backup*")] == [edited]
        Path("run/layers.png").write_text("mine")
        with pytest.raises(InputError, match=r"has layers\.png"):
            run.start_run(task)
