import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from ovp_jax import collapse_params
from ovp_jax.models import build_model
from ovp_jax.models.layers import apply_dropout

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).normal(size=(4, 32, 32, 3)).astype(np.float32)


def get_param_shapes(name, images=IMAGES, **options):
    return jax.eval_shape(build_model(name, **options).init, KEY, images)["params"]


def count_params(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def test_vgg11_parameter_count_matches_paper():
    assert count_params(get_param_shapes("vgg11", num_classes=257)) == 29_161_473
    plain, tqrd, rsvd = (
        count_params(get_param_shapes("vgg11", method=method)) for method in ("none", "tqrd", "rsvd")
    )
    assert (plain, tqrd - plain, rsvd - plain) == (28_149_514, 648, 1_296)


@pytest.mark.parametrize("name", ["vgg11", "resnet18"])
def test_stages_option_selects_factorized_kernels(name):
    paths = traverse_util.flatten_dict(get_param_shapes(name, method="rsvd", stages=("C1", "C4")))
    kernels = {(path[0][:2], "ovp_rsvd" in path) for path in paths if "kernel" in path and path[0][0] == "C"}
    assert kernels == {("C1", True), ("C2", False), ("C3", False), ("C4", True), ("C5", False)}


@pytest.mark.parametrize("name", ["vgg11", "resnet18"])
def test_factorized_model_matches_plain_at_initialization(name):
    images = np.random.default_rng(0).normal(size=(2, 37, 45, 5)).astype(np.float32)
    (expected, plain), (logits, factorized) = (
        jax.jit(build_model(name, width=0.0625, num_classes=7, method=method).init_with_output)(KEY, images)
        for method in ("none", "tqrd")
    )
    chex.assert_shape(logits, (2, 7))
    chex.assert_trees_all_close((logits, jax.jit(collapse_params)(factorized)), (expected, plain), atol=1e-5)


@pytest.mark.parametrize("init", ["uniform", "normal", "orthogonal"])
def test_kernel_initializer_distribution(init):
    model = build_model("vgg11", width=0.25, kernel_init=init)
    layer = jax.jit(lambda: model.init(KEY, IMAGES)["params"]["C4"]["Conv_1"])()
    kernel, fan_in = np.asarray(layer["kernel"]).reshape(-1, 128), 9 * 128
    assert 0.9 < abs(layer["bias"]).max() * fan_in**0.5 <= 1
    if init == "uniform":
        assert 0.999 < abs(kernel).max() * fan_in**0.5 <= 1.000001
    elif init == "normal":
        assert kernel.var() == pytest.approx(2 / fan_in, rel=0.02)
        assert abs(kernel).max() > 3.5 * kernel.std()
    else:
        np.testing.assert_allclose(kernel.T @ kernel, np.eye(128), atol=1e-5)


def test_conv_bias_has_gradient_with_running_statistics():
    model = build_model("vgg11", width=1 / 16)
    variables = jax.jit(model.init)(KEY, IMAGES)
    grads = jax.jit(jax.grad(lambda variables: model.apply(variables, IMAGES).sum()))(variables)["params"][
        "C5"
    ]
    assert abs(grads["BatchNorm_1"]["bias"]).max() > 0
    np.testing.assert_allclose(grads["Conv_1"]["bias"], grads["BatchNorm_1"]["bias"], rtol=1e-4)


def test_dropout_zeroes_half_and_rescales():
    outputs = np.asarray(apply_dropout(jnp.ones((2000, 13)), KEY))
    assert set(np.unique(outputs)) == {0, 2}
    np.testing.assert_allclose(outputs.mean(axis=0), 1, atol=0.1)
    np.testing.assert_allclose(np.corrcoef(outputs.T), np.eye(13), atol=0.1)


def test_invalid_arguments_raise_with_remedy():
    with pytest.raises(ValueError, match="Did you mean 'resnet18'"):
        build_model("resnet-18")
    with pytest.raises(ValueError, match="one or more of C1"):
        build_model("vgg11", stages=("C6",))
    with pytest.raises(ValueError, match="at least 32x32"):
        get_param_shapes("vgg11", IMAGES[:, :28])
