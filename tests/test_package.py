import doctest
import importlib
import pkgutil
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

import ovp_jax

ROOT = Path(__file__).parent.parent
DOCTEST_MODULES = [
    module.name
    for module in pkgutil.walk_packages(ovp_jax.__path__, "ovp_jax.")
    if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text()
]
IMPORT_SCRIPT = """
import os, signal, sys, jax, flax.linen, optax
handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
before = dict(jax.config.values), dict(os.environ)
from ovp_jax import *
from ovp_jax.experiments import compare_scores
import ovp_jax
ovp_jax.ops.conv_general_dilated
assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
assert before == (jax.config.values, os.environ) and not jax._src.xla_bridge._backends
print(sorted({"tensorflow_datasets", "orbax.checkpoint", "matplotlib", "onnx", "PIL"} & set(sys.modules)))
"""


def test_import_loads_no_heavy_modules_and_has_no_side_effects(run_python):
    result = run_python("-c", IMPORT_SCRIPT)
    assert result.stdout == "[]\n", result.stderr


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_docstring_examples(name):
    failure_count, example_count = doctest.testmod(importlib.import_module(name))
    assert example_count
    assert not failure_count


def test_preset_trains_from_wheel(run_python, shallow_model_code, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)  # the working directory, which comes before any installed copy
    arguments = ["--config=quickstart", "--model=vgg5", "--epochs=1", "--train-limit=64", "--test-limit=8"]
    script = shallow_model_code + "import ovp_jax.__main__ as m; print(m.__file__); m.main()"
    command = ["-c", script, "train", *arguments]
    result = run_python(*command, JAX_DISABLE_MOST_OPTIMIZATIONS="0", XLA_FLAGS="")  # compiled as for users
    assert result.stdout.startswith(str(tmp_path))
    assert "Saved" in result.stdout, result.stderr
    assert (tmp_path / "ovp_jax/data/sample/LICENSE").exists()
