import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import chex
import jax
import numpy as np
import pytest
from PIL import Image

from ovp_jax import collapse_params, load_model
from ovp_jax.config import load_config
from ovp_jax.data import Split, load_dataset
from ovp_jax.models import build_model
from ovp_jax.training import restore, train
from ovp_jax.training.batches import Batches
from ovp_jax.training.callbacks import TrainingCallback, create_writers
from ovp_jax.training.compiled_trainer import CompiledTrainer
from ovp_jax.training.devices import create_data_mesh
from ovp_jax.training.evaluation import Evaluator, SplitMetrics
from ovp_jax.training.execution import ACCELERATOR_POLICY, CPU_POLICY, ExecutionPolicy
from ovp_jax.training.loop import fit
from ovp_jax.training.optimizer import make_schedule
from ovp_jax.training.run_directory import open_run
from ovp_jax.training.snapshot import select_saved_epoch
from ovp_jax.training.task import load_task


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def test_run_directory_contents(trained_run, tiny_run_settings):
    directory, state = trained_run
    history = read_metrics(directory)
    assert [(metrics["epoch"], metrics["devices"]) for metrics in history] == [
        (n, jax.device_count()) for n in (1, 2, 3)
    ]
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    assert load_config(directory / "config.toml") == load_config("vgg11_tqrd", **tiny_run_settings)
    assert sorted(path.name for path in (directory / "checkpoints").iterdir()) == ["2", "3"]
    with Image.open(directory / "curves.png") as curves:
        assert curves.format == "PNG"
    assert state.step == 3 * (70 // 16)
    chex.assert_trees_all_equal(jax.tree.leaves(restore(directory)), jax.tree.leaves(state))


def test_collapsed_state_matches_in_plain_model(trained_run, tiny_run_settings):
    directory, state = trained_run
    data = load_dataset(tiny_run_settings["data"])
    pixels = data.train.images.reshape(-1, 3).astype(np.float64)
    inputs = np.float32(
        (np.pad(data.test.images, [(0, 0), (2, 2), (2, 2), (0, 0)]) - pixels.mean(0)) / pixels.std(0)
    )

    plain = build_model("vgg11", width=tiny_run_settings["width"], num_classes=3)
    logits = jax.jit(plain.apply)(
        {"params": collapse_params(state.params), "batch_stats": state.batch_stats}, inputs
    )
    factorized = jax.jit(state.apply_fn)({"params": state.params, "batch_stats": state.batch_stats}, inputs)
    assert "ovp_tqrd" in state.params["C1"]["Conv_0"]["kernel"]
    np.testing.assert_allclose(logits, factorized, atol=1e-5)
    np.testing.assert_allclose(logits, load_model(directory)(data.test.images), atol=1e-5)
    assert read_metrics(directory)[-1]["test_accuracy"] == pytest.approx(
        100 * np.mean(np.argmax(logits, 1) == data.test.labels)
    )


def test_balanced_accuracy_selects_saved_epoch_with_logit_adjustment():
    history = [{"validation_accuracy": x, "validation_balanced_accuracy": 130 - x} for x in (80, 70)]
    assert select_saved_epoch(history, load_config("vgg11", logit_adjustment=1)) is history[1]


def test_validation_selects_saved_epoch_across_resume(shallow_run_settings, tmp_path, monkeypatch, capsys):
    validation_metrics, evaluated_variables = iter([(50, 60, 0.9), (80, 40, 0.8), (70, 50, None)]), []

    def compute_metrics(evaluator, variables):
        if len(evaluator.split) == 37:
            evaluated_variables.append(jax.tree.map(np.array, variables))
            return SplitMetrics(10.0 * len(evaluated_variables), 5, 1)  # the test split would choose the last
        return SplitMetrics(*next(validation_metrics))

    monkeypatch.setattr(Evaluator, "compute_metrics", compute_metrics)
    for epochs in (2, 3):
        train("vgg11_tqrd", tmp_path, **shallow_run_settings | {"epochs": epochs, "validation": 0.2})
    chex.assert_trees_all_equal(load_model(tmp_path).variables, evaluated_variables[1])
    output = capsys.readouterr().out
    assert "55 training, 15 validation, 37 test" in output
    assert "final 30.00%, best 30.00% (epoch 3)" in output
    assert "validation 80.00%, balanced 40.00%  test 20.00%, balanced 5.00%" in output
    assert "epoch 2, the best on validation" in output
    assert [metrics["validation_loss"] for metrics in read_metrics(tmp_path)] == [0.9, 0.8, None]


@pytest.mark.slow
def test_combined_options_learn_sample_dataset(tmp_path):
    extras = {"nesterov": True, "label_smoothing": 0.1, "flip": True, "crop": True, "precision": "bfloat16"}
    state = train(
        "quickstart", tmp_path, quiet=True, width=0.125, train_limit=1024, batch_size=32, epochs=3, **extras
    )
    assert read_metrics(tmp_path)[-1]["test_accuracy"] > 45
    chex.assert_type(jax.tree.leaves([state.params, state.batch_stats]), np.float32)


def test_accelerator_policy_gives_same_metrics(trained_run, tiny_run_settings, tmp_path, gpu_platform):
    """Covers resident data, scanned steps, queued dispatches and asynchronous saves on any backend."""
    task = load_task(load_config("vgg11_tqrd", **tiny_run_settings | {"epochs": 1}))
    policy = replace(ACCELERATOR_POLICY, max_dispatch_bytes=2 * 16 * 28 * 28 * 3)
    trainer, events = CompiledTrainer(task, create_data_mesh(16)), Mock(TrainingCallback)
    with open_run(tmp_path) as directory:
        result = fit(task, trainer, policy, [*create_writers(task, directory, policy, 0), events])
    assert [call.args[:2] for call in events.on_steps_end.call_args_list] == [(1, 32), (1, 32)]
    assert result.history == read_metrics(tmp_path)
    assert result.history[0]["train_loss"] == pytest.approx(
        read_metrics(trained_run[0])[0]["train_loss"], rel=1e-3
    )
    chex.assert_trees_all_equal(jax.tree.leaves(restore(tmp_path)), jax.tree.leaves(result.state))


@pytest.mark.parametrize(
    ("learning_rate", "diverged_in", "expected_events"),
    [(0.02, None, ["on_epoch_end"] * 3 + ["on_train_end"]), (1e30, 1, [])],
)
def test_fit_returns_outcome_and_writes_nothing(
    learning_rate, diverged_in, expected_events, shallow_run_settings, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    task = load_task(load_config("vgg11_tqrd", **shallow_run_settings | {"lr": learning_rate}))
    events = Mock(TrainingCallback)
    result = fit(task, CompiledTrainer(task, create_data_mesh(16)), CPU_POLICY, [events])
    assert (result.diverged_in, len(result.history)) == (diverged_in, expected_events.count("on_epoch_end"))
    names = [name for name, *_ in events.method_calls if name != "on_steps_end"]
    assert names == ["on_train_start", *expected_events, "close"]
    assert not list(tmp_path.iterdir())
    assert not capsys.readouterr().out


@pytest.mark.parametrize(("platform", "expected"), [("cpu", CPU_POLICY), ("gpu", ACCELERATOR_POLICY)])
def test_policy_follows_mesh_platform(platform, expected):
    assert ExecutionPolicy.from_mesh(Mock(devices=np.array([SimpleNamespace(platform=platform)]))) is expected


@pytest.mark.parametrize("policy", [CPU_POLICY, ACCELERATOR_POLICY], ids=["cpu", "accelerator"])
def test_batches_reshuffle_each_epoch_and_drop_remainder(policy):
    split = Split(np.arange(22, dtype=np.uint8).reshape(22, 1, 1, 1), np.arange(22, dtype=np.int32))
    batches = Batches(split, 4, seed=0, mesh=create_data_mesh(4), policy=policy)
    orders = []
    for epoch in (1, 2, 1):
        images, labels = (
            np.concatenate(column).ravel() for column in zip(*batches.iterate_epoch(epoch), strict=True)
        )
        assert list(images) == list(labels)
        assert len(set(labels)) == len(labels) == 20
        orders.append(list(labels))
    assert orders[0] == orders[2] != orders[1]


def test_schedule_warms_up_and_decays_to_zero():
    schedule = make_schedule(
        load_config("vgg11", schedule="cosine", epochs=5, warmup_epochs=1), 0.1, steps_per_epoch=10
    )
    np.testing.assert_allclose(
        [schedule(step) for step in (0, 5, 10, 30, 50)], [0, 0.05, 0.1, 0.05, 0], atol=1e-7
    )
    constant = make_schedule(load_config("vgg11"), 0.1, steps_per_epoch=10)
    assert constant(0) == constant(1499) == 0.1
