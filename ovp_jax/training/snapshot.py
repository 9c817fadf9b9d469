"""A run at an epoch boundary: what the loop starts from, and what it passes to its callbacks."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ovp_jax.config import Config
from ovp_jax.training.state import TrainState

EpochMetrics = dict[str, Any]
History = list[EpochMetrics]


@dataclass(frozen=True)
class Snapshot:
    """A run after `len(history)` epochs.

    Attributes:
      state: the training state. The next epoch donates it, so keep only a copy from `copy_arrays`.
      history: the metrics of each finished epoch, including those of earlier launches.
      best_variables: the collapsed variables of the epoch that `select_saved_epoch` returns, or None.
    """

    state: TrainState
    history: History
    best_variables: Any = None


@jax.jit
def copy_arrays(tree: Any) -> Any:
    """Returns a copy of `tree` on the same device, which stays valid after `tree` is donated."""
    return jax.tree.map(jnp.copy, tree)


def get_best_epoch(history: History, key: str) -> EpochMetrics:
    """Returns the metrics of the first epoch at which `key` is highest."""
    return max(history, key=lambda epoch_metrics: epoch_metrics[key])


def select_saved_epoch(history: History, config: Config) -> EpochMetrics:
    """Returns the metrics of the best epoch on validation, by the accuracy that the loss optimizes."""
    key = "validation_balanced_accuracy" if config.logit_adjustment else "validation_accuracy"
    return get_best_epoch(history, key)
