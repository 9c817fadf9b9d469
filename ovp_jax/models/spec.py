"""The description of a network that a model file stores."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from ovp_jax._utils.user_code import Factory, import_factory, wrap_factory
from ovp_jax.errors import InputError
from ovp_jax.models import Network, build_model
from ovp_jax.models.adapters import FactoryAdapter, ModelAdapter, NetworkAdapter
from ovp_jax.models.adapters.signatures import get_parameters
from ovp_jax.models.definition import Definition, check_definition, trace_definition
from ovp_jax.models.preprocessing import Preprocessing


class ModelSpec(BaseModel):
    """The architecture, classes and preprocessing of a model.

    Attributes:
      model: the architecture, a key of `MODELS`; or a user-defined model's name, which is never imported.
      width: the multiplier of the channel counts.
      stem: one of `STEMS`; always "small" for a VGG.
      class_names: the class of each logit.
      preparation: the preprocessing of input images.
      definition: identifies the inference mode of a user-defined model; None for a built-in one.
      factory: the class or function that creates a user-defined model. It is not stored.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str
    width: float = Field(gt=0, le=8)
    stem: str = "small"
    class_names: tuple[str, ...] = Field(min_length=1)
    preparation: Preprocessing
    definition: Definition | None = None
    factory: Factory | None = Field(default=None, exclude=True, repr=False)

    @model_serializer(mode="wrap")
    def _omit_missing_definition(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Keeps the files of built-in models readable by release 0.3.1."""
        return {name: value for name, value in serialize(self).items() if value is not None}

    def build_network(self, **options: Any) -> Network:
        """Builds a built-in model.

        Args:
          **options: further options of `build_model`.

        Returns:
          The Linen module, without variables.

        Raises:
          InputError: if `model` is not built in, or an option is invalid.
        """
        if self.stem != "small":
            options["stem"] = self.stem
        return build_model(self.model, width=self.width, num_classes=len(self.class_names), **options)

    def create_adapter(self, precision: str = "float32", kernel_init: str = "uniform") -> ModelAdapter:
        """Creates the model's adapter.

        Args:
          precision: the name of the computation dtype.
          kernel_init: the initializer of a built-in model's convolutions.

        Returns:
          A `FactoryAdapter` if `factory` is set, and otherwise a `NetworkAdapter`.

        Raises:
          InputError: if `precision` is not float32, and the model's factory has no `dtype` parameter.
        """
        dtype, input_shape = getattr(jnp, precision), self.preparation.output_shape
        if self.factory is None:
            return NetworkAdapter(self.build_network(dtype=dtype, kernel_init=kernel_init), input_shape)
        if precision == "float32":
            dtype = None
        elif "dtype" not in get_parameters(self.factory):
            raise InputError(f"precision={precision!r} needs a dtype parameter, which {self.model} lacks.")
        return FactoryAdapter(self.factory, len(self.class_names), input_shape, dtype, self.model)

    def replace_factory(self, factory: Factory) -> Self:
        """Sets a user-defined model's factory, and traces its definition.

        Args:
          factory: the class or function that returns the module.

        Returns:
          A copy of this spec with `factory` and `definition` replaced.

        Raises:
          InputError: if `factory` is not a class or function, or its model is invalid or raises.
        """
        spec = self.model_copy(update={"factory": wrap_factory(factory)})
        definition = _trace_inference(spec.create_adapter(), spec.preparation.output_shape)
        return spec.model_copy(update={"definition": definition})

    def attach_factory(self, model: Factory | str | None, path: object) -> Self:
        """Adds the caller's code to a stored spec.

        Args:
          model: the factory, or a reference to it; None for a built-in model.
          path: the file that stores this spec, for error messages.

        Returns:
          The spec with `factory` set, or this spec for a built-in model.

        Raises:
          InputError: if `model` is missing, is given for a built-in model, or has another definition.
        """
        if self.definition is None:
            if model is not None and model != self.model:
                raise InputError(f"{path} contains the built-in model {self.model}, so omit model.")
            return self
        if model is None:
            raise InputError(
                f"{path} contains the weights of the user-defined model {self.model}, but not its code. "
                "Pass --model FILE.py:NAME to a command, or model=factory in Python."
            )
        spec = self.replace_factory(import_factory(model) if isinstance(model, str) else model)
        hint = "Supply the code that it was trained with."
        check_definition(self.definition, spec.definition, f"The model of {path}", hint)
        return spec


@functools.lru_cache(maxsize=32)
def _trace_inference(adapter: ModelAdapter, input_shape: tuple[int, ...]) -> Definition:
    inputs = jax.ShapeDtypeStruct((2, *input_shape), jnp.float32)
    return trace_definition(adapter.compute_logits, adapter.get_variable_shapes(), inputs)
