"""Compares `FactorizedConv` with `flax.linen.Conv`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from ovp_jax import FactorizedConv, collapse_params, factorize_params

KEY = jax.random.key(0)
CONV_CASES = {
    "1-D causal": ((2, 9, 4), {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}),
    "3-D": ((2, 4, 5, 6, 4), {"kernel_size": (2, 3, 1), "padding": "VALID"}),
    "1x1": ((2, 5, 5, 4), {"kernel_size": (1, 1), "use_bias": False}),
    "depthwise": ((2, 5, 6, 8), {"kernel_size": (3, 3), "feature_group_count": 8}),
    "strided": ((2, 7, 8, 4), {"kernel_size": (3, 5), "strides": (2, 1), "padding": [(0, 2), (1, 3)]}),
    "circular": ((2, 6, 5, 4), {"kernel_size": (3, 3), "padding": "CIRCULAR"}),
    "reflect": ((6, 5, 4), {"kernel_size": (3, 3), "padding": "REFLECT"}),
    "input dilation": ((2, 3, 4, 4, 4), {"kernel_size": (3, 3), "input_dilation": 2, "padding": 1}),
    "mask": ((2, 5, 5, 4), {"kernel_size": (3, 3), "mask": np.tril(np.ones((3, 3, 4, 8), np.float32))}),
    "inits": (
        (2, 5, 5, 4),
        {"kernel_size": (3, 3), "kernel_init": nn.initializers.ones, "bias_init": nn.initializers.normal()},
    ),
    "partitioned": (
        (2, 5, 5, 4),
        {
            "kernel_size": (3, 3),
            "kernel_init": nn.with_partitioning(nn.initializers.normal(), (None, None, None, "x")),
        },
    ),
}


@pytest.mark.parametrize("method", ["scaled_qr", "tqrd", "rsvd"])
@pytest.mark.parametrize("case", CONV_CASES)
def test_factorized_conv_initial_output_matches_conv(case, method):
    shape, options = CONV_CASES[case]
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    expected, plain = jax.jit(nn.Conv(8, **options).init_with_output)(KEY, x)
    output, variables = jax.jit(FactorizedConv(8, method=method, **options).init_with_output)(KEY, x)
    chex.assert_trees_all_close((output, collapse_params(variables)), (expected, plain), atol=3e-5)


def test_dtype_and_param_dtype_are_independent():
    layer = FactorizedConv(8, (3, 3), dtype=jnp.bfloat16, param_dtype=jnp.float16)
    output, variables = layer.init_with_output(KEY, jnp.ones((2, 4, 4, 4)))
    chex.assert_type(output, jnp.bfloat16)
    chex.assert_type(jax.tree.leaves(variables), jnp.float16)


class ConvModel(nn.Module):
    conv_type: type

    @nn.compact
    def __call__(self, x):
        x = nn.relu(self.conv_type(4, (3, 3))(x))
        return self.conv_type(2, (3, 1))(nn.Conv(4, (1, 1))(x))


IMAGES = np.random.default_rng(1).normal(size=(2, 6, 6, 3)).astype(np.float32)


def make_loss_function(apply):
    return lambda variables, x=IMAGES: jnp.square(apply(variables, x)).mean()


def test_factorized_conv_matches_factorize_params():
    plain, factorized = ConvModel(nn.Conv), ConvModel(FactorizedConv)
    variables = factorized.init(KEY, IMAGES)
    chex.assert_trees_all_close(
        variables, factorize_params(plain.init(KEY, IMAGES), where="Conv_[01]"), atol=1e-6
    )
    layer_grads = jax.jit(jax.grad(make_loss_function(factorized.apply)))(variables)
    tree_grads = jax.jit(
        jax.grad(make_loss_function(lambda variables, x: plain.apply(collapse_params(variables), x)))
    )(variables)
    chex.assert_trees_all_close(layer_grads, tree_grads, atol=1e-5)

    updated_params = jax.tree.map(lambda value, grad: value - 0.1 * grad, variables, layer_grads)
    for model in (plain, factorized):
        chex.assert_trees_all_close(
            model.apply(collapse_params(updated_params), IMAGES),
            factorized.apply(updated_params, IMAGES),
            atol=1e-5,
        )


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_factorized_conv_supports_mapping_over_keys(transform):
    model, keys = ConvModel(FactorizedConv), jax.random.split(KEY, jax.device_count())

    def compute_gradient(key):
        return jax.grad(make_loss_function(model.apply))(model.init(key, IMAGES))

    last_gradient = jax.tree.map(lambda leaf: np.asarray(leaf)[-1], transform(compute_gradient)(keys))
    chex.assert_trees_all_close(last_gradient, jax.jit(compute_gradient)(keys[-1]), atol=1e-5)


@pytest.mark.parametrize(("method", "primitive"), [("tqrd", "qr"), ("rsvd", "svd")])
def test_decomposition_runs_only_in_init(method, primitive):
    layer = FactorizedConv(4, (3, 3), method=method)
    assert f" {primitive}[" in str(jax.make_jaxpr(layer.init)(KEY, IMAGES))
    assert f" {primitive}[" not in str(jax.make_jaxpr(layer.apply)(layer.init(KEY, IMAGES), IMAGES))


def test_invalid_method_or_kernel_shape_raises():
    with pytest.raises(ValueError, match="Did you mean 'rsvd'"):
        FactorizedConv(4, (3, 3), method="svd")
    with pytest.raises(ValueError, match=r"\(3, 3, 3, 4\), but the layer expects \(5, 5, 3, 4\)"):
        FactorizedConv(4, (5, 5)).apply(FactorizedConv(4, (3, 3)).init(KEY, IMAGES), IMAGES)


@pytest.mark.parametrize(
    ("wrapper_type", "options"), [(nn.WeightNorm, {}), (nn.SpectralNorm, {"update_stats": True})]
)
def test_kernel_inside_normalization_wrapper_stays_plain(wrapper_type, options):
    def initialize_model(conv_type):
        wrapped = wrapper_type(nn.Sequential([conv_type(4, (3, 3))]))
        return wrapped.init_with_output(KEY, IMAGES, **options)

    with pytest.warns(UserWarning, match=f"plain: the enclosing {wrapper_type.__name__}.*factorize_params"):
        actual = initialize_model(FactorizedConv)
    chex.assert_trees_all_close(actual, initialize_model(nn.Conv), atol=1e-5)
