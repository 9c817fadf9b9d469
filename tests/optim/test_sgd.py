import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ovp_jax import factorize_params, grouped_sgd


def test_product_weight_decay_applies_penalty_gradient():
    kernel = np.full((1, 1, 2, 2), 1.5, np.float32)  # q is a unit-norm column and |r| is 3
    params = factorize_params({"kernel": kernel, "bias": 1.0, "scale": 1.0}, "tqrd")
    sgd = grouped_sgd(1e-3, weight_decay=0.5, decay_on="product")
    updates, _ = sgd.update(jax.tree.map(jnp.zeros_like, params), sgd.init(params), params)
    decay_multipliers = jax.tree.map(lambda update, value: -(update / value).mean() / 5e-4, updates, params)
    assert jax.tree.leaves(decay_multipliers) == pytest.approx([0, 9, 1, 1])  # bias, q, r, scale


@pytest.mark.parametrize("nesterov", [False, True])
def test_groups_use_separate_learning_rate_and_weight_decay(nesterov):
    kernel = jax.random.normal(jax.random.key(0), (3, 3, 4, 4))
    params = factorize_params({"bias_net": {"kernel": kernel, "bias": jnp.ones(4), "scale": jnp.ones(4)}})
    grads = jax.tree.map(jnp.cos, params)
    sgd = grouped_sgd(0.1, 0.8, 0.3, bias_learning_rate=0.2, bias_weight_decay=0.05, nesterov=nesterov)
    updated_params, state = params, sgd.init(params)
    for _ in range(3):
        updates, state = jax.jit(sgd.update)(grads, state, updated_params)
        updated_params = optax.apply_updates(updated_params, updates)

    for (path, value), actual in zip(
        jax.tree.leaves_with_path(params), jax.tree.leaves(updated_params), strict=True
    ):
        learning_rate, weight_decay = (0.2, 0.05) if path[-1].key == "bias" else (0.1, 0.3)
        value, grad, velocity = np.float64(value), np.cos(np.float64(value)), 0
        for _ in range(3):
            regularized_grad = grad + weight_decay * value
            velocity = 0.8 * velocity + regularized_grad
            value = value - learning_rate * (regularized_grad + 0.8 * velocity if nesterov else velocity)
        np.testing.assert_allclose(actual, value, atol=1e-5)
