"""A run's compiled functions, shared by runs that differ only in seed, learning rate or weight decay."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ovp_jax.config import Config
from ovp_jax.models.adapters import ModelAdapter
from ovp_jax.training import devices
from ovp_jax.training.execution import ExecutionPolicy
from ovp_jax.training.optimizer import make_optimizer
from ovp_jax.training.state import TrainState, create_initial_state, reparameterize_state
from ovp_jax.training.steps import Hyperparameters, make_train_steps
from ovp_jax.training.task import Task

RUNTIME_HYPERPARAMETERS = ("lr", "weight_decay")


def get_hyperparameters(config: Config) -> Hyperparameters:
    return {name: np.float32(getattr(config, name)) for name in RUNTIME_HYPERPARAMETERS}


class CompiledTrainer:
    """The functions that create and update a `TrainState` that is replicated over `mesh`.

    Attributes:
      initialize_variables: returns the model's random variables, with plain kernels.
      create_state: returns the initial state for such variables.
      get_state_shapes: returns the shapes and dtypes of the state in a given epoch.
      reparameterize: factorizes, refactorizes or collapses the parameters.
      train_steps: runs one training step for each batch of a stack.
    """

    def __init__(self, task: Task, mesh: Mesh) -> None:
        config, spec, steps_per_epoch = task.config, task.spec, task.steps_per_epoch
        adapter = spec.create_adapter(config.precision, config.init)

        def create_optimizer(hyperparameters: Hyperparameters) -> Any:
            settings = config.model_copy(update=hyperparameters)
            return make_optimizer(settings, steps_per_epoch, adapter, task.optimizer)

        # JAX compares these by identity, so every state gets the same ones.
        static_fields = {"apply_fn": adapter.apply, "tx": create_optimizer({})}

        def create_state(key: Array, initial_variables: Any, epoch: int = 1) -> TrainState:
            return create_initial_state(
                config, adapter, steps_per_epoch, key, initial_variables, epoch, task.optimizer
            ).replace(**static_fields)

        self.mesh = mesh
        self.initialize_variables = _get_initializer(adapter, mesh)
        self.create_state = _jit_initialization(create_state, mesh)
        self.get_state_shapes = lambda key, epoch: jax.eval_shape(lambda: create_state(key, None, epoch))
        self.reparameterize = jax.jit(
            lambda factored, state, key: reparameterize_state(config, adapter, factored, state, key),
            static_argnums=0,
            out_shardings=devices.get_replicated_sharding(mesh),
        )
        self.train_steps = make_train_steps(config, spec.preparation, task.class_counts, create_optimizer)

    @staticmethod
    def get_cache_key(task: Task) -> Hashable:
        """Returns a key that is equal for tasks that can share a `CompiledTrainer`."""
        return (
            task.config.model_copy(update=dict.fromkeys(("seed", *RUNTIME_HYPERPARAMETERS), 0)),
            task.spec,
            task.optimizer,
            task.steps_per_epoch,
        )


@functools.lru_cache(maxsize=16)
def _get_initializer(adapter: ModelAdapter, mesh: Mesh) -> jax.stages.Wrapped:
    """Returns a separate program from `create_state`, so that all of a study's methods share it."""
    return _jit_initialization(adapter.initialize_variables, mesh)


def _jit_initialization(function: Callable[..., Any], mesh: Mesh) -> jax.stages.Wrapped:
    options = ExecutionPolicy.from_mesh(mesh).initialization_compiler_options
    return jax.jit(function, out_shardings=devices.get_replicated_sharding(mesh), compiler_options=options)
