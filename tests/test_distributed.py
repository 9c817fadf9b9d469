"""Failures of a run with two processes, which connect over loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import jax
import numpy as np
import pytest

from ovp_jax.__main__ import dispatch_command
from ovp_jax.errors import InputError

SCRIPT = """
import functools, sys, time, jax, ovp_jax._cli.train
from ovp_jax.__main__ import launch_command
address, process_index = sys.argv.pop(1), int(sys.argv.pop(1))
jax.distributed.initialize = functools.partial(
    jax.distributed.initialize, address, 2, process_index,
    coordinator_bind_address=address, cluster_detection_method="deactivate",
)
if "--epochs=1000" in sys.argv:  # waits for a signal without the cost of compiling
    ovp_jax._cli.train.train = lambda **_: (print("joined"), time.sleep(20))
launch_command("train", "--distributed", "--config=vgg11", "--workdir=run")
"""


@pytest.fixture
def start_processes(tiny_run_settings, format_flags, tmp_path):
    """Returns a function that starts one process for each dictionary of settings."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "no_proxy": "*", "PYTHONUNBUFFERED": "1"}
    with ExitStack() as stack:

        def start_process(index, settings):
            command = [
                sys.executable,
                "-c",
                SCRIPT,
                address,
                str(index),
                *format_flags(tiny_run_settings | settings),
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
            stack.callback(process.kill)
            return process

        yield lambda *settings: [start_process(*item) for item in enumerate(settings)]


def test_different_data_is_rejected_on_every_host(start_processes, tiny_run_settings, tmp_path):
    arrays = dict(np.load(tiny_run_settings["data"]))
    np.savez(tmp_path / "other.npz", **arrays | {"x_train": arrays["x_train"] // 2})
    for process in start_processes({}, {"data": "other.npz"}):
        assert "Process 1 and process 0 differ in images" in process.communicate(timeout=120)[1]
        assert process.returncode == 2
    assert not (tmp_path / "run").exists()


def test_sigterm_stops_every_host(start_processes):
    processes = start_processes({"epochs": 1000}, {"epochs": 1000})
    for process in processes:
        assert process.stdout.readline() == "joined\n"
    for process in reversed(processes):  # the coordinator is last
        process.send_signal(signal.SIGTERM)
        assert "Stopped." in process.communicate(timeout=60)[1]
        assert process.returncode == 143


def test_missing_cluster_is_an_input_error(monkeypatch):
    def raise_error():
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", raise_error)
    with pytest.raises(InputError, match="--distributed needs the environment"):
        dispatch_command(["train", "--config=vgg11", "--distributed"])
