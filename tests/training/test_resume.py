import json
import os
import shutil
import signal
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

from ovp_jax import load_model
from ovp_jax.config import load_config
from ovp_jax.errors import DivergedError, InputError
from ovp_jax.training import restore, train
from ovp_jax.training.run_directory import open_run
from ovp_jax.training.task import load_task

cpu_only = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="only CPU runs are guaranteed to be deterministic"
)


@pytest.fixture
def run_directory(trained_run, tmp_path):
    return shutil.copytree(trained_run[0], tmp_path / "run")


def read_outputs(run_directory):
    history = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    log = [(metrics["epoch"], metrics["train_loss"], metrics["test_accuracy"]) for metrics in history]
    return log, (run_directory / "model.safetensors").read_bytes()


def read_files(run_directory):
    return {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}


# Sends itself SIGKILL just before the nth rename. Every file and checkpoint is committed by a rename.
KILL_SCRIPT = """
import itertools, os, signal, sys
from ovp_jax._cli.command import run_command
from ovp_jax._cli.train import main
count, last = itertools.count(1), int(sys.argv[1])
def kill_before_rename(event, arguments):
    if event == "os.rename" and "killed" in str(arguments[0]) and next(count) == last:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_before_rename)
run_command(main, sys.argv[2:])
"""


@cpu_only
def test_repeatedly_killed_run_matches_uninterrupted_run(
    subprocess_run_settings, format_flags, run_python, tmp_path
):
    arguments = [
        "--config=vgg11_tqrd",
        "--flip",
        "--crop",
        "--schedule=cosine",
        *format_flags(subprocess_run_settings),
    ]
    assert run_python("-m", "ovp_jax.train", *arguments, "--workdir=uninterrupted").returncode == 0
    arguments.append("--save-interval=0")
    for rename_index in range(3, 30):
        result = run_python("-c", KILL_SCRIPT, rename_index, *arguments, "--workdir=killed")
        if result.returncode == 0:
            break
        assert result.returncode == -signal.SIGKILL, result.stderr
    assert rename_index > 5
    assert read_outputs(tmp_path / "killed") == read_outputs(tmp_path / "uninterrupted")
    assert sorted(os.listdir(tmp_path / "killed")) == sorted(os.listdir(tmp_path / "uninterrupted"))  # noqa: PTH208


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_run_and_prints_resume_hint(signal_number, tiny_run_settings, format_flags, tmp_path):
    command = [
        sys.executable,
        "-m",
        "ovp_jax.train",
        "--config=vgg11_tqrd",
        *format_flags(tiny_run_settings | {"epochs": 10**6}),
    ]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            next(line for line in run.stdout if line.startswith("epoch 1/"))
            run.send_signal(signal_number)
            _, errors = run.communicate(timeout=120)
        finally:
            run.kill()
    assert run.returncode == 128 + signal_number
    assert "Repeat the command to resume" in errors
    assert "Traceback" not in errors
    assert restore(next((tmp_path / "runs").iterdir())).step > 0


@cpu_only
def test_constant_schedule_run_can_be_extended(trained_run, tiny_run_settings, tmp_path):
    for epochs in (1, 3):
        train("vgg11_tqrd", tmp_path, quiet=True, **tiny_run_settings | {"epochs": epochs})
    assert read_outputs(tmp_path) == read_outputs(trained_run[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5, "seed": 1}, "lr is 0.02, not 0.5, seed is 0, not 1"),
        ({"epochs": 2}, "has trained 3 epochs"),
    ],
)
def test_different_config_is_rejected(change, message, run_directory, tiny_run_settings):
    before = read_files(run_directory)
    with pytest.raises(InputError, match=message):
        train("vgg11_tqrd", run_directory, **tiny_run_settings | change)
    assert read_files(run_directory) == before


def test_edited_config_is_rejected(run_directory):
    config = run_directory / "config.toml"
    config.write_text(config.read_text().replace("width = 0.0625", "width = 0.125"))
    with pytest.raises(InputError, match=r"width is 0\.0625, not 0\.125"):
        train(config, run_directory)


def test_cosine_schedule_cannot_be_extended(shallow_run_settings, tmp_path):
    train("custom", tmp_path, quiet=True, **shallow_run_settings | {"epochs": 1, "min_steps": 8})
    with pytest.raises(InputError, match=r"schedule of 2 epochs.*pretrained"):
        train("custom", tmp_path, **shallow_run_settings | {"epochs": 4})


def test_user_written_config_is_not_overwritten(tiny_run_settings, tmp_path):
    (tmp_path / "config.toml").write_text("lr = 0.3  # mine")
    with pytest.raises(InputError, match="a user-written config"):
        train(tmp_path / "config.toml", tmp_path, **tiny_run_settings)
    assert (tmp_path / "config.toml").read_text() == "lr = 0.3  # mine"


def test_user_written_config_in_workdir_accepts_imbalanced_data(tmp_path):
    labels = np.repeat([0, 1], [20, 10])
    images = np.random.default_rng(0).integers(256, size=(len(labels), 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x_train=images, y_train=labels, x_test=~images, y_test=labels)
    (tmp_path / "config.toml").write_text(text := f"data = '{tmp_path / 'a.npz'}'\nbatch_size = 8")
    with open_run(tmp_path) as directory:
        directory.start_run(load_task(load_config(tmp_path / "config.toml")))
        with pytest.raises(InputError, match="a user-written config"):
            directory.start_run(load_task(load_config(tmp_path / "config.toml", logit_adjustment=0.5)))
    assert (tmp_path / "config.toml").read_text() == text


def test_changed_data_is_rejected(run_directory, tiny_run_settings, tmp_path):
    arrays, before = dict(np.load(tiny_run_settings["data"])), read_files(run_directory)
    arrays["x_train"][5, 5, 5] += 1
    np.savez(tmp_path / "changed.npz", **arrays)
    with pytest.raises(InputError, match="other images or labels"):
        train("vgg11_tqrd", run_directory, **tiny_run_settings | {"data": tmp_path / "changed.npz"})
    assert read_files(run_directory) == before


def test_locked_or_checkpointless_directory_is_rejected(run_directory, tiny_run_settings):
    with open_run(run_directory), pytest.raises(InputError, match="in use"):
        train("vgg11_tqrd", run_directory, **tiny_run_settings)
    for checkpoint in (run_directory / "checkpoints").iterdir():
        shutil.rmtree(checkpoint)
    with pytest.raises(InputError, match=r"has model\.safetensors but no checkpoint"):
        train("vgg11_tqrd", run_directory, **tiny_run_settings)


def corrupt_checkpoint(checkpoint, corruption):
    largest_file = max(
        (path for path in checkpoint.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    content = bytearray(largest_file.read_bytes())
    content[len(content) // 2] ^= 1
    largest_file.write_bytes(content if corruption == "one bit" else content[:100])


@cpu_only
@pytest.mark.parametrize("corruption", ["one bit", "truncated"])
def test_corrupt_checkpoint_falls_back_to_previous(
    corruption, run_directory, trained_run, tiny_run_settings, caplog
):
    corrupt_checkpoint(run_directory / "checkpoints" / "3", corruption)
    assert restore(run_directory).step == 8
    assert "is corrupt" in caplog.text
    train("vgg11_tqrd", run_directory, quiet=True, **tiny_run_settings)
    assert read_outputs(run_directory) == read_outputs(trained_run[0])
    assert restore(run_directory).step == 12


def test_full_disk_preserves_previous_checkpoint(run_directory, tiny_run_settings, format_flags, run_python):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    command = f"{limit}; from ovp_jax.__main__ import main; main()"
    before = read_outputs(run_directory)
    result = run_python(
        "-c",
        command,
        "train",
        "--config=vgg11_tqrd",
        *format_flags(tiny_run_settings | {"epochs": 4, "workdir": run_directory}),
    )
    assert result.returncode == 1
    assert "is the disk full?" in result.stderr
    assert "Traceback" not in result.stderr
    assert restore(run_directory).step == 12
    log, model = read_outputs(run_directory)
    assert (log[:3], model) == before
    assert [epoch for epoch, *_ in log] == [1, 2, 3, 4]  # the log also has the epoch that was not saved


def test_abandoned_write_errors_are_not_printed(run_python):
    """Simulates the failed tasks that Orbax, depending on timing, abandons on a full disk."""
    command = """
import asyncio
from ovp_jax._cli.command import run_command

async def write():
    raise ValueError("no space")

async def save():
    asyncio.create_task(write())
    await asyncio.sleep(0)

def main(arguments):
    asyncio.run(save())
    raise OSError("The disk is full.")

run_command(main, [])
"""
    assert run_python("-c", command).stderr == "error: The disk is full.\n"


def test_divergence_stops_run_and_keeps_last_finite_state(shallow_run_settings, tmp_path, monkeypatch):
    with pytest.raises(DivergedError, match=r"in epoch 1\. Start another run with a lower lr"):
        train("vgg11_tqrd", tmp_path, quiet=True, **shallow_run_settings | {"lr": 1e30})

    def make_diverging_schedule(config, peak_learning_rate, steps_per_epoch):
        return lambda step: jax.numpy.where(step < 2 * steps_per_epoch - 1, peak_learning_rate, np.inf)

    # The directory accepts a lower lr. Then the last step of epoch 2 diverges, which no loss reveals.
    monkeypatch.setattr("ovp_jax.training.optimizer.make_schedule", make_diverging_schedule)
    with pytest.raises(DivergedError, match=r"in epoch 2\. The checkpoint and model of epoch 1 are kept"):
        train("vgg11_tqrd", tmp_path, quiet=True, **shallow_run_settings)
    state = restore(tmp_path)
    assert state.step == 4
    chex.assert_tree_all_finite(state)
    chex.assert_trees_all_close(load_model(tmp_path).variables, state.collapsed_variables(), atol=1e-6)
