"""The exponential moving average (EMA) of weights.

It averages collapsed kernels, because the product of averaged factors is not the average of their products.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ovp_jax.factors import collapse_params
from ovp_jax.factors.kernel import promote_to_float32


def update_average(average: Any, params: Any, decay: float, count: ArrayLike) -> Any:
    """Updates the bias-corrected exponential moving average of `collapse_params(params)`.

    >>> average = update_average({"bias": 0.0}, {"bias": 4.0}, decay=0.5, count=1)
    >>> float(update_average(average, {"bias": 1.0}, decay=0.5, count=2)["bias"])
    2.0

    Args:
      average: The previous result. On the first call, any collapsed tree, which gets zero weight.
      params: A plain or factorized tree. Pass all variables to also average the BatchNorm statistics.
      decay: The EMA decay, less than 1: the weight of each tree relative to the next.
      count: The number of trees averaged, including this one, so 1 on the first call.

    Returns:
      The new average, a collapsed tree in float32 or wider.
    """
    weight = (1 - decay) / (1 - decay**count)

    def update_leaf(average_leaf: Any, new_leaf: Any) -> Any:
        if not jnp.issubdtype(jnp.asarray(new_leaf).dtype, jnp.inexact):  # a random key or a counter
            return new_leaf
        return optax.incremental_update(promote_to_float32(jnp.asarray(new_leaf)), average_leaf, weight)

    return jax.tree.map(update_leaf, average, collapse_params(params))
