"""End-to-end tests of small studies."""

import csv
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from ovp_jax import load_model
from ovp_jax._cli import study
from ovp_jax.errors import InputError
from ovp_jax.experiments import redraw, run_study, runner, scheduler
from ovp_jax.experiments.plan import PLANS
from ovp_jax.experiments.results import get_best_trial, load_results
from ovp_jax.training import task, train
from ovp_jax.training.callbacks import interval
from ovp_jax.training.run_directory import RunDirectory

PLAN = """
seeds = 2
lr_times = [1, 1e30]
weight_decay_times = [2]
max_extensions = 0
[arms]
plain = { method = "none" }
"+ wild|<b>$" = { method = "none", lr = 1e30 }
"tuned" = { method = "none", tune = true }
"""
COMMITTED_RESULTS = sorted((Path(__file__).parents[2] / "docs/results/studies").glob("*/results.json"))


@pytest.fixture
def study_settings(shallow_run_settings):
    return {key: value for key, value in shallow_run_settings.items() if key != "lr"} | {"epochs": 2}


@pytest.fixture
def plan_path(tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN)
    return tmp_path / "plan.toml"


@pytest.fixture
def single_device(monkeypatch):
    """Restricts a study to one device, since each device compiles separately."""
    first = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: first)


@pytest.fixture
def fit_calls(monkeypatch):
    """The config, trainer and device of each run that is trained."""
    calls, fit = [], scheduler.fit

    def record_fit_call(task, trainer, *args):
        calls.append((task.config, trainer, trainer.mesh.devices.item()))
        return fit(task, trainer, *args)

    monkeypatch.setattr(scheduler, "fit", record_fit_call)
    return calls


def read_outcomes(directory):
    arms = load_results(directory / "results.json").arms
    return [(arm.trials, [(run.accuracy, run.train_loss) for run in arm.runs]) for arm in arms]


def test_compare_end_to_end(
    study_settings, format_flags, tmp_path, capsys, fit_calls, monkeypatch, single_device
):
    load_calls, load_dataset = [], task.load_dataset
    monkeypatch.setattr(
        task, "load_dataset", lambda *args, **kwargs: load_calls.append(args) or load_dataset(*args, **kwargs)
    )
    smaller_grid = {"lr_times": [1, 2], "weight_decay_times": [4], "max_extensions": 0}
    monkeypatch.setattr(runner, "load_plan", functools.partial(runner.load_plan, **smaller_grid))
    arguments = [
        "--config=compare",
        "--seeds=2",
        "--stages=C1",
        f"--workdir={tmp_path}",
        *format_flags(study_settings),
    ]
    study.main(arguments)
    assert "12 in total" in capsys.readouterr().out
    assert len(load_calls) == 1
    # One compilation serves every seed, learning rate and weight decay.
    assert all(trainer.train_steps._cache_size() == 1 for _, trainer, _ in fit_calls)
    assert len({trainer for _, trainer, _ in fit_calls}) <= 6

    tuned, _, tqrd = load_results(tmp_path / "results.json").arms
    assert len(tuned.trials) == 2
    assert tuned.settings.get("lr", 0.002) == get_best_trial(tuned.trials).lr
    directory = tmp_path / tqrd.runs[1].folder
    logged_accuracies = [
        json.loads(line)["test_accuracy"] for line in (directory / "metrics.jsonl").read_text().splitlines()
    ]
    assert tqrd.runs[1].accuracy == pytest.approx(logged_accuracies, abs=1e-4)
    assert not list(tmp_path.rglob("checkpoints"))
    assert "| plain | method none" in (tmp_path / "report.md").read_text()
    for name in ("curves.png", "differences.png"):
        with Image.open(tmp_path / name) as image:
            assert image.format == "PNG"

    fit_calls.clear()
    study.main(arguments)
    assert not fit_calls
    study.main([*arguments, "--seeds=3"])
    assert {config.seed for config, *_ in fit_calls} == {2}


def test_shared_trainer_matches_train_command(study_settings, tmp_path, single_device):
    (tmp_path / "plan.toml").write_text(
        "seeds = 1\n[arms]\na = { lr = 0.1 }\nb = { lr = 1e-4, weight_decay = 9.0 }"
    )
    results = run_study(tmp_path / "plan.toml", tmp_path / "study", quiet=True, **study_settings)
    directory = tmp_path / "study" / results.arms[1].runs[0].folder
    train(directory / "config.toml", tmp_path / "standalone", quiet=True)
    for study_array, standalone_array in zip(
        *(load_model(path).to_arrays().values() for path in (directory, tmp_path / "standalone")), strict=True
    ):
        np.testing.assert_allclose(study_array, standalone_array, atol=2e-4, rtol=1e-2)


def test_arms_are_paired_across_devices(study_settings, tmp_path, fit_calls):
    """At a negligible learning rate, the losses depend only on the kernels, batches and dropout masks."""
    (tmp_path / "plan.toml").write_text('seeds = 2\n[arms]\na = { method = "none" }\nb = { method = "tqrd" }')
    plain, tqrd = run_study(
        tmp_path / "plan.toml", tmp_path / "study", quiet=True, lr=1e-12, **study_settings
    ).arms
    first, second = ([run.train_loss for run in arm.runs] for arm in (plain, tqrd))
    np.testing.assert_allclose(first, second, atol=2e-4)
    assert not np.allclose(*first, atol=1e-3)
    assert len({device for *_, device in fit_calls}) == min(len(fit_calls), jax.local_device_count())


def test_sharded_study_reports_divergence_and_escapes_arm_names(
    plan_path, study_settings, tmp_path, fit_calls, single_device
):
    directory = tmp_path / "study"
    assert run_study(plan_path, directory, shard=(0, 2), quiet=True, **study_settings) is None
    _, diverging_arm, tuned = run_study(plan_path, directory, shard=(1, 2), quiet=True, **study_settings).arms
    assert len(fit_calls) == len({config for config, *_ in fit_calls}) == 8
    assert [run.diverged_in for run in diverging_arm.runs] == [1, 1]
    assert [trial.score is None for trial in tuned.trials] == [False, True]
    assert r"- \+ wild\|\<b\>\$ cannot be compared with plain" in (directory / "report.md").read_text()
    assert "'+ wild|<b>$" in {
        row["arm"] for row in csv.DictReader((directory / "runs.csv").read_text().splitlines())
    }

    with pytest.raises(InputError, match="its epochs is 2, not 3"):
        run_study(plan_path, directory, **study_settings | {"epochs": 3})
    with pytest.raises(InputError, match="neither empty nor a study's"):
        run_study(plan_path, tmp_path, **study_settings)
    (directory / "results.json").write_text('{"format_version": 1}')
    with pytest.raises(InputError, match="is corrupt"):
        redraw(directory)


def test_finished_runs_are_reused_after_plan_edit_data_move_and_merge(
    study_settings, tmp_path, monkeypatch, fit_calls, single_device
):
    monkeypatch.chdir(tmp_path)
    for arms in ("a = {}", "renamed = {}\nb = { lr = 0.1 }"):
        Path("plan.toml").write_text(f"seeds = 1\nscore_epochs = 9\nsettings.method = 'none'\n[arms]\n{arms}")
        assert run_study("plan.toml", quiet=True, **study_settings).score_epochs == 1
    (directory,) = Path("runs").iterdir()
    shutil.copytree(directory / "runs", "merged/runs")
    assert run_study(
        "plan.toml",
        "merged",
        quiet=True,
        **study_settings | {"data": shutil.copy(study_settings["data"], tmp_path)},
    )
    assert len(fit_calls) == 2


def test_short_runs_write_only_persistent_files_and_restart_without_result(
    study_settings, tmp_path, monkeypatch, fit_calls, single_device
):
    (tmp_path / "plan.toml").write_text(
        "seeds = 1\nlr_times = [1]\nweight_decay_times = [1]\narms.a = { method = 'none', tune = true }"
    )
    monkeypatch.setattr(interval, "DEFAULT_INTERVAL_SECONDS", 10**6)
    monkeypatch.setattr(RunDirectory, "save_checkpoint", lambda *_: pytest.fail("Saved a checkpoint."))
    (arm,) = run_study(tmp_path / "plan.toml", tmp_path / "study", quiet=True, **study_settings).arms
    directory = tmp_path / "study" / arm.runs[0].folder
    for name in ("model.safetensors", "curves.png"):
        assert list(tmp_path.glob(f"study/runs/*/*/{name}")) == [directory / name]

    (directory / "result.json").unlink()  # as if killed just before writing it
    assert run_study(tmp_path / "plan.toml", tmp_path / "study", quiet=True, **study_settings)
    assert len(fit_calls) == 3


def test_changed_data_is_rejected(plan_path, study_settings, tmp_path):
    study_settings["data"], arrays = (
        shutil.copy(study_settings["data"], tmp_path),
        dict(np.load(study_settings["data"])),
    )
    run_study(plan_path, tmp_path / "study", shard=(0, 8), quiet=True, **study_settings)
    np.savez(study_settings["data"], **arrays | {"x_train": arrays["x_train"] // 2})
    with pytest.raises(InputError, match="other data"):
        run_study(plan_path, tmp_path / "study", quiet=True, **study_settings)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPU runs are guaranteed to be deterministic")
@pytest.mark.slow
def test_terminated_and_killed_study_matches_uninterrupted_study(
    plan_path, subprocess_run_settings, format_flags, run_python, tmp_path
):
    flags = format_flags({key: value for key, value in subprocess_run_settings.items() if key != "lr"})
    arguments = ["-m", "ovp_jax.study", f"--config={plan_path}", *flags]
    for signal_number, status in [(signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, *arguments, "--workdir=resumed"], cwd=tmp_path, **pipes
        ) as run:
            next(line for line in run.stdout if "LinenNet" in line and ("seed" in line or "trial" in line))
            run.send_signal(signal_number)
            assert "Traceback" not in run.communicate(timeout=120)[1]
        assert run.returncode == status
    for name in ("resumed", "uninterrupted"):
        assert run_python(*arguments, f"--workdir={name}").returncode == 0
    assert read_outcomes(tmp_path / "resumed") == read_outcomes(tmp_path / "uninterrupted")


@pytest.mark.parametrize("name", PLANS if os.environ.get("OVP_ALL_STUDIES") else ["figure6"])
@pytest.mark.slow
def test_preset_runs_end_to_end(name, study_settings, tmp_path, single_device):
    if os.environ.get("OVP_ALL_STUDIES"):
        del study_settings["model"]  # the presets choose their own
    results = run_study(
        name, tmp_path, quiet=True, seeds=1, **study_settings | {"epochs": 1, "train_limit": 16}
    )
    assert all(len(arm.finished_runs) == 1 for arm in results.arms)
    assert "Nothing was learned" in (tmp_path / "report.md").read_text()  # in one step


@pytest.mark.parametrize("path", COMMITTED_RESULTS, ids=lambda path: path.parent.name)
def test_committed_report_matches_its_results(path, tmp_path):
    study.main(["--redraw", str(shutil.copy(path, tmp_path))])
    assert (tmp_path / "report.md").read_text() == path.with_name("report.md").read_text()
