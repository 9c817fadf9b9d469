import json
import shutil
import struct
from collections import defaultdict
from contextlib import closing

import pytest
from tensorboardX.proto.event_pb2 import Event

from ovp_jax.__main__ import dispatch_command
from ovp_jax.training import train
from ovp_jax.training.callbacks.loggers import TensorBoardLogger
from ovp_jax.training.snapshot import Snapshot


def read_curves(run_directory):
    """Returns the (step, value) points of each tag, from the TFRecord files under `run_directory`."""
    curves = defaultdict(list)
    for path in sorted((run_directory / "tensorboard").glob("*tfevents*")):
        with path.open("rb") as file:
            while header := file.read(12):  # the length and its checksum
                event = Event.FromString(file.read(struct.unpack("<QI", header)[0] + 4)[:-4])
                for value in event.summary.value:
                    curves[value.tag].append((event.step, value.simple_value))
    return curves


def assert_curves_match_metrics(run_directory, epochs):
    history = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    curves = read_curves(run_directory)
    for name in ("train_loss", "test_accuracy", "images_per_second"):
        assert curves[name] == [(epoch, pytest.approx(history[epoch - 1][name])) for epoch in epochs]


def test_resumed_run_has_no_gap_or_duplicate(trained_run, tiny_run_settings, format_flags, tmp_path):
    directory = shutil.copytree(trained_run[0], tmp_path / "run")  # three epochs without a logger
    train("vgg11_tqrd", directory, quiet=True, logger="tensorboard", **tiny_run_settings)
    assert_curves_match_metrics(directory, [1, 2, 3])

    (event_file,) = (directory / "tensorboard").iterdir()
    event_file.rename(event_file.with_name("events.out.tfevents.0.earlier.ovp"))
    (directory / "tensorboard" / "events.out.tfevents.0.user").touch()
    shutil.rmtree(directory / "checkpoints" / "3")  # as if killed after logging epoch 3
    flags = format_flags(tiny_run_settings | {"epochs": 4, "workdir": directory})
    dispatch_command(["train", "--config=vgg11_tqrd", "--logger=tensorboard", *flags])
    assert_curves_match_metrics(directory, [1, 2, 3, 4])
    assert (directory / "tensorboard" / "events.out.tfevents.0.user").exists()


def test_nested_metrics_are_readable_before_close(tmp_path):
    layers = {"C1/Conv_0": {"conditions": {"q": 2.0}, "effective_lr": 0.5}}
    with closing(TensorBoardLogger(tmp_path)) as logger:
        logger.on_train_start(task=None, mesh=None, snapshot=Snapshot(None, []))
        logger.on_epoch_end(Snapshot(None, [{"epoch": 1, "layers": layers}]))
        assert read_curves(tmp_path) == {
            "layers/C1/Conv_0/conditions/q": [(1, 2.0)],
            "layers/C1/Conv_0/effective_lr": [(1, 0.5)],
        }
