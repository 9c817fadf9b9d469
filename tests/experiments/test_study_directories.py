"""Naming of study and run directories. Training is replaced by a stub that logs one epoch."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ovp_jax.errors import InputError
from ovp_jax.experiments import redraw, run_study, scheduler
from ovp_jax.experiments.reporting import figures

LEARNING_RATE_PLAN = "seeds = 1\n[arms]\na = {}\nb = { lr = 0.1 }\n"
WEIGHT_DECAY_PLAN = "seeds = 1\n[arms]\na = {}\nb = { weight_decay = 0.1 }\n"


@pytest.fixture(autouse=True)
def trained_configs(tiny_run_settings, tmp_path, monkeypatch):
    """Returns the list of the configs that were trained."""
    configs = []

    def log_epoch(task, *_):
        configs.append(task.config)
        names = ("test_accuracy", "validation_accuracy", "train_loss", "train_seconds", "test_seconds")
        return SimpleNamespace(history=[dict.fromkeys(names, 1.0)], diverged_in=None)

    monkeypatch.setattr(scheduler, "fit", log_epoch)
    for name in ("plot_curves", "plot_differences"):
        monkeypatch.setattr(figures, name, lambda _: b"figure")
    monkeypatch.chdir(tmp_path)
    arrays = dict(np.load(tiny_run_settings["data"]))
    for divisor, name in enumerate(["raw", "clean"], start=1):
        Path(name).mkdir()
        np.savez(f"{name}/data.npz", **arrays | {"x_train": arrays["x_train"] // divisor})
    return configs


def run_plan(path, text, **options):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return run_study(path, quiet=True, **options)


def convert_to_release_0_3_1():
    """Returns the only study directory, after removing its name's suffix and its record's source."""
    (directory,) = Path("runs").iterdir()
    directory = directory.rename(str(directory).rpartition("-")[0])
    record = json.loads((directory / "study.json").read_text())
    del record["source"]
    (directory / "study.json").write_text(json.dumps(record))
    return directory


def test_same_named_plans_get_separate_directories():
    run_plan("lr/plan.toml", LEARNING_RATE_PLAN, data="raw/data.npz")
    (report,) = Path("runs").glob("*/report.md")
    content = report.read_bytes()
    run_plan("decay/plan.toml", WEIGHT_DECAY_PLAN, data="raw/data.npz")
    assert len(list(Path("runs").glob("*/report.md"))) == 2
    with pytest.raises(InputError, match=r"its plan is \.\./lr/plan\.toml"):
        run_plan("decay/plan.toml", WEIGHT_DECAY_PLAN, data="raw/data.npz", workdir=report.parent)
    run_plan("moved/plan.toml", LEARNING_RATE_PLAN, data="raw/data.npz", workdir=report.parent)
    assert report.read_bytes() == content


@pytest.mark.parametrize("is_finished", [True, False])
def test_directory_of_release_0_3_1_resumes_only_for_its_plan(is_finished, trained_configs):
    plan = LEARNING_RATE_PLAN + "c = { tune = true }\n"
    options = {"data": "raw/data.npz", "lr_times": [2], "weight_decay_times": [1]}
    run_plan("lr/plan.toml", plan, **options)
    directory = convert_to_release_0_3_1()
    if not is_finished:
        (directory / "results.json").unlink()
        with pytest.raises(InputError, match="is unfinished"):
            redraw(directory)

    run_plan("decay/plan.toml", WEIGHT_DECAY_PLAN, **options)
    trained_configs.clear()
    run_plan("lr/plan.toml", plan, **options)
    run_plan("lr/plan.toml", "seeds = 1\n[arms.a]", **options)
    assert not trained_configs
    assert len(list(Path("runs").iterdir())) == 2


def test_compare_of_release_0_3_1_resumes_with_its_runs(trained_configs):
    options = {"data": "raw/data.npz", "seeds": 1, "lr_times": [1], "weight_decay_times": [1], "quiet": True}
    run_study("compare", arms={"plain": {"method": "none"}, "rsvd": {"method": "rsvd"}}, **options)
    directory = convert_to_release_0_3_1()
    trained_configs.clear()
    results = run_study("compare", **options)
    assert list(Path("runs").iterdir()) == [directory]
    assert len(trained_configs) == 2 * len(results.arms) - 1


def test_arms_with_same_named_data_are_distinct(trained_configs):
    raw, clean = (f"{name} = {{ data = '{name}/data.npz' }}\n" for name in ("raw", "clean"))
    run_plan("plan.toml", f"seeds = 1\n[arms]\n{raw}")
    results = run_plan("plan.toml", f"seeds = 1\n[arms]\n{clean}{raw}")
    assert [arm.settings["data"] for arm in results.arms] == ["clean/data.npz", "raw/data.npz"]
    run_plan("plan.toml", f"seeds = 1\n[arms]\n{clean}")
    assert [Path(config.data).parent.name for config in trained_configs] == ["raw", "clean"]


def test_groups_and_pretrained_models_with_same_names_are_distinct(trained_run):
    for name in ("raw", "clean"):
        shutil.copy(trained_run[0] / "model.safetensors", name)
    groups = "groups = [{ data = 'raw/data.npz' }, { data = 'clean/data.npz' }]"
    arms = "a.pretrained = 'raw/model.safetensors'\nb.pretrained = 'clean/model.safetensors'"
    results = run_plan("plan.toml", f"seeds = 1\n{groups}\n[arms]\n{arms}")
    assert list(results.get_groups()) == ["vgg11, raw/data.npz", "vgg11, clean/data.npz"]
    assert len({arm.runs[0].folder for arm in results.arms}) == 4
