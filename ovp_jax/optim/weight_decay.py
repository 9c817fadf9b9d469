"""Weight decay on the product of the factors: the Frobenius decay of Khodak et al. (arXiv 2105.01029)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ovp_jax.factors import collapse_params


def add_decayed_kernels(weight_decay: float, mask: Any = None) -> optax.GradientTransformation:
    """Adds the gradient of the penalty `weight_decay / 2 * ‖collapse_params(params)‖²` to the updates.

    For a leaf that is not a factor, this equals `optax.add_decayed_weights`.

    Args:
      weight_decay: The weight decay coefficient.
      mask: Selects the leaves that receive the penalty's gradient, as in `optax.add_decayed_weights`.

    Returns:
      An optax transformation, whose `update` raises `ValueError` if `params` is None.
    """
    decay_transform = optax.add_decayed_weights(weight_decay, mask)

    def update(updates: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        if params is None:
            raise ValueError("Weight decay requires params, got None. Call update(grads, state, params).")
        collapsed, compute_vjp = jax.vjp(collapse_params, params)
        (gradient,) = _conjugate_tree(
            compute_vjp(_conjugate_tree(collapsed))
        )  # optax expects conjugated gradients
        return decay_transform.update(updates, state, gradient)

    return optax.GradientTransformation(decay_transform.init, update)


def _conjugate_tree(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.conj() if jnp.iscomplexobj(leaf) else leaf, tree)
