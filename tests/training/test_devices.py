"""Multi-device and multi-process training match single-device training."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import pytest

from ovp_jax import load_model
from ovp_jax.config import load_config
from ovp_jax.training.batches import Batches
from ovp_jax.training.compiled_trainer import CompiledTrainer, get_hyperparameters
from ovp_jax.training.devices import create_data_mesh
from ovp_jax.training.execution import ACCELERATOR_POLICY
from ovp_jax.training.task import load_task

DISTRIBUTED_SCRIPT = """
import functools, sys, jax
from ovp_jax._cli.command import run_command
from ovp_jax._cli.train import main
address, process = sys.argv[1:3]
jax.distributed.initialize = functools.partial(
    jax.distributed.initialize, address, 2, int(process),
    coordinator_bind_address=address, cluster_detection_method="deactivate",
)
run_command(main, ["--distributed", *sys.argv[3:]])
"""


@pytest.fixture
def arguments(shallow_run_settings, format_flags):
    # A low learning rate, so that rounding differences do not grow.
    return [
        "--config=vgg11_tqrd",
        "--flip",
        "--crop",
        *format_flags(shallow_run_settings | {"lr": 1e-4, "batch_size": 32}),
    ]


@pytest.fixture
def run_train(run_python, shallow_model_code, arguments):
    def run_command(workdir, epochs, devices):
        extra_arguments = [f"--workdir={workdir}", f"--epochs={epochs}"]
        result = run_python(
            "-c",
            shallow_model_code + "from ovp_jax.__main__ import main; main()",
            "train",
            *arguments,
            *extra_arguments,
            JAX_PLATFORMS="cpu",
            JAX_NUM_CPU_DEVICES=str(devices),
        )
        assert result.returncode == 0, result.stderr

    return run_command


def assert_runs_close(directory, reference, devices):
    history, expected = (
        [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]
        for path in (directory, reference)
    )
    assert [metrics["devices"] for metrics in history] == devices
    assert [metrics["train_loss"] for metrics in history] == pytest.approx(
        [metrics["train_loss"] for metrics in expected], rel=1e-4
    )
    chex.assert_trees_all_close(load_model(directory).variables, load_model(reference).variables, atol=1e-4)


def test_four_devices_match_one_and_resume_on_one(run_train, tmp_path):
    run_train("one", epochs=2, devices=1)
    run_train("four", epochs=1, devices=4)
    run_train("four", epochs=2, devices=1)
    assert_runs_close(tmp_path / "four", tmp_path / "one", devices=[4, 1])


@pytest.mark.slow
def test_two_processes_match_one_and_only_primary_writes(
    run_train, run_python, shallow_model_code, arguments, tmp_path
):
    def run_two_processes(epochs):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"

        def run_process(process):
            extra_arguments = [f"--workdir=host{process}", f"--epochs={epochs}"]
            return run_python(
                "-c",
                shallow_model_code + DISTRIBUTED_SCRIPT,
                address,
                process,
                *arguments,
                *extra_arguments,
                JAX_PLATFORMS="cpu",
                no_proxy="*",
            )

        with ThreadPoolExecutor() as pool:
            first, second = pool.map(run_process, (0, 1))
        assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
        assert "Saved" in first.stdout
        assert "Saved" not in second.stdout

    run_train("one", epochs=2, devices=1)
    run_two_processes(epochs=1)
    run_two_processes(epochs=2)
    assert not (tmp_path / "host1").exists()
    assert_runs_close(tmp_path / "host0", tmp_path / "one", devices=[2, 2])


@pytest.mark.skipif(jax.device_count() < 2, reason="collectives need at least two devices")
def test_sharded_step_uses_all_reduce_without_all_gather(tiny_run_settings, gpu_platform):
    """An all-gather of the batch would give the same results, but duplicate the work on every device."""
    task, mesh = (
        load_task(load_config("vgg11_tqrd", flip=True, crop=True, **tiny_run_settings)),
        create_data_mesh(16),
    )
    trainer, key = CompiledTrainer(task, mesh), jax.random.PRNGKey(0)
    (data,) = Batches(task.train, 16, 0, mesh, ACCELERATOR_POLICY).iterate_epoch(1)
    step = (
        trainer.train_steps.lower(
            trainer.get_state_shapes(key, 1), key, get_hyperparameters(task.config), *data
        )
        .compile()
        .as_text()
    )
    assert "all-reduce" in step
    assert "all-gather" not in step
