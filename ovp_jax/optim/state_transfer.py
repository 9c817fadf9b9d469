"""Transfers optimizer state when kernels are factorized, refactorized or collapsed during training."""

import re
from typing import Any

import jax
import optax

from ovp_jax._utils.tree_paths import format_path
from ovp_jax.factors.kernel import METHOD_TAG_PREFIX


def carry_over(state: optax.OptState, optimizer: optax.GradientTransformation, params: Any) -> optax.OptState:
    """Creates the optimizer state for reparameterized `params`, keeping what is still valid in `state`.

    The momentum of a kernel that is or was factorized is reset, because it refers to the old parameters.
    Other parameters keep their momentum, and schedules continue. All of Adam's moments are reset: they share
    one bias correction, so resetting only some would increase those parameters' update norms.

    Args:
      state: The optimizer state before the reparameterization.
      optimizer: The optax optimizer that `state` belongs to.
      params: The parameters after the reparameterization.

    Returns:
      A state with the structure of `optimizer.init(params)`.
    """
    old_nodes = dict(jax.tree.leaves_with_path(state, is_leaf=_is_adam_state))

    def select_node(path: tuple, initial_node: Any) -> Any:
        is_factor = re.search(
            f"kernel/(value/)?{METHOD_TAG_PREFIX}", format_path(path)
        )  # an NNX variable adds "value"
        return (
            initial_node if is_factor or _is_adam_state(initial_node) else old_nodes.get(path, initial_node)
        )

    return jax.tree.map_with_path(select_node, optimizer.init(params), is_leaf=_is_adam_state)


def _is_adam_state(node: Any) -> bool:
    return {"count", "nu"} <= set(getattr(node, "_fields", ()))
