"""The adapter of the built-in networks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from ovp_jax.factors import collapse_params
from ovp_jax.factors.method import Shape
from ovp_jax.factors.selection import Where
from ovp_jax.models.adapters.base import Inputs, KernelPredicate, ModelAdapter, Variables
from ovp_jax.models.network import Network, UpdateLimits


@dataclass(frozen=True)
class NetworkAdapter(ModelAdapter):
    """Adapts a `Network`, which declares its classifier and its stages.

    Attributes:
      network: the plain network.
      input_shape: the height, width and channels of one input.
    """

    network: Network
    input_shape: Shape

    @property
    def classifier_paths(self) -> tuple[str, ...]:
        return (self.network.classifier_path,)

    @property
    def head_paths(self) -> tuple[str, ...]:
        return (*self.network.hidden_head_paths, *self.classifier_paths)

    @property
    def stage_patterns(self) -> Mapping[str, str]:
        return self.network.stage_patterns

    @property
    def fine_tuning_limits(self) -> UpdateLimits | None:
        return self.network.fine_tuning_limits

    def initialize_variables(self, key: Array) -> Variables:
        return dict(self.network.init(key, jnp.zeros((1, *self.input_shape))))

    def apply(self, variables: Variables, inputs: Inputs, train: bool = False, **options: Any) -> Any:
        return self.network.apply(collapse_params(variables), inputs, train, **options)

    def select_convolutions(self, predicate: KernelPredicate) -> Where:
        return lambda path, kernel: predicate(path, kernel.shape)  # only convolutions have rank 3 or more
