"""Dense kernels, which are factorized only if `dense` selects them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from ovp_jax import (
    collapse_params,
    factorize_optimizer,
    factorize_params,
    factors_of,
    find_convolutions,
    summarize,
)
from ovp_jax.errors import InputError
from ovp_jax.factors import METHODS, get_method

KERNEL = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32) / 2
IMAGES = np.random.default_rng(1).normal(size=(2, 3, 3, 4)).astype(np.float32)
PARAMS = {
    "block": {"conv": {"kernel": np.ones((3, 3, 1, 4), np.float32)}, "expand": {"kernel": KERNEL}},
    "head": {"kernel": KERNEL},
}


def get_factorized_paths(params, **options):
    factorized = jax.eval_shape(lambda params: factorize_params(params, **options), params)
    paths = {
        jax.tree_util.keystr(keys, simple=True, separator="/")
        for keys, _ in jax.tree.leaves_with_path(factorized)
    }
    return {path.partition("/kernel/")[0] for path in paths if "ovp_" in path}


@pytest.mark.parametrize("where", [None, "", "block", lambda path, kernel: True])
def test_where_never_selects_dense_kernels(where):
    assert get_factorized_paths(PARAMS, where=where) == {"block/conv"}
    assert get_factorized_paths(PARAMS, where=where, dense="block") == {"block/conv", "block/expand"}


def test_invalid_or_unused_dense_pattern_is_reported():
    with pytest.warns(UserWarning, match="dense='conv', so it is unused"):
        get_factorized_paths(PARAMS, dense="conv")
    with pytest.raises(InputError, match="Invalid regex True"):
        get_factorized_paths(PARAMS, dense=True)


@pytest.mark.parametrize("method", [*METHODS, "spectral-2"])
def test_method_treats_dense_kernel_as_pointwise_convolution(method):
    if reason := get_method(method).unsuited((1, 1, *KERNEL.shape)):
        with pytest.warns(UserWarning, match=reason):
            assert factorize_params({"kernel": KERNEL}, method, dense="")["kernel"] is KERNEL
        return

    def apply_sgd_step(kernel):
        factorized = factorize_params({"kernel": kernel}, method, **{"dense": ""} if kernel.ndim == 2 else {})
        grads = jax.grad(lambda params: jnp.sin(collapse_params(params)["kernel"]).sum())(factorized)
        stack = jax.tree.map(lambda factor, grad: (factor - 0.01 * grad)[None], factorized, grads)
        return collapse_params(factorized)["kernel"], collapse_params(stack)["kernel"]

    (product, updated), (_, expected) = jax.jit(
        lambda kernel: (apply_sgd_step(kernel), apply_sgd_step(kernel[None, None]))
    )(KERNEL)
    np.testing.assert_allclose(product, KERNEL, atol=1e-5)
    np.testing.assert_allclose(updated, expected[:, 0, 0], atol=1e-5, strict=True)


@pytest.mark.parametrize("shape", [(40, 160), (160, 40)])
def test_default_method_is_stable_at_plain_learning_rate(shape):
    """On this quadratic loss, plain SGD converges for learning rates below 2."""
    kernel, target = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32) / shape[0] ** 0.5

    def compute_loss(params):
        return optax.l2_loss(collapse_params(params)["kernel"], target).sum()

    def apply_step(_, params):
        return optax.tree.add_scale(params, -1.5, jax.grad(compute_loss)(params))

    params = factorize_params({"kernel": kernel}, dense="")
    assert summarize(params)["kernel"].step_multiplier == pytest.approx(1, abs=0.1)
    assert compute_loss(jax.lax.fori_loop(0, 100, apply_step, params)) < 1e-6


def test_scanned_dense_layers_get_separate_factors():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(4)(nn.Conv(4, (3, 3))(x)), None

    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    params = jax.eval_shape(model.init, jax.random.key(0), IMAGES, None)
    where = find_convolutions(model, IMAGES, None)
    factorized = jax.eval_shape(lambda params: factorize_params(params, where=where, dense=""), params)
    assert factorized["params"]["Dense_0"]["kernel"]["ovp_scaled_qr"]["r"].shape == (3, 1, 1)
    chex.assert_trees_all_equal_shapes(jax.eval_shape(collapse_params, factorized), params)


def test_nnx_linear_is_selected_by_every_entry_point():
    rngs = nnx.Rngs(0)
    plain = nnx.Sequential(
        nnx.Conv(4, 4, (1, 1), rngs=rngs), nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 2, rngs=rngs)
    )
    options = {
        "method": {"/1/": "spectral", "": "none"},
        "where": find_convolutions(plain),
        "dense": "layers/1",
    }
    model = factorize_params(plain, **options)
    assert list(model.layers[1].kernel.get_value()) == ["ovp_spectral"]
    np.testing.assert_allclose(model(IMAGES), plain(IMAGES), atol=1e-5)
    assert [layer.method for layer in summarize(plain, **options).values()] == [None, "spectral", None]

    optimizer = nnx.Optimizer(plain, factorize_optimizer(optax.sgd(1e-3), **options), wrt=nnx.Param)
    assert list(factors_of(optimizer.opt_state)) == ["layers/1/kernel"]
    before = np.array(plain.layers[1].kernel[...])
    optimizer.update(plain, jax.tree.map(jnp.ones_like, nnx.state(plain)))
    change = plain.layers[1].kernel[...] - before
    assert np.linalg.norm(change) == pytest.approx(1e-3 * 24**0.5, rel=0.02)
    assert not np.allclose(change, -1e-3, rtol=0.05)
