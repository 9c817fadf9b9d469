"""The adapter of a user-defined model, which a class or function creates."""

import functools
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from flax.core.scope import in_filter
from jaxtyping import Array

from ovp_jax._utils.user_code import Factory, report_user_errors
from ovp_jax.errors import InputError
from ovp_jax.factors import collapse_params
from ovp_jax.factors.method import Shape
from ovp_jax.factors.selection import Where
from ovp_jax.models.adapters.base import Inputs, KernelPredicate, ModelAdapter, Variables
from ovp_jax.models.adapters.bindings import Binding, LinenBinding
from ovp_jax.models.adapters.signatures import call_factory
from ovp_jax.ops import call_with_fast_operations

REPLICA_AXIS_NAMES = ("batch", "data")  # the usual `axis_name` of BatchNorm in a model written for `pmap`


@dataclass(frozen=True)
class FactoryAdapter(ModelAdapter):
    """Adapts an unmodified Linen or NNX module. An exception in its code is raised as an `InputError`.

    Floating-point variables are stored as float32, and cast to the module's own dtype when it is applied.
    In training mode on a CPU, its convolutions, max pooling and BatchNorm are computed by `ovp_jax.ops`.

    Attributes:
      factory: the class or function that returns the module.
      class_count: the number of logits.
      input_shape: the height, width and channels of one input.
      dtype: the factory's `dtype` argument, or None to omit it.
      name: the model's name in error messages.
    """

    factory: Factory
    class_count: int
    input_shape: Shape
    dtype: Any = None
    name: str = field(default="factory", compare=False)

    @functools.cached_property
    def classifier_paths(self) -> tuple[str, ...]:
        """The variables whose shape depends on `class_count`, or else the last layer of that output size."""
        shapes = self._get_shapes_by_path()
        with suppress(InputError):
            other_shapes = replace(self, class_count=self.class_count + 1)._get_shapes_by_path()
            if paths := tuple(path for path, shape in shapes.items() if other_shapes.get(path) != shape):
                return paths
        outputs = [path for path, shape in shapes.items() if shape[-1:] == (self.class_count,)]
        return tuple(path.rpartition("/")[0] or path for path in outputs[-1:])

    def initialize_variables(self, key: Array) -> Variables:
        with self._report_errors():
            return _to_variables(_bind_module(self).initialize_arrays(_to_typed_key(key)))

    def apply(
        self,
        variables: Variables,
        inputs: Inputs,
        train: bool = False,
        *,
        rngs: Mapping[str, Array] | None = None,
        mutable: bool | str | Collection[str] = False,
    ) -> Any:
        stored_arrays = traverse_util.flatten_dict(collapse_params(variables), sep="/")
        with self._report_errors():
            binding = _bind_module(self)
            arrays = {path: jnp.asarray(stored_arrays[path], s.dtype) for path, s in binding.shapes.items()}
            key = _to_typed_key(rngs["dropout"]) if rngs else None
            run_module = functools.partial(binding.apply, arrays, inputs, train, key)
            logits, arrays = (
                call_with_fast_operations(_bind_replica_axes(run_module)) if train else run_module()
            )
        if inputs.shape[0] == 1 and getattr(logits, "shape", None) == (self.class_count,):
            logits = logits[None]  # `squeeze()` after global pooling also removes a batch axis of size 1
        if getattr(logits, "shape", None) != (expected_shape := (inputs.shape[0], self.class_count)):
            actual = f"shape {logits.shape}" if hasattr(logits, "shape") else f"a {type(logits).__name__}"
            raise InputError(
                f"The model {self.name} must return logits of shape (batch, num_classes) = {expected_shape}, "
                f"but returned {actual} for inputs of shape {inputs.shape}."
            )
        logits = logits.astype(jnp.float32)
        if mutable is False:
            return logits
        collections = _to_variables(arrays)
        return logits, {name: value for name, value in collections.items() if in_filter(mutable, name)}

    def select_convolutions(self, predicate: KernelPredicate) -> Where:
        with self._report_errors():
            selector = _bind_module(self).convolutions
        selected_shapes = {path: shape for path, shape in selector.shapes.items() if predicate(path, shape)}
        return replace(selector, shapes=selected_shapes)

    def get_variable_shapes(self) -> Variables:
        with self._report_errors():
            return jax.eval_shape(_to_variables, _bind_module(self).shapes)

    def _get_shapes_by_path(self) -> dict[str, Shape]:
        arrays = traverse_util.flatten_dict(self.get_variable_shapes())
        return {"/".join(keys[1:]): array.shape for keys, array in arrays.items()}

    def _report_errors(self) -> AbstractContextManager[None]:
        return report_user_errors(f"The model {self.name}, for images of shape {self.input_shape},")


@functools.lru_cache(maxsize=32)
def _bind_module(adapter: FactoryAdapter) -> Binding:
    """Returns the binding for the library of the module that `adapter.factory` returns."""
    options = {"num_classes": adapter.class_count, "in_channels": adapter.input_shape[-1]}
    create_module = functools.partial(
        call_factory, adapter.factory, options | ({"dtype": adapter.dtype} if adapter.dtype else {})
    )
    modules = []
    jax.eval_shape(lambda: modules.append(create_module(jax.random.key(0))))
    if isinstance(modules[0], nn.Module):
        return LinenBinding(modules[0], adapter.input_shape)

    from ovp_jax.models.adapters.nnx_binding import NnxBinding, nnx  # importing NNX is slow

    if isinstance(modules[0], nnx.Module):
        return NnxBinding(create_module)
    raise InputError(f"{adapter.name} must return a Linen or NNX module, got {type(modules[0]).__name__}.")


def _bind_replica_axes(function: Callable[[], Any]) -> Callable[[], Any]:
    """Binds each axis name with size 1, since `function` receives the global batch."""
    for name in REPLICA_AXIS_NAMES:
        function = jax.vmap(function, in_axes=None, out_axes=None, axis_name=name, axis_size=1)
    return function


def _to_typed_key(key: Array) -> Array:
    return jax.random.wrap_key_data(jax.random.key_data(jnp.asarray(key)))


def _to_variables(arrays: Mapping[str, Array]) -> Variables:
    def convert_array(array: Array) -> Array:
        array = jnp.asarray(array)
        is_floating = jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(jnp.float32 if is_floating else array.dtype)  # also removes a weak type

    return traverse_util.unflatten_dict({path: convert_array(arrays[path]) for path in arrays}, sep="/")
