"""Applies the bounds that a model declares for its updates in fine-tuning."""

import jax
import jax.numpy as jnp
import optax

from ovp_jax._utils.tree_paths import format_path, has_path_prefix
from ovp_jax.models.network import UpdateLimits

MIN_NORM = 1e-3  # lets a parameter that is zero change


def limit_updates(
    limits: UpdateLimits, optimizer: str, head: tuple[str, ...]
) -> optax.GradientTransformation:
    """Scales all updates, then clips those outside `head` relative to the norm of each filter or vector.

    This is adaptive gradient clipping (Brock et al., arXiv 2102.06171), applied to the update so that it
    holds for any optimizer and factorization. `optax.adaptive_grad_clip` misreads the axes of a factor.
    """

    def limit_update(path: tuple, update: jax.Array, parameter: jax.Array) -> jax.Array:
        update = update * limits.get_learning_rate_scale(optimizer)
        if has_path_prefix(format_path(path), head):
            return update
        max_norms = limits.max_relative_norm * jnp.maximum(_compute_filter_norms(parameter), MIN_NORM)
        return update * (max_norms / jnp.maximum(_compute_filter_norms(update), max_norms))

    return optax.stateless(lambda updates, params: jax.tree.map_with_path(limit_update, updates, params))


def _compute_filter_norms(array: jax.Array) -> jax.Array:
    axes = tuple(range(array.ndim - 1)) or None
    return jnp.sqrt(jnp.square(array).sum(axes, keepdims=True))
