"""Tests of the factorization methods and training controls through `train`."""

import json

import chex
import jax
import numpy as np
import pytest
from PIL import Image

from ovp_jax import collapse_params, load_model, summarize
from ovp_jax.config import load_config
from ovp_jax.errors import InputError
from ovp_jax.factors import METHODS
from ovp_jax.training import restore, train
from ovp_jax.training.callbacks import TerminalReporter
from ovp_jax.training.compiled_trainer import CompiledTrainer
from ovp_jax.training.devices import create_data_mesh
from ovp_jax.training.snapshot import Snapshot
from ovp_jax.training.state import needs_reparameterization, reparameterize_state
from ovp_jax.training.task import load_task

PHASES = {"epochs": 5, "factorize_after": 1, "refactorize_every": 2, "collapse_after": 4}


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"tqrd"}))
def test_method_reduces_training_loss(method, shallow_run_settings, tmp_path):
    state = train(
        "vgg11",
        tmp_path,
        quiet=True,
        **shallow_run_settings | {"method": method, "stages": "C2", "epochs": 2},
    )
    assert list(state.params["C2"]["Conv_0"]["kernel"]) == [f"ovp_{method}"]
    first, last = read_metrics(tmp_path)
    assert last["train_loss"] < first["train_loss"]
    chex.assert_trees_all_close(
        load_model(tmp_path).variables["params"], collapse_params(state.params), atol=1e-6
    )


def test_skipped_layers_are_reported(tiny_run_settings, tmp_path, capsys):
    task = load_task(load_config("resnet18", **tiny_run_settings | {"method": "orepa-2", "stages": "C3"}))
    trainer = CompiledTrainer(task, create_data_mesh(16))
    snapshot = Snapshot(trainer.get_state_shapes(jax.random.PRNGKey(0), 1), [])
    TerminalReporter(task.config, tmp_path, quiet=False).on_train_start(task, trainer.mesh, snapshot)
    assert "Skipped     1 of 5 layers: its window has one tap" in capsys.readouterr().out


def test_reparameterization_epochs():
    config = load_config("vgg11_tqrd", **PHASES)
    assert [epoch for epoch in range(1, 9) if needs_reparameterization(config, epoch)] == [2, 4, 5]
    assert not any(needs_reparameterization(load_config("vgg11", **PHASES), epoch) for epoch in range(1, 9))
    with pytest.raises(InputError, match="factorize_after=3 must be less than 3"):
        load_config("vgg11_tqrd", factorize_after=3, collapse_after=3)


@pytest.mark.parametrize("factored", [True, False])
def test_reparameterize_state_preserves_collapsed_variables(trained_run, factored):
    state = trained_run[1]
    reparameterize = jax.jit(reparameterize_state, static_argnums=(0, 1, 2))
    adapter = load_model(trained_run[0]).adapter
    reparameterized = reparameterize(load_config("vgg11_tqrd"), adapter, factored, state, jax.random.key(0))
    chex.assert_trees_all_close(reparameterized.collapsed_variables(), state.collapsed_variables(), atol=1e-5)
    first = summarize(reparameterized.params)["C1/Conv_0/kernel"]
    assert first.conditions["q"] == pytest.approx(1, abs=1e-4) if factored else first.method is None


@pytest.mark.parametrize("keep_step", [False, True])
def test_combined_controls_resume_exactly(keep_step, shallow_run_settings, tmp_path, monkeypatch):
    settings = shallow_run_settings | PHASES | {"keep_step": keep_step, "stages": "C1", "decay_on": "product"}
    settings |= {"average": 0.5, "log_layers": True, "quiet": True}
    uninterrupted = train("vgg11_tqrd", tmp_path / "uninterrupted", **settings)
    for epochs in (3, 4, 5):  # before refactorizing, and before collapsing
        train("vgg11_tqrd", tmp_path / "resumed", **settings | {"epochs": epochs})
    tolerances = {"atol": 0, "rtol": 0} if jax.default_backend() == "cpu" else {"atol": 1e-2}
    chex.assert_trees_all_close(
        jax.tree.leaves(restore(tmp_path / "resumed")), jax.tree.leaves(uninterrupted), **tolerances
    )
    chex.assert_trees_all_close(
        load_model(tmp_path / "resumed").variables, uninterrupted.average, **tolerances
    )

    layer_history = [metrics["layers"] for metrics in read_metrics(tmp_path / "resumed")]
    assert [bool(layers["C1/Conv_0"]["conditions"]) for layers in layer_history] == [
        False,
        True,
        True,
        True,
        False,
    ]
    assert (
        layer_history[1]["C1/Conv_0"]["effective_lr"] == pytest.approx(shallow_run_settings["lr"])
    ) == keep_step
    assert layer_history[1]["C2/Conv_0"]["effective_lr"] == pytest.approx(shallow_run_settings["lr"])
    with Image.open(tmp_path / "resumed" / "layers.png") as image:
        assert image.format == "PNG"


def test_ema_weights_each_step(shallow_run_settings, tmp_path):
    settings = shallow_run_settings | {
        "batch_size": 70,
        "average": 0.25,
        "stages": "C1",
        "quiet": True,
    }  # one step per epoch
    first, second = (train("vgg11_tqrd", tmp_path, **settings | {"epochs": epochs}) for epochs in (1, 2))
    steps = (jax.device_get(state.replace(average=None).collapsed_variables()) for state in (first, second))
    expected = jax.tree.map(lambda a, b: (np.float64(a) + 4 * b) / 5, *steps)
    chex.assert_trees_all_close(load_model(tmp_path).variables, expected, atol=1e-6)
