"""Tests that `FactoryAdapter` gives the outputs of the unmodified Linen or NNX module."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from ovp_jax import FactorizedConv, factorize_params
from ovp_jax.models.adapters import FactoryAdapter

KEY = jax.random.key(0)
INPUTS = np.random.default_rng(0).standard_normal((4, 4, 4, 2), np.float32)


def create_adapter(factory):
    return FactoryAdapter(factory, class_count=3, input_shape=INPUTS.shape[1:])


def apply_in_training(adapter, variables, key):
    return adapter.apply(variables, INPUTS, train=True, rngs={"dropout": key}, mutable=True)


def encode_mode(x, train):
    return jnp.full((x.shape[0], 3), 1.0 if train else 0.0)


class PositionalMode(nn.Module):
    def __call__(self, x, train, /):
        return encode_mode(x, train)


class KeywordOnlyMode(nn.Module):
    def __call__(self, x, mask=None, *, is_training=True):
        return encode_mode(x, is_training)


class DeterministicMode(nn.Module):
    def __call__(self, x, deterministic=True):
        return encode_mode(x, not deterministic)


class AttributeMode(nn.Module):
    train: bool

    def __call__(self, x):
        return encode_mode(x, self.train)


class AttributeOrArgumentMode(nn.Module):
    train: bool | None = None

    def __call__(self, x, train=None):
        return encode_mode(x, nn.merge_param("train", self.train, train))


class NnxArgumentMode(nnx.Module):
    def __call__(self, x, *, rngs: jax.Array, train=False):
        return encode_mode(x, train) + 0 * jax.random.uniform(rngs)


class NnxAttributeMode(nnx.Module):
    def __init__(self, rngs):
        self.training, self.offset = True, float(jnp.linspace(0, 1, 3)[0])

    def __call__(self, x):
        return encode_mode(x, self.training) + self.offset


@pytest.mark.parametrize(
    "factory",
    [
        PositionalMode,
        KeywordOnlyMode,
        DeterministicMode,
        AttributeMode,
        AttributeOrArgumentMode,
        nn.remat(DeterministicMode, static_argnums=(2,)),
        NnxArgumentMode,
        NnxAttributeMode,
        lambda num_classes, **kwargs: NnxAttributeMode(**kwargs),
    ],
)
def test_mode_reaches_module(factory):
    adapter = create_adapter(factory)
    np.testing.assert_array_equal(adapter.compute_logits({}, INPUTS), 0)
    np.testing.assert_array_equal(apply_in_training(adapter, {}, KEY)[0], 1)


class LinenNet(nn.Module):
    num_classes: int
    dropout_rate: float = 0.0
    axis_name: str | None = "batch"

    @nn.compact
    def __call__(self, x, train):
        x = FactorizedConv(4, (3, 3), kernel_init=nn.with_partitioning(nn.ones_init(), (None,) * 3 + ("x",)))(
            x
        )
        x = nn.BatchNorm(use_running_average=not train, axis_name=self.axis_name)(x).mean((1, 2))
        call_count = self.variable("counters", "calls/total", lambda: jnp.int32(0))
        if train and not self.is_initializing():
            call_count.value += 1
        x = nn.Dropout(self.dropout_rate, deterministic=not train, rng_collection="drop_path")(x)
        return nn.Dense(self.num_classes, name="fc")(nn.Dense(3, name="hidden")(x))


class NnxNet(nnx.Module):
    def __init__(self, num_classes, in_channels, rngs, dropout_rate=0.0):
        kernel_init = nnx.with_partitioning(nnx.initializers.normal(0.3), (None, None, None, "model"))
        conv = nnx.Conv(in_channels, in_channels, (3, 3), kernel_init=kernel_init, rngs=rngs)
        self.layers = nnx.List([conv, nnx.BatchNorm(in_channels, rngs=rngs), conv])
        self.dropout, self.activation = nnx.Dropout(dropout_rate, rngs=rngs), nnx.relu
        self.head = nnx.Sequential(nnx.Linear(in_channels, num_classes, rngs=rngs))

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(self.dropout(self.activation(x)).mean((1, 2)))


def test_linen_adapter_matches_module():
    adapter, module = create_adapter(LinenNet), LinenNet(3, axis_name=None)
    variables = jax.jit(adapter.initialize_variables)(KEY)
    np.testing.assert_allclose(variables["params"]["Conv_0"]["kernel"], np.ones((3, 3, 2, 4)), atol=1e-5)
    native_variables = variables | {"counters": {"calls/total": 0}}
    expected, expected_updates = jax.jit(partial(module.apply, train=True, mutable=True))(
        native_variables, INPUTS
    )
    logits, updated = jax.jit(partial(apply_in_training, adapter))(variables, KEY)
    chex.assert_trees_all_close(
        (logits, updated["batch_stats"]), (expected, expected_updates["batch_stats"]), atol=1e-6
    )
    assert updated["counters"] == {"calls": {"total": 1}}
    assert adapter.classifier_paths == ("fc/bias", "fc/kernel")  # "hidden" has three outputs too


def test_nnx_adapter_matches_module_with_factorized_shared_layer():
    adapter = create_adapter(NnxNet)

    @jax.jit
    def run_module():
        with nnx.use_eager_sharding(False):
            module = NnxNet(3, 2, nnx.Rngs(KEY))
        training_logits = module(INPUTS)
        module.eval()
        return training_logits, module(INPUTS)

    @jax.jit
    def run_adapter():
        variables = adapter.initialize_variables(KEY)
        where = adapter.select_convolutions(lambda path, shape: True)
        variables["params"] = factorize_params(variables["params"], where=where)
        assert list(variables["params"]["layers"]) == ["0", "1"]
        assert list(variables["params"]["layers"]["0"]["kernel"]) == ["ovp_scaled_qr"]
        training_logits, updated = apply_in_training(adapter, variables, KEY)
        return training_logits, adapter.compute_logits(updated, INPUTS)

    chex.assert_trees_all_close(run_adapter(), run_module(), atol=1e-5)
    assert adapter.classifier_paths == ("head/layers/0/bias", "head/layers/0/kernel")


class CompositeHead(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(3, name="hidden")(x.mean((1, 2)))
        prototypes = self.param("prototypes", nn.initializers.normal(), (self.num_classes, 3))
        return nn.BatchNorm(True, use_bias=False, name="norm")(x @ prototypes.T)


def test_classifier_paths_include_every_variable_that_depends_on_class_count():
    paths = create_adapter(CompositeHead).classifier_paths
    assert set(paths) == {"prototypes", "norm/scale", "norm/mean", "norm/var"}


@pytest.mark.parametrize("module_class", [LinenNet, NnxNet])
def test_dropout_depends_only_on_key(module_class):
    adapter = create_adapter(partial(module_class, dropout_rate=0.5))
    variables = jax.tree.map(
        lambda leaf: np.random.default_rng(0).random(leaf.shape).astype(leaf.dtype),
        adapter.get_variable_shapes(),
    )
    compute_logits = jax.jit(lambda key: apply_in_training(adapter, variables, key)[0])
    first, repeated, other = (compute_logits(jax.random.PRNGKey(seed)) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_model_that_squeezes_all_unit_axes_accepts_one_image():
    adapter = create_adapter(lambda: nn.Sequential([lambda x: x[:, :1, :1].squeeze(), nn.Dense(3)]))
    assert jax.eval_shape(adapter.compute_logits, adapter.get_variable_shapes(), INPUTS[:1]).shape == (1, 3)
