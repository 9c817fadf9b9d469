"""SGD with separate parameter groups for weights and biases, as in the paper."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from ovp_jax._utils.tree_paths import get_leaf_name
from ovp_jax.errors import InputError, format_suggestion
from ovp_jax.optim.weight_decay import add_decayed_kernels

WEIGHT_DECAY_TRANSFORMS: dict[str, Callable[[float], Any]] = {
    "factors": optax.add_decayed_weights,
    "product": add_decayed_kernels,
}


def grouped_sgd(
    learning_rate: optax.ScalarOrSchedule = 0.002,
    momentum: float = 0.9,
    weight_decay: float = 0.001,
    *,
    bias_learning_rate: optax.ScalarOrSchedule | None = None,
    bias_weight_decay: float = 0.0,
    nesterov: bool = False,
    decay_on: str = "factors",
) -> optax.GradientTransformation:
    """Creates SGD with momentum, with a separate learning rate and L2 weight decay for weights and biases.

    Biases are the leaves named `bias`. Every other leaf is a weight, including factors and BatchNorm scales.
    As in PyTorch, weight decay is added to the gradient before momentum:

        v <- momentum * v + gradient + weight_decay * p
        p <- p - learning_rate * v

    >>> params = {"kernel": 1.0, "bias": 1.0}
    >>> sgd = grouped_sgd(learning_rate=0.5, weight_decay=0.25)
    >>> updates, _ = sgd.update({"kernel": 0.0, "bias": 0.0}, sgd.init(params), params)
    >>> jax.tree.map(float, optax.apply_updates(params, updates))
    {'bias': 1.0, 'kernel': 0.875}

    Args:
      learning_rate: The learning rate or schedule of the weights.
      momentum: The momentum of both groups.
      weight_decay: The weight decay of the weights.
      bias_learning_rate: The learning rate or schedule of the biases. Defaults to `learning_rate`.
      bias_weight_decay: The weight decay of the biases.
      nesterov: Whether to use Nesterov momentum.
      decay_on: Applies weight decay to the "factors", as in the paper, or to their "product", as
        `add_decayed_kernels` does.

    Returns:
      An optax transformation.

    Raises:
      InputError: If `decay_on` is neither "factors" nor "product".
    """
    if decay_on not in WEIGHT_DECAY_TRANSFORMS:
        raise InputError(
            f"Unknown decay_on={decay_on!r}. {format_suggestion(decay_on, WEIGHT_DECAY_TRANSFORMS)}"
        )

    if bias_learning_rate is None:
        bias_learning_rate = learning_rate
    groups = {
        "weight": create_sgd_group(learning_rate, weight_decay, momentum, nesterov, decay_on),
        "bias": create_sgd_group(bias_learning_rate, bias_weight_decay, momentum, nesterov, decay_on),
    }
    return optax.partition(groups, lambda params: jax.tree.map_with_path(_get_group_label, params))


def create_sgd_group(
    learning_rate: optax.ScalarOrSchedule, weight_decay: float, momentum: float, nesterov: bool, decay_on: str
) -> optax.GradientTransformation:
    """Creates SGD for one parameter group. The arguments are those of `grouped_sgd`."""
    return optax.chain(
        WEIGHT_DECAY_TRANSFORMS[decay_on](weight_decay), optax.sgd(learning_rate, momentum, nesterov)
    )


def _get_group_label(path: tuple, leaf: Any) -> str:
    return "bias" if get_leaf_name(path) == "bias" else "weight"
