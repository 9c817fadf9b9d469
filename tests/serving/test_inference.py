"""Tests both backends of `Model` against the Flax network."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import flax
import jax
import numpy as np
import pytest

from ovp_jax import ops
from ovp_jax.inference import InferenceRunner
from ovp_jax.serving import Model, exporting
from ovp_jax.serving.formats.onnx_translation import TRANSLATORS

IMAGES = np.zeros((2, 28, 28, 1), np.uint8)


def assert_matches_flax(model, image_count):
    shape = model.spec.preparation.image_shape
    noise = np.random.default_rng(image_count).integers(256, size=(image_count, *shape))
    images = (noise * np.linspace(0.1, 1, image_count).reshape(-1, 1, 1, 1)).astype(np.uint8)
    expected = jax.jit(model.spec.build_network().apply)(model.variables, model.spec.preparation(images))
    np.testing.assert_allclose(model(images), expected, atol=2e-5 * np.abs(expected).max())


@pytest.fixture
def xla_batch_sizes(monkeypatch):
    """The size of each batch that runs on XLA."""
    batch_sizes, run_batch = [], InferenceRunner.__call__

    def record_batch(runner, variables, images):
        batch_sizes.append(len(images))
        return run_batch(runner, variables, images)

    monkeypatch.setattr(InferenceRunner, "__call__", record_batch)
    return batch_sizes


@pytest.mark.parametrize(
    ("name", "stem", "shape", "image_count", "expected_batch_sizes"),
    [
        ("vgg13", "small", (28, 28, 1), 259, [256]),
        ("resnet9", "small", (33, 40, 3), 127, []),
        ("resnet18", "imagenet", (130, 150, 3), 9, []),
        ("resnet50", "imagenet", (64, 64, 3), 64, []),
    ],
)
def test_cpu_backends_match_flax(
    create_random_model, xla_batch_sizes, name, stem, shape, image_count, expected_batch_sizes
):
    with ops.use_platform("cpu"):
        assert_matches_flax(create_random_model(name, stem, shape), image_count)
    assert xla_batch_sizes == expected_batch_sizes


def test_model_without_onnx_export_runs_on_xla(create_random_model, xla_batch_sizes, monkeypatch):
    monkeypatch.delitem(TRANSLATORS, "max")
    assert_matches_flax(create_random_model("resnet9", "imagenet", (130, 150, 3)), 11)
    assert xla_batch_sizes == [8, 4]


def test_model_accepts_frozen_float64_variables(create_random_model):
    model = create_random_model("resnet9")
    with jax.enable_x64():
        assert_matches_flax(Model(model.spec, flax.core.freeze(jax.tree.map(np.float64, model.variables))), 2)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_weight_cache_is_invalidated_by_variable_changes(create_random_model, platform):
    model = create_random_model("resnet9")
    head = model.variables["params"]["Dense_0"]
    with ops.use_platform(platform):
        assert_matches_flax(model, 2)
        head["bias"] = head["bias"] + 10
        assert_matches_flax(model, 2)


def test_model_is_usable_after_failed_call_inside_jit(create_random_model):
    model = create_random_model("resnet9")
    with ops.use_platform("gpu"):
        with pytest.raises((ValueError, TypeError)):
            jax.jit(lambda: model(IMAGES))()
        assert_matches_flax(model, 2)


def test_concurrent_first_calls_export_once(create_random_model, monkeypatch):
    model, exports, serialize = create_random_model("resnet9"), [], exporting.serialize_unverified_model
    monkeypatch.setattr(
        exporting, "serialize_unverified_model", lambda *args: exports.append(args) or serialize(*args)
    )
    monkeypatch.setattr(ops, "is_cpu_backend", lambda: True)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(model, [IMAGES] * 4))
    assert len(exports) == 1


def test_used_model_can_be_copied(create_random_model):
    model = create_random_model("resnet9")
    logits, duplicate = model(IMAGES), copy.deepcopy(model)
    head = duplicate.variables["params"]["Dense_0"]
    head["bias"] = head["bias"] + 10
    np.testing.assert_allclose([model(IMAGES), duplicate(IMAGES) - 10], [logits, logits], atol=1e-4)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_onnxruntime_keeps_cpu_affinity_and_sends_no_telemetry(run_python):
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
del os.environ["ORT_DISABLE_TELEMETRY"]
from ovp_jax.serving import onnx_model
onnx_model.onnxruntime.InferenceSession = lambda content, options, *_, **__: options
print(onnx_model.create_session(b"").intra_op_num_threads, os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert run_python("-c", script).stdout.split() == [str(int(os.cpu_count() > 1)), "1"]
