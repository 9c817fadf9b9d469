import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU would otherwise round to TF32

# Compilation dominates the duration of the tests and of their subprocesses.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime before ovp_jax.serving

# A shell's background job ignores SIGINT, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Isolates the tests from the user's cache, and shares compiled programs between them."""
    directory = tmp_path_factory.mktemp("cache")
    os.environ["OVP_CACHE_DIR"] = str(directory)
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers' temporary directories have the same parent
        (shared_directory := tmp_path_factory.getbasetemp().parent / "compiled").mkdir(exist_ok=True)
        (directory / "compiled").symlink_to(shared_directory)
    jax.config.update("jax_compilation_cache_dir", str(directory / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def tiny_run_settings(tmp_path_factory):
    """Settings for a run of 1 to 2 s, on random images whose mean intensity increases with the label."""
    random = np.random.default_rng(0)
    arrays = {}
    for split, count in [("train", 70), ("test", 37)]:
        labels = np.arange(count) % 3
        images = random.integers(120, size=(count, 28, 28, 3)) + 60 * labels[:, None, None, None]
        arrays |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels}
    path = tmp_path_factory.mktemp("tiny") / "tiny.npz"
    np.savez(path, **arrays, class_names=["dark", "=mid", "[red]light"])
    return {"data": str(path), "width": 0.0625, "epochs": 3, "batch_size": 16, "lr": 0.02}


@pytest.fixture
def shallow_run_settings(tiny_run_settings, monkeypatch):
    """`tiny_run_settings` with a small VGG, for speed. Subprocesses need `shallow_model_code`."""
    from ovp_jax.models import MODELS, VGG

    monkeypatch.setitem(MODELS, "vgg5", functools.partial(VGG, (1, 1, 0, 0, 0)))
    return tiny_run_settings | {"model": "vgg5"}


@pytest.fixture(scope="session")
def shallow_model_code():
    """Python statements that register the model of `shallow_run_settings` in a subprocess."""
    return (
        "import functools; from ovp_jax.models import MODELS, VGG\n"
        "MODELS['vgg5'] = functools.partial(VGG, (1, 1, 0, 0, 0))\n"
    )


@pytest.fixture(scope="session")
def subprocess_run_settings(tiny_run_settings):
    """`tiny_run_settings` with a three-convolution model that a subprocess can import, for speed."""
    settings = {key: value for key, value in tiny_run_settings.items() if key != "width"}
    return settings | {"model": f"{Path(__file__).parents[1]}/examples/own_model.py:LinenNet"}


@pytest.fixture(scope="session")
def trained_run(tiny_run_settings, tmp_path_factory):
    """The directory of a finished run, which tests must not modify, and its final state."""
    from ovp_jax.training import train

    directory = tmp_path_factory.mktemp("trained")
    return directory, train("vgg11_tqrd", directory, quiet=True, save_interval=0, **tiny_run_settings)


@pytest.fixture(scope="session")
def format_flags():
    return lambda settings: [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


@pytest.fixture
def gpu_platform():
    """Selects the GPU formulation of the operations, on any device."""
    from ovp_jax.ops import use_platform

    with use_platform("gpu"):
        yield


@pytest.fixture
def run_python(tmp_path):
    """Returns a function that runs Python in a subprocess, with extra environment variables."""

    def run_process(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, timeout=600
        )

    return run_process
