"""Tests that `factorize_optimizer` changes each update's direction and preserves its norm."""

import chex
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from ovp_jax import collapse_params, factorize_optimizer, factorize_params, factors_of
from ovp_jax.factors import METHODS

RANDOM = np.random.default_rng(0)
KERNEL, GRADIENT = RANDOM.normal(size=(2, 3, 2, 5, 7)).astype(np.float32)


def run_steps(optimizer, step_count, params=None):
    params = params or {"kernel": KERNEL, "bias": np.ones(7, np.float32)}
    grads = jax.tree.map(lambda leaf: np.resize(GRADIENT, leaf.shape).astype(leaf.dtype), params)
    state, update, steps = optimizer.init(params), jax.jit(optimizer.update), []
    for _ in range(step_count):
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        steps.append((updates, params, factors_of(state)))
    return steps


def test_factor_update_matches_gradient_descent():
    q, r = np.linalg.qr(np.float64(KERNEL).reshape(6, 35).T)
    g = np.float64(GRADIENT).reshape(6, 35).T
    step_size = 0.1 * np.linalg.norm(g) / np.linalg.norm(g @ r.T @ r + q @ q.T @ g)
    expected = (q - step_size * g @ r.T) @ (r - step_size * q.T @ g)
    ((_, params, _),) = run_steps(factorize_optimizer(optax.sgd(0.1)), 1)
    np.testing.assert_allclose(params["kernel"], expected.T.reshape(KERNEL.shape), atol=1e-5)


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if method.steers])
def test_update_preserves_norm_and_kernel_equals_factor_product(method):
    adam = optax.adam(0.01)
    for (plain_updates, _, _), (updates, params, factorized) in zip(
        run_steps(adam, 3), run_steps(factorize_optimizer(adam, method), 3), strict=True
    ):
        assert np.linalg.norm(updates["kernel"]) == pytest.approx(
            np.linalg.norm(plain_updates["kernel"]), rel=0.02
        )
        assert not np.allclose(updates["kernel"], plain_updates["kernel"], atol=1e-4)
        np.testing.assert_array_equal(updates["bias"], plain_updates["bias"])
        np.testing.assert_allclose(collapse_params(factorized)["kernel"], params["kernel"], atol=1e-5)


def test_wide_zero_kernel_has_bounded_update_norm():
    params = {"kernel": np.zeros((3, 3, 128, 128), np.float32)}
    for updates, _, _ in run_steps(factorize_optimizer(optax.adam(0.01)), 5, params):
        assert 0 < np.linalg.norm(updates["kernel"]) <= 1.101 * 0.01 * params["kernel"].size ** 0.5


@pytest.mark.parametrize("method", ["tqrd", "rsvd", "lu", "spectral"])
def test_zero_kernel_first_update_matches_plain_update(method):
    ((updates, _, _),) = run_steps(
        factorize_optimizer(optax.sgd(1), method), 1, {"kernel": 0 * KERNEL[:, :, :4]}
    )
    np.testing.assert_allclose(updates["kernel"], -np.resize(GRADIENT, (3, 2, 4, 7)), atol=1e-4)


def test_pruned_entries_are_unchanged():
    prune = optax.stateless(lambda updates, _: updates | {"kernel": updates["kernel"] * (KERNEL > 0)})
    *_, (_, params, _) = run_steps(factorize_optimizer(optax.chain(optax.adam(0.1), prune)), 2)
    np.testing.assert_array_equal(params["kernel"] != KERNEL, KERNEL > 0)


def test_inner_state_is_accessible():
    params, adam = {"kernel": KERNEL}, factorize_optimizer(optax.inject_hyperparams(optax.adam)(0.5))
    state = adam.init(params)
    state.hyperparams["learning_rate"] = jnp.float32(0)
    assert not adam.update(params, state, params)[0]["kernel"].any()
    adam = factorize_optimizer(optax.adam(0.5))
    assert optax.tree.map_params(adam, lambda _: 7, adam.init(params)).inner[0].mu == {"kernel": 7}


def test_method_none_matches_plain_optimizer():
    ((updates, _, factorized),) = run_steps(factorize_optimizer(optax.sgd(1), "none"), 1)
    np.testing.assert_array_equal(updates["kernel"], -GRADIENT)
    assert not factorized


def test_frozen_kernel_is_unchanged():
    ((_, params, _),) = run_steps(factorize_optimizer(optax.set_to_zero()), 1)
    np.testing.assert_array_equal(params["kernel"], KERNEL)


def test_update_supports_frozen_dict_partitioned_and_bfloat16_params():
    kernel = nn.Partitioned(jnp.bfloat16(KERNEL), (None, None, "in", "out"))
    params = flax.core.freeze({"layer": {"kernel": kernel}})
    *_, (updates, _, factorized) = run_steps(factorize_optimizer(optax.sgd(0.1), every=1), 2, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    assert factorized["layer/kernel"]["ovp_tqrd"]["q"].names == (None, "in", "out")
    chex.assert_type(jax.tree.leaves(factorized), jnp.float32)


def test_start_every_and_stop_schedule_factorization():
    steps = run_steps(factorize_optimizer(optax.sgd(0.1), start=1, every=2, stop=4), 5)
    is_plain_step = [np.allclose(updates["kernel"], -0.1 * GRADIENT) for updates, _, _ in steps]
    assert is_plain_step == [True, False, False, False, True]
    for step, is_refactorized in [(1, True), (2, False), (3, True)]:
        ((_, restarted_params, _),) = run_steps(factorize_optimizer(optax.sgd(0.1)), 1, steps[step - 1][1])
        assert np.allclose(steps[step][1]["kernel"], restarted_params["kernel"], atol=1e-5) == is_refactorized


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="Remove the call to factorize_params"):
        factorize_optimizer(optax.sgd(0.1)).init(factorize_params({"kernel": KERNEL}))
    with pytest.raises(ValueError, match="line search"):
        factorize_optimizer(optax.lbfgs()).update({}, None, {}, value_fn=sum)
    with pytest.raises(ValueError, match="start < stop"):
        factorize_optimizer(optax.sgd(0.1), start=5, stop=5)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.01, 0.9), optax.adam(1e-3)], ids=["sgd", "adam"])
def test_wide_model_without_batch_norm_trains_at_plain_learning_rate(optimizer):
    make_conv = lambda size: nn.Conv(512, size, padding="VALID")  # noqa: E731
    model = nn.Sequential(
        [make_conv((3, 3)), nn.relu, make_conv((1, 1)), nn.relu, make_conv((3, 1)), nn.relu, nn.Dense(4)]
    )
    random = np.random.default_rng(0)
    x, y = (random.normal(size=shape).astype(np.float32) for shape in [(16, 5, 3, 8), (16, 1, 1, 4)])
    initial_params = jax.jit(model.init)(jax.random.key(0), x)

    def compute_losses(params, optimizer):
        @jax.jit
        def apply_step(params, state):
            def compute_loss(params):
                return jnp.square(model.apply(collapse_params(params), x) - y).mean()

            loss, grads = jax.value_and_grad(compute_loss)(params)
            updates, state = optimizer.update(grads, state, params)
            return loss, (optax.apply_updates(params, updates), state)

        carry, losses = (params, optimizer.init(params)), []
        for _ in range(30):
            loss, carry = apply_step(*carry)
            losses.append(float(loss))
        return np.nan_to_num(losses, nan=np.inf)

    plain_losses = compute_losses(initial_params, optimizer)
    assert plain_losses[-1] < plain_losses[0] / 5
    for factorized_losses in (
        compute_losses(initial_params, factorize_optimizer(optimizer)),
        compute_losses(factorize_params(initial_params), optimizer),
    ):
        assert factorized_losses[-1] < 2 * plain_losses[-1]
        assert factorized_losses.max() < 1.5 * plain_losses.max()
    assert compute_losses(factorize_params(initial_params, "tqrd"), optimizer).max() > 10 * plain_losses.max()
