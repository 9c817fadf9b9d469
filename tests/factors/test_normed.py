"""Tests the properties of `normed` that test_contract.py does not cover."""

import chex
import jax
import numpy as np
import optax
import pytest

from ovp_jax import (
    collapse_params,
    factorize_optimizer,
    factorize_params,
    factors_of,
)
from ovp_jax.config import load_config
from ovp_jax.errors import InputError


def sample_normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def compute_filter_norms(kernel):
    return np.linalg.norm(np.float64(kernel).reshape(-1, kernel.shape[-1]), axis=0)


@jax.jit
def compute_gradient(tree, cotangent):
    """Returns the gradient of a loss that, as with BatchNorm, depends only on each filter's direction."""

    def compute_loss(tree):
        kernel = collapse_params(tree)["kernel"]
        return (cotangent * kernel / (kernel**2).sum((0, 1, 2), keepdims=True) ** 0.5).sum()

    return jax.grad(compute_loss)(tree)


def apply_sgd_step(tree, cotangent, learning_rate):
    return jax.tree.map(
        lambda factor, grad: np.asarray(factor) - learning_rate * grad,
        tree,
        compute_gradient(tree, cotangent),
    )


def compute_direction_change(before, after):
    a, b = (np.float64(collapse_params(tree)["kernel"]) for tree in (before, after))
    return compute_filter_norms(a / compute_filter_norms(a) - b / compute_filter_norms(b))


def test_factorize_optimizer_applies_plain_update():
    params, grads = (
        {name: {"kernel": sample_normal((3, 3, 2, 4), seed)} for name in "ab"} for seed in (0, 1)
    )
    plain_optimizer = optax.adamw(0.01, weight_decay=0.3)
    mixed_optimizer = factorize_optimizer(plain_optimizer, {"a/": "normed", "b/": "tqrd"}, every=1)
    with pytest.warns(UserWarning, match="'normed' changes only the update norm"):
        state = mixed_optimizer.init(params)
    updates, state = jax.jit(mixed_optimizer.update)(grads, state, params)
    chex.assert_trees_all_close(
        updates["a"], plain_optimizer.update(grads, plain_optimizer.init(params), params)[0]["a"], rtol=1e-5
    )
    assert list(factors_of(state)) == ["b/kernel"]


def test_keep_step_is_rejected():
    with pytest.raises(InputError, match="Set keep_step=False"):
        load_config("vgg11", method="normed", keep_step=True)


@pytest.mark.parametrize(("shape", "scale"), [((3, 3, 2, 4), 0.01), ((3, 3, 2, 4), 10), ((1, 1, 64, 96), 1)])
def test_effective_learning_rate_is_independent_of_width_and_scale(shape, scale):
    kernel, cotangent = scale * sample_normal(shape), sample_normal(shape, 1)
    unit_filters = kernel / compute_filter_norms(kernel)
    orthogonal_component = cotangent - unit_filters * (cotangent * unit_filters).sum((0, 1, 2))
    tree = factorize_params({"kernel": kernel}, "normed")
    np.testing.assert_allclose(
        compute_direction_change(tree, apply_sgd_step(tree, cotangent, 1e-5)),
        1e-5 * 7**2 * compute_filter_norms(orthogonal_component),
        rtol=1e-2,
    )


def test_large_update_preserves_filter_norms_and_reduces_next_update():
    kernel = sample_normal((3, 3, 2, 4))
    first = factorize_params({"kernel": kernel}, "normed")
    second = apply_sgd_step(first, sample_normal(kernel.shape, 1), 1)
    third = apply_sgd_step(second, sample_normal(kernel.shape, 2), 1)
    np.testing.assert_allclose(
        compute_filter_norms(collapse_params(second)["kernel"]), compute_filter_norms(kernel), rtol=1e-4
    )
    assert np.all(compute_direction_change(first, second) > 1)
    assert np.all(compute_direction_change(second, third) < 0.05)


def test_near_zero_direction_has_finite_value_and_gradient():
    tree = factorize_params({"kernel": sample_normal((3, 3, 2, 4))}, "normed")
    tree["kernel"]["ovp_normed"]["direction"] *= 1e-30
    chex.assert_tree_all_finite(jax.value_and_grad(lambda tree: collapse_params(tree)["kernel"].sum())(tree))
