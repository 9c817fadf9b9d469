"""Tests the `auto` alias, and the properties of `whitened` that test_contract.py does not cover."""

import warnings

import chex
import jax
import numpy as np
import optax
import pytest
import scipy.linalg

from ovp_jax import FactorizedConv, collapse_params, factorize_params, register_method, summarize
from ovp_jax.config import load_config
from ovp_jax.errors import InputError
from ovp_jax.factors import METHODS


def sample_normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def factorize_array(kernel):
    return factorize_params({"kernel": kernel}, "auto", where="kernel")


def compute_preconditioner(shape):
    """Returns the initial `J Jᵀ` of the large factor, for a kernel with one output."""
    factors = factorize_array(sample_normal((*shape, 1)))["kernel"]["ovp_whitened"]
    jacobian = jax.jacobian(lambda q: METHODS["whitened"].compose(factors | {"kernel": q}))(factors["kernel"])
    jacobian = np.float64(jacobian).reshape(np.prod(shape), -1)
    return jacobian @ jacobian.T


def test_auto_is_stored_as_resolved_method_name():
    params = {"kernel": sample_normal((3, 3, 2, 4))}
    layer = FactorizedConv(4, (3, 3), method="auto").init(jax.random.key(0), sample_normal((1, 4, 4, 2)))[
        "params"
    ]
    for tree in (factorize_params(params, "auto"), factorize_params(params, {"kern": "auto"}), layer):
        assert list(tree["kernel"]) == ["ovp_whitened"]
    assert summarize(params, "auto")["kernel"].method == "whitened"
    assert 'method = "whitened"' in load_config("vgg11", method="auto").to_toml()


def test_repeated_auto_factorization_keeps_trained_factors():
    tree = jax.tree.map(
        lambda factor: 2 * factor, factorize_params({"kernel": sample_normal((3, 3, 2, 4))}, "auto")
    )
    chex.assert_trees_all_equal(factorize_params(tree, "auto"), tree)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: register_method("auto", METHODS["lu"]), "Choose a new name"),
        (lambda: factorize_params({"kernel": sample_normal((3, 3, 2, 4))}, "atuo"), "Did you mean 'auto'"),
        (lambda: load_config("vgg11", method="atuo"), "Did you mean 'auto'"),
    ],
)
def test_invalid_auto_arguments_raise(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_auto_leaves_pointwise_convolutions_plain_without_warning():
    params = {"a": {"kernel": sample_normal((3, 3, 2, 4))}, "b": {"kernel": sample_normal((1, 1, 2, 4))}}
    with warnings.catch_warnings(action="error"):
        for method in ("auto", {"": "auto"}):
            assert factorize_params(params, method)["b"]["kernel"] is params["b"]["kernel"]
    for selected_params, method in [(params, "whitened"), (params["b"], "auto")]:
        with pytest.warns(UserWarning, match="one tap"):
            factorize_params(selected_params, method)


@pytest.mark.parametrize("window", [(3, 3), (7, 7), (2, 4)])
def test_rgb_preconditioner_inverts_modeled_patch_covariance(window):
    positions = list(np.ndindex(window))
    spatial = [[np.exp(-0.09 * np.hypot(*np.subtract(a, b)) ** 1.4) for a in positions] for b in positions]
    covariance = np.kron(spatial + 0.01 * np.eye(len(positions)), [[4, 3, 3], [3, 4, 3], [3, 3, 4]])
    scale = np.exp(np.linalg.slogdet(covariance)[1] / len(covariance))
    np.testing.assert_allclose(
        compute_preconditioner((*window, 3)), scale * scipy.linalg.inv(covariance), atol=1e-4
    )


@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        ((3, 3, 1), [1, 2, 1, 2, 4, 2, 1, 2, 1]),
        ((2, 2, 1), [1, 1, 1, 1]),
        ((5, 1), [2, 3, 4, 3, 2]),
        ((3, 3), [1, 1, 1, 2, 2, 2, 1, 1, 1]),  # a 1-D signal with three channels is not an RGB image
    ],
)
def test_other_preconditioners_weight_central_taps(shape, weights):
    np.testing.assert_allclose(compute_preconditioner(shape), np.diag(weights) / np.mean(weights), atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 3, 8), (7, 7, 3, 8)])
def test_rgb_kernel_round_trips(shape):
    kernel = sample_normal(shape) / 10
    np.testing.assert_allclose(collapse_params(factorize_array(kernel))["kernel"], kernel, atol=1e-5)


@pytest.mark.parametrize(("shape", "scale"), [((3, 3, 4, 8), 0.1), ((3, 3, 16, 64), 10)])
def test_factors_have_equal_initial_norms(shape, scale):
    q, r = jax.tree.leaves(factorize_array(scale * sample_normal(shape)))
    assert np.linalg.norm(r) == pytest.approx(np.linalg.norm(np.ravel(q)), rel=1e-4)


@pytest.mark.parametrize(
    "mask", [None, lambda params: jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)]
)
def test_weight_decay_shrinks_kernel_once(mask):
    kernel, decay = sample_normal((3, 3, 4, 8)), optax.add_decayed_weights(-0.5, mask)
    tree = factorize_array(kernel)
    decayed, _ = decay.update(tree, decay.init(tree), tree)
    np.testing.assert_allclose(collapse_params(decayed)["kernel"], kernel / 2, atol=1e-5)


def test_zero_tap_matrix_has_finite_value_and_gradient():
    tree = factorize_array(sample_normal((3, 3, 2, 4)))
    tree["kernel"]["ovp_whitened"]["r"] *= 0
    chex.assert_tree_all_finite(jax.value_and_grad(lambda tree: collapse_params(tree)["kernel"].sum())(tree))
