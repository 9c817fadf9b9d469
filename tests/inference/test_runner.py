"""Tests `InferenceRunner` on users' models against their own forward pass."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from ovp_jax import ops
from ovp_jax.errors import InputError
from ovp_jax.inference import InferenceRunner, runner
from ovp_jax.models.preprocessing import Preprocessing

PREPROCESSING = Preprocessing(image_shape=(32, 32, 3), mean=(128,) * 3, std=(64,) * 3)


@dataclass(frozen=True)
class Adapter:
    module: nn.Module

    def compute_logits(self, variables, inputs):
        return self.module.apply(variables, inputs)


class ResidualNetwork(nn.Module):
    group_count: int = 1

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3))(x)))
        y = nn.Conv(4, (3, 3), feature_group_count=self.group_count)(nn.max_pool(x, (4, 4), (4, 4)))
        x = nn.relu(y + nn.avg_pool(x, (4, 4), (4, 4)))
        x = nn.max_pool(nn.GroupNorm(2)(nn.Conv(6, (1, 1))(x)), (3, 3), (2, 2), "SAME")
        return nn.Dense(3)(x.reshape(len(x), -1))


class ControlFlowNetwork(nn.Module):
    """Uses bfloat16, a loop and a primitive with two results, and needs a concrete batch size."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 3), dtype=jnp.bfloat16)(x).reshape(len(x), -1, 4).mean(1)
        x, _ = lax.scan(lambda carry, _: (jnp.tanh(carry) * 2, None), x, length=2)
        values, indices = lax.top_k(x + jnp.arange(0, 40, 10, x.dtype)[None], 3)
        return values - 10 * indices.astype(x.dtype)


def create_variables(module):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    return jax.tree.map_with_path(
        lambda path, leaf: np.float32(rng.uniform(0.5 if path[-1].key == "var" else -1, 1, leaf.shape)),
        shapes,
    )


def assert_matches_flax(module, image_count, tolerance=1e-5):
    variables = create_variables(module)
    images = np.random.default_rng(1).integers(256, size=(image_count, 32, 32, 3), dtype=np.uint8)
    expected = np.float32(jax.jit(lambda: module.apply(variables, PREPROCESSING(images)))())
    logits = InferenceRunner(Adapter(module), PREPROCESSING)(variables, images)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize(("platform", "group_count"), [("cpu", 1), ("cpu", 4), ("gpu", 1)])
def test_runner_matches_flax(platform, group_count):
    with ops.use_platform(platform):
        assert_matches_flax(ResidualNetwork(group_count), 2)


def test_runner_supports_control_flow_in_bfloat16():
    assert_matches_flax(ControlFlowNetwork(), 2, tolerance=0.1)


def test_runner_rejects_mutable_array_reference():
    def accumulate_in_place(x):
        total = jax.new_ref(jnp.zeros_like(x))
        total[...] += x
        return total[...].mean((1, 2))

    with pytest.raises(InputError, match="new_ref"):
        InferenceRunner(Adapter(nn.Sequential((accumulate_in_place,))), PREPROCESSING)(
            {}, np.zeros((1, 32, 32, 3), np.uint8)
        )


def test_batch_sizes_share_folded_weights(monkeypatch):
    module, computed_nodes, compute_weights = ResidualNetwork(), [], runner.compute_weights

    def record_nodes(nodes, leaves):
        computed_nodes.append(nodes)
        return compute_weights(nodes, leaves)

    monkeypatch.setattr(runner, "compute_weights", record_nodes)
    variables, compute_logits = create_variables(module), InferenceRunner(Adapter(module), PREPROCESSING)
    for image_count in (2, 1, 2):
        compute_logits(variables, np.zeros((image_count, 32, 32, 3), np.uint8))
    assert len(computed_nodes) == 1
