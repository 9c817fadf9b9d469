import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from ovp_jax.config import load_config
from ovp_jax.errors import InputError
from ovp_jax.serving import Model, save_model
from ovp_jax.training import train
from ovp_jax.training.model_files import TrainingRecord
from ovp_jax.training.run_directory import RunDirectory
from ovp_jax.training.task import load_task


def test_fine_tuning_resumes_without_source(shallow_run_settings, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(RunDirectory, "save_plots", lambda *_: None)  # for speed
    task = load_task(load_config("vgg11", **shallow_run_settings))
    random, shapes = np.random.default_rng(0), task.adapter.get_variable_shapes()
    variables = jax.tree.map(lambda leaf: random.random(leaf.shape, np.float32) / 10, shapes)
    # The resumed run must also exclude these test images, and keep them in its own record.
    record = TrainingRecord(np.unique(task.test.get_digests()[:5]))
    save_model(Model(task.spec, variables, record), Path("source.safetensors"))
    settings = {"data": task.config.data, "pretrained": "source.safetensors", "epochs": 2, "validation": 0.2}

    train("vgg11", quiet=True, save_interval=0, **settings)
    (directory,) = Path("runs").iterdir()
    expected_model = (directory / "model.safetensors").read_bytes()
    shutil.rmtree(directory / "checkpoints" / "2")
    for path in (directory / "model.safetensors", Path("source.safetensors")):
        path.unlink()
    caplog.clear()
    train("vgg11", quiet=True, **settings)
    assert (directory / "model.safetensors").read_bytes() == expected_model
    assert ["5 of the 37 test images" in message for message in caplog.messages] == [True]

    for workdir, change, message in [
        (None, {"momentum": 0.5}, "no pretrained model"),
        (directory, {"pretrained": "other.safetensors"}, "no pretrained model"),
        (directory, {"momentum": 0.5}, "a different run"),
    ]:
        with pytest.raises(InputError, match=message):
            train("vgg11", workdir, **settings | change)
