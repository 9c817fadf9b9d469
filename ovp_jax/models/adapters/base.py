"""The interface that built-in and user-defined models share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from jaxtyping import Array, Float

from ovp_jax.factors.method import Shape
from ovp_jax.factors.selection import Where
from ovp_jax.models.network import UpdateLimits

Variables = dict[str, Any]
Inputs = Float[Array, "n h w c"]
KernelPredicate = Callable[[str, Shape], Any]


class ModelAdapter(ABC):
    """Pure functions of a classifier's variables. Adapters of equal models are equal, and are hashable.

    Variables are nested dicts of arrays with string keys, by collection: "params", "batch_stats" if the model
    has BatchNorm, and any others.
    """

    @property
    @abstractmethod
    def classifier_paths(self) -> tuple[str, ...]:
        """The paths, without the collection, of the layers or variables that output the logits."""

    @property
    def head_paths(self) -> tuple[str, ...]:
        """The paths of `classifier_paths` and of any hidden layers of the head."""
        return self.classifier_paths

    @property
    def stage_patterns(self) -> Mapping[str, str]:
        """A regex for the parameter paths of each stage, by the stage's name. Empty if there are none."""
        return {}

    @property
    def fine_tuning_limits(self) -> UpdateLimits | None:
        """The bounds that the model needs on its updates in fine-tuning, if any."""
        return None

    @abstractmethod
    def initialize_variables(self, key: Array) -> Variables:
        """Initializes the model.

        Args:
          key: the random key.

        Returns:
          The variables, with plain kernels.
        """

    @abstractmethod
    def apply(
        self,
        variables: Variables,
        inputs: Inputs,
        train: bool = False,
        *,
        rngs: Mapping[str, Array] | None = None,
        mutable: bool | str | Collection[str] = False,
    ) -> Any:
        """Collapses any factors and runs the model, with the conventions of `flax.linen.Module.apply`.

        Args:
          variables: the plain or factorized variables.
          inputs: standardized images.
          train: whether to run in training mode.
          rngs: in training mode, a "dropout" key, from which all of the model's random streams are derived.
          mutable: the collections to return.

        Returns:
          The float32 logits and, unless `mutable` is False, the updated collections.
        """

    @abstractmethod
    def select_convolutions(self, predicate: KernelPredicate) -> Where:
        """Selects among the model's convolution kernels.

        Args:
          predicate: maps a kernel's path and shape to whether it is selected.

        Returns:
          A value to pass as `where` to `factorize_params`.
        """

    def compute_logits(self, variables: Variables, inputs: Inputs) -> Float[Array, "n classes"]:
        """Runs the model in inference mode.

        Args:
          variables: the plain or factorized variables.
          inputs: standardized images.

        Returns:
          The float32 logits.
        """
        return self.apply(variables, inputs)

    def get_variable_shapes(self) -> Variables:
        """Returns the shape and dtype of each variable, without computing any."""
        return jax.eval_shape(lambda: self.initialize_variables(jax.random.key(0)))
