"""Tests that `factorize_optimizer` is compatible with optax transformations and utilities."""

import chex
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ovp_jax import add_decayed_kernels, collapse_params, factorize_optimizer, factorize_params, factors_of
from ovp_jax.errors import InputError

KERNEL, LOADED_KERNEL, GRADIENT = np.random.default_rng(0).normal(size=(3, 3, 2, 5, 7)).astype(np.float32)
PARAMS, GRADS = {"kernel": KERNEL}, {"kernel": GRADIENT}


def apply_steps(optimizer, params, state, gradients):
    update = jax.jit(optimizer.update)
    for grads in gradients:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def compute_relative_drift(params, state):
    product = collapse_params(factors_of(state))["kernel"]
    return np.linalg.norm(product - params["kernel"]) / np.linalg.norm(params["kernel"])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_optimizer_recovers_from_non_finite_gradient(value):
    optimizer = optax.chain(factorize_optimizer(optax.sgd(0.1)), optax.zero_nans(), optax.clip(1))
    gradient = GRADIENT.copy()
    gradient[0, 0, 0, 0] = value
    params, state = apply_steps(optimizer, PARAMS, optimizer.init(PARAMS), [{"kernel": gradient}])
    np.testing.assert_allclose(
        params["kernel"], KERNEL - np.nan_to_num(0.1 * gradient).clip(-1, 1), atol=1e-6
    )
    chex.assert_tree_all_finite(factors_of(state))
    next_params, state = apply_steps(optimizer, params, state, [GRADS])
    update_norm = np.linalg.norm(next_params["kernel"] - params["kernel"])
    assert update_norm == pytest.approx(0.1 * np.linalg.norm(GRADIENT), rel=0.1)
    assert compute_relative_drift(next_params, state) < 1e-5


@pytest.mark.parametrize(
    "initial_kernel",
    [KERNEL, np.nan * KERNEL, jax.ShapeDtypeStruct(KERNEL.shape, KERNEL.dtype)],
    ids=["random", "non_finite", "abstract"],
)
def test_factors_synchronize_with_weights_loaded_after_init(initial_kernel):
    optimizer, loaded = factorize_optimizer(optax.sgd(0.1)), {"kernel": LOADED_KERNEL}
    chex.assert_trees_all_close(
        apply_steps(optimizer, loaded, optimizer.init({"kernel": initial_kernel}), [GRADS]),
        apply_steps(optimizer, loaded, optimizer.init(loaded), [GRADS]),
        atol=1e-5,
    )


def test_only_changed_kernel_is_decomposed_again():
    optimizer = factorize_optimizer(optax.sgd(0.1))
    params, grads = {"a": PARAMS, "b": PARAMS}, {"a": GRADS, "b": GRADS}
    params, state = apply_steps(optimizer, params, optimizer.init(params), [grads])
    _, unchanged_state = apply_steps(optimizer, params, state, [grads])
    _, changed_state = apply_steps(optimizer, params | {"a": {"kernel": LOADED_KERNEL}}, state, [grads])
    chex.assert_trees_all_equal(
        factors_of(changed_state)["b/kernel"], factors_of(unchanged_state)["b/kernel"]
    )


def test_factors_synchronize_under_schedule_free():
    optimizer = optax.contrib.schedule_free(factorize_optimizer(optax.sgd(0.01)), 0.01)
    params, state = apply_steps(optimizer, PARAMS, optimizer.init(PARAMS), [GRADS] * 100)
    assert compute_relative_drift(params, state) < 0.02


def test_learning_rate_later_in_chain_gives_same_update():
    inner_scaling = factorize_optimizer(optax.adam(0.01))
    outer_scaling = optax.chain(
        factorize_optimizer(optax.scale_by_adam()), optax.scale_by_learning_rate(0.01)
    )
    expected, actual = (
        apply_steps(optimizer, PARAMS, optimizer.init(PARAMS), [GRADS] * 3)[0]
        for optimizer in (inner_scaling, outer_scaling)
    )
    chex.assert_trees_all_close(actual, expected, atol=0.003)


def test_eval_shape_gives_state_of_init_and_update():
    optimizer = factorize_optimizer(optax.adam(0.1), every=2)
    abstract_state = jax.eval_shape(optimizer.init, PARAMS)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        abstract_state,
        optimizer.init(PARAMS),
        jax.eval_shape(optimizer.update, GRADS, abstract_state, PARAMS)[1],
    )


def test_hyperparams_of_wrapped_chain_are_accessible():
    optimizer = factorize_optimizer(optax.chain(optax.clip(1), optax.inject_hyperparams(optax.sgd)(0.5)))
    state = optax.tree.set(optimizer.init(PARAMS), learning_rate=jnp.float32(0.25))
    assert state[1].hyperparams["learning_rate"] == optax.tree.get(state, "learning_rate") == 0.25
    state[1].hyperparams["learning_rate"] = jnp.float32(0)
    assert not optimizer.update(GRADS, state, PARAMS)[0]["kernel"].any()
    with pytest.raises(AttributeError, match=r"'hyperparams'.*optax\.tree\.get.*optax\.tree\.set"):
        state._replace(hyperparams={})
    with pytest.raises(InputError, match=r"optax\.tree\.set"):
        optimizer.update(GRADS, (state[0], state[1]._replace(hyperparams={})), PARAMS)


def test_replace_forwards_to_inner_state():
    optimizer = factorize_optimizer(optax.inject_hyperparams(optax.sgd)(0.5))
    state = optimizer.init(PARAMS)._replace(hyperparams={"learning_rate": jnp.float32(0)})
    assert not optimizer.update(GRADS, state, PARAMS)[0]["kernel"].any()


def test_serialized_state_keeps_released_keys():
    state = factorize_optimizer(optax.sgd(0.1, 0.9)).init(PARAMS)
    assert list(flax.serialization.to_state_dict(state)) == ["inner", "steps", "factored"]
    chex.assert_trees_all_equal(
        flax.serialization.from_bytes(state, flax.serialization.to_bytes(state)), state
    )


def test_complex_update_is_equivariant_to_phase():
    optimizer = factorize_optimizer(optax.sgd(0.01))

    def compute_update(phase):
        params = {"kernel": phase * KERNEL}
        return optimizer.update({"kernel": phase * GRADIENT}, optimizer.init(params), params)[0]["kernel"]

    phases = np.exp(1j * np.arange(6, dtype=np.float32)).reshape(3, 2, 1, 1)
    np.testing.assert_allclose(compute_update(phases), phases * compute_update(1), atol=1e-5)


def test_complex_kernel_decays_as_real_kernel():
    def compute_decayed_kernel(kernel):
        params, decay = factorize_params({"kernel": kernel}), add_decayed_kernels(-0.1)
        return collapse_params(decay.update(params, decay.init(params), params)[0])["kernel"]

    phases = np.exp(1j * np.arange(6, dtype=np.float32)).reshape(3, 2, 1, 1)
    actual = compute_decayed_kernel(phases * KERNEL)
    np.testing.assert_allclose(actual, phases * compute_decayed_kernel(KERNEL), atol=1e-5)


def test_count_is_forwarded_to_inner_state():
    optimizer = factorize_optimizer(optax.inject_hyperparams(optax.sgd)(0.5))
    assert apply_steps(optimizer, PARAMS, optimizer.init(PARAMS), [GRADS] * 2)[1].count == 2


def test_zero_update_computes_no_nan():
    optimizer = factorize_optimizer(optax.sgd(0.0))
    state = optimizer.init(PARAMS)
    with jax.debug_nans(True), jax.disable_jit():
        assert not optimizer.update(GRADS, state, PARAMS)[0]["kernel"].any()
