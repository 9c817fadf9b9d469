"""Tests that `scaled_qr`, the default method, trains at the plain learning rate and weight decay."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from ovp_jax import FactorizedConv, add_decayed_kernels, collapse_params, factorize_params
from ovp_jax.ops import conv_general_dilated

KEY = jax.random.key(0)


def sample_normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def make_kernel(shape, initializer):
    independent = sample_normal(shape) / np.sqrt(np.prod(shape[:-1]), dtype=np.float32)
    first_tap = np.broadcast_to(independent[(0,) * (len(shape) - 2)], shape)
    return {
        "lecun": independent,
        "he": 2**0.5 * independent,
        "pytorch": independent / 3**0.5,
        "zeros": 0 * independent,
        "correlated": independent + 2 * first_tap,
    }[initializer]


@jax.jit
def precondition_gradient(tree, gradient):
    """Returns `J Jᵀ gradient`: the kernel's SGD step at a learning rate of one, to first order."""
    _, compute_vjp = jax.vjp(collapse_params, tree)
    return jax.jvp(collapse_params, (tree,), compute_vjp({"kernel": gradient}))[1]["kernel"]


def test_wide_random_kernel_decomposes_to_scaled_thin_qr():
    kernel = make_kernel((3, 3, 32, 64), "lecun")
    factors = factorize_params({"kernel": kernel})["kernel"]["ovp_scaled_qr"]
    q, r = np.linalg.qr(np.float64(kernel).reshape(9, -1).T)
    signed_norms = np.sign(np.diag(r)) * np.linalg.norm(r, 2)
    np.testing.assert_allclose(factors["kernel"].reshape(9, -1).T, q * signed_norms, atol=1e-5)
    np.testing.assert_allclose(np.eye(9) + factors["r"] / 32, r / signed_norms[:, None], atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 64, 128), (1, 1, 64, 512), (7, 7, 1, 16), (5, 8, 8)])
@pytest.mark.parametrize("initializer", ["lecun", "he", "pytorch", "zeros", "correlated"])
def test_learning_rate_multiplier_is_near_one(shape, initializer):
    kernel = make_kernel(shape, initializer)
    tree = factorize_params({"kernel": kernel}, where="kernel")
    np.testing.assert_allclose(collapse_params(tree)["kernel"], kernel, atol=1e-5)
    # The multiplier is largest along the kernel itself.
    for gradient in (sample_normal(shape, 1), kernel + 1e-4 * sample_normal(shape, 1)):
        multiplier = np.vdot(precondition_gradient(tree, gradient), gradient) / np.vdot(gradient, gradient)
        assert 0.66 < multiplier < 1.6


def test_weight_decay_matches_plain_kernel():
    kernel = make_kernel((3, 3, 32, 64), "he")
    decayed = jax.tree.map(lambda factor: 0.01 * factor, factorize_params({"kernel": kernel}))
    norm_ratio = np.linalg.norm(collapse_params(decayed)["kernel"]) / np.linalg.norm(kernel)
    assert norm_ratio == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("create_weight_decay", [optax.add_decayed_weights, add_decayed_kernels])
def test_weight_decay_mask_on_leaf_name_applies(create_weight_decay):
    def get_mask(params):
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)

    kernel, decay = make_kernel((3, 3, 32, 64), "he"), create_weight_decay(-0.5, get_mask)
    tree = factorize_params({"kernel": kernel})
    decayed, _ = decay.update(tree, decay.init(tree), tree)
    ratio = np.linalg.norm(collapse_params(decayed)["kernel"]) / np.linalg.norm(kernel)
    assert ratio == pytest.approx(0.5, rel=0.15)


class WideNetwork(nn.Module):
    conv_type: type

    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = self.conv_type(128, (3, 3), padding="VALID", conv_general_dilated=conv_general_dilated)(x)
            x = nn.relu(x)
        return nn.Dense(10)(x.mean((1, 2)))


def compute_final_loss(model, optimizer):
    labels = np.arange(20) % 10
    images = sample_normal((20, 7, 7, 3)) + sample_normal((10, 7, 7, 3), 1)[labels]
    variables = jax.jit(model.init)(KEY, images)

    def compute_loss(params):
        logits = model.apply({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def apply_step(params, state):
        loss, grads = jax.value_and_grad(compute_loss)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params, state = variables["params"], optimizer.init(variables["params"])
    for _ in range(20):
        params, state, loss = apply_step(params, state)
    return float(loss)


def test_default_factorized_conv_trains_as_conv_without_batch_norm():
    plain_loss, factorized_loss = (
        compute_final_loss(WideNetwork(conv_type), optax.sgd(0.05, 0.9))
        for conv_type in (nn.Conv, FactorizedConv)
    )
    assert plain_loss < 0.2
    assert factorized_loss < 2 * plain_loss


def test_stored_tqrd_tree_is_applied_and_kept_by_default():
    x = jnp.ones((1, 4, 4, 3))
    expected, variables = FactorizedConv(4, (3, 3), method="tqrd").init_with_output(KEY, x)
    np.testing.assert_array_equal(FactorizedConv(4, (3, 3)).apply(variables, x), expected)
    chex.assert_trees_all_equal(factorize_params(variables), variables)
    assert list(factorize_params(variables, "scaled_qr")["params"]["kernel"]) == ["ovp_scaled_qr"]


@pytest.mark.parametrize("initializer", ["lecun", "zeros", "correlated"])
def test_round_trip_has_identity_gradient(initializer):
    params = {"kernel": make_kernel((3, 3, 32, 64), initializer)}
    cotangent = {"kernel": sample_normal((3, 3, 32, 64), 1)}
    _, compute_vjp = jax.vjp(lambda params: collapse_params(factorize_params(params)), params)
    chex.assert_trees_all_close(*compute_vjp(cotangent), cotangent, atol=1e-4)
