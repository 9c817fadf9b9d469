"""The training state, and its reparameterization."""

from typing import Any

import jax
import jax.numpy as jnp
from flax.training import train_state
from jaxtyping import Array

from ovp_jax.config import Config
from ovp_jax.factors import collapse_params
from ovp_jax.factors.kernel import get_method_name
from ovp_jax.factors.tree import get_nodes_by_path, map_kernels
from ovp_jax.models.adapters import ModelAdapter
from ovp_jax.optim import carry_over
from ovp_jax.training.kernel_selection import factorize_selected_kernels
from ovp_jax.training.optimizer import OptimizerFactory, make_optimizer


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, in which `params` contains the factors.

    Attributes:
      batch_stats: BatchNorm's running statistics; empty if the model has none.
      average: the exponential moving average (EMA) of the collapsed variables, or None.
      other_collections: a user-defined model's remaining variables by collection, or None.
    """

    batch_stats: Any
    average: Any = None
    other_collections: Any = None

    def get_collections(self) -> dict[str, Any]:
        """Returns the model's variables other than "params", by collection."""
        batch_stats = {"batch_stats": self.batch_stats} if self.batch_stats else {}
        return batch_stats | (self.other_collections or {})

    def replace_collections(self, variables: Any) -> "TrainState":
        """Replaces all collections other than "params".

        Args:
          variables: the model's variables, by collection.

        Returns:
          A copy of this state with those collections.
        """
        others = {name: value for name, value in variables.items() if name not in ("params", "batch_stats")}
        return self.replace(batch_stats=variables.get("batch_stats", {}), other_collections=others or None)

    def collapsed_variables(self) -> dict[str, Any]:
        """Returns the plain network's variables, or their EMA if enabled. They may alias this state."""
        return self.average or {"params": _collapse_factors(self.params), **self.get_collections()}


def _collapse_factors(params: Any) -> Any:
    """Collapses `params`. Only the factors are passed to `jit`, which would copy the other arrays."""
    collapsed = _collapse_params_jit(
        {path: node for path, node in get_nodes_by_path(params).items() if get_method_name(node)}
    )
    return map_kernels(collapsed.get, params)


_collapse_params_jit = jax.jit(collapse_params)


def create_initial_state(
    config: Config,
    adapter: ModelAdapter,
    steps_per_epoch: int,
    key: Array,
    initial_variables: Any = None,
    epoch: int = 1,
    optimizer: OptimizerFactory | None = None,
) -> TrainState:
    """Returns a state parameterized for `epoch`. Plain `initial_variables` replace random initialization."""
    variables = adapter.initialize_variables(key) if initial_variables is None else initial_variables
    params = variables["params"]
    if _has_factorized_params(config, epoch):
        params = factorize_selected_kernels(config, adapter, params, key)
    state = TrainState.create(
        apply_fn=adapter.apply,
        params=params,
        tx=make_optimizer(config, steps_per_epoch, adapter, optimizer),
        batch_stats={},
        average=jax.tree.map(jnp.copy, variables) if config.average else None,
    )
    return state.replace_collections(variables).replace(step=jnp.zeros((), jnp.int32))


def needs_reparameterization(config: Config, epoch: int) -> bool:
    """Returns whether the parameters are factorized, refactorized or collapsed at the start of `epoch`."""
    was_factorized, is_factorized = (
        _has_factorized_params(config, max(1, epoch - 1)),
        _has_factorized_params(config, epoch),
    )
    factorized_epoch_count, interval = epoch - 1 - config.factorize_after, config.refactorize_every
    return was_factorized != is_factorized or bool(
        is_factorized and interval and factorized_epoch_count and factorized_epoch_count % interval == 0
    )


def reparameterize_state(
    config: Config, adapter: ModelAdapter, factored: bool, state: TrainState, key: Array
) -> TrainState:
    """Returns an equivalent state with new factors if `factored`, and otherwise with plain kernels."""
    params = collapse_params(state.params)
    if factored:
        key = jax.random.fold_in(key, state.step)
        params = factorize_selected_kernels(config, adapter, params, key)
    return state.replace(params=params, opt_state=carry_over(state.opt_state, state.tx, params))


def _has_factorized_params(config: Config, epoch: int) -> bool:
    return config.is_factored(epoch) and not config.keep_step
