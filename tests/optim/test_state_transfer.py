import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx

from ovp_jax import carry_over, collapse_params, factorize_params, refactorize_params

KERNEL = np.random.default_rng(0).normal(size=(3, 3, 4, 4)).astype(np.float32)
PLAIN_PARAMS = {"conv": {"kernel": KERNEL, "bias": np.ones(4, np.float32)}, "head": {"kernel": KERNEL[0, 0]}}
REPARAMETERIZATIONS = {
    "factorize": (collapse_params, factorize_params),
    "refactorize": (factorize_params, refactorize_params),
    "collapse": (factorize_params, collapse_params),
}


def compute_update_after_reparameterization(reparameterization, optimizer):
    prepare_params, reparameterize = REPARAMETERIZATIONS[reparameterization]
    params = prepare_params(PLAIN_PARAMS)
    state = optimizer.init(params)
    for _ in range(2):
        _, state = optimizer.update(jax.tree.map(np.ones_like, params), state, params)
    params = reparameterize(params)
    state = carry_over(state, optimizer, params)
    return optimizer.update(jax.tree.map(np.ones_like, params), state, params)[0]


@pytest.mark.parametrize("reparameterization", REPARAMETERIZATIONS)
def test_carry_over_resets_only_reparameterized_momentum(reparameterization):
    updates = compute_update_after_reparameterization(
        reparameterization, optax.sgd(lambda step: 1.0 + step, 0.5)
    )
    for leaf in jax.tree.leaves(updates["conv"].pop("kernel")):
        np.testing.assert_allclose(leaf, -3)
    chex.assert_trees_all_close(updates, jax.tree.map(lambda leaf: np.full_like(leaf, -3 * 1.75), updates))


@pytest.mark.parametrize("reparameterization", REPARAMETERIZATIONS)
def test_carry_over_preserves_adam_update_norm_and_schedule(reparameterization):
    for leaf in jax.tree.leaves(
        compute_update_after_reparameterization(reparameterization, optax.adam(lambda step: 1.0 + step))
    ):
        np.testing.assert_allclose(leaf, -3, rtol=1e-4)


def test_carry_over_resets_refactorized_nnx_kernel_momentum():
    params, sgd = factorize_params(nnx.State(jax.tree.map(nnx.Param, PLAIN_PARAMS))), optax.sgd(0.1, 0.9)
    _, state = sgd.update(params, sgd.init(params))
    momentum = carry_over(state, sgd, refactorize_params(params))[0].trace["conv"]
    assert optax.tree.norm(momentum["kernel"]) == 0
    np.testing.assert_array_equal(momentum["bias"][...], PLAIN_PARAMS["conv"]["bias"])
