"""Presents a module as pure functions of a flat dict of arrays, and implements that for Linen."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import meta
from flax.errors import ModifyScopeVariableError
from jaxtyping import Array

from ovp_jax._utils.tree_paths import format_path
from ovp_jax.errors import InputError
from ovp_jax.factors import collapse_params, find_convolutions
from ovp_jax.factors.convolutions import ConvolutionSelector
from ovp_jax.factors.method import Shape
from ovp_jax.models.adapters.signatures import get_call_arguments, get_mode_flags, get_parameters

Arrays = dict[str, Any]  # by a path that starts with the collection, such as "params/stem/kernel"


class Binding(Protocol):
    """The part of `FactoryAdapter` that depends on the module's library."""

    shapes: Arrays

    @property
    def convolutions(self) -> ConvolutionSelector: ...

    def initialize_arrays(self, key: Array) -> Arrays:
        """Returns the initial arrays, with plain kernels."""

    def apply(self, arrays: Arrays, inputs: Array, train: bool, key: Array | None) -> tuple[Any, Arrays]:
        """Returns the module's output and the updated arrays."""


class LinenBinding:
    """Binds a Linen module. Partitioning boxes are removed, since training replicates every array."""

    def __init__(self, module: nn.Module, input_shape: Shape) -> None:
        self._module, self._input_shape = module, input_shape
        self._template = jax.eval_shape(lambda: self._initialize_variables(jax.random.key(0)))
        self.shapes = flatten_arrays(self._template)

    @functools.cached_property
    def convolutions(self) -> ConvolutionSelector:
        module, args, kwargs = self._prepare_call(jnp.zeros((1, *self._input_shape)), True, jax.random.key(0))
        return find_convolutions(module, *args, **kwargs)

    def initialize_arrays(self, key: Array) -> Arrays:
        return flatten_arrays(self._initialize_variables(key))

    def apply(self, arrays: Arrays, inputs: Array, train: bool, key: Array | None) -> tuple[Any, Arrays]:
        variables = jax.tree.map_with_path(lambda path, _: arrays[format_path(path)], self._template)
        rngs = None
        if key is not None:  # Linen derives a stream that has no key from that of "params"
            key, dropout_key, default_key = jax.random.split(key, 3)
            rngs = {"dropout": dropout_key, "params": default_key}
        module, args, kwargs = self._prepare_call(inputs, train, key)
        read_only = ("params",) if train else ("params", "batch_stats")
        mutable = [name for name in variables if name not in read_only]
        try:
            output, updated = module.apply(variables, *args, rngs=rngs, mutable=mutable, **kwargs)
        except ModifyScopeVariableError as error:
            if train:
                raise
            raise InputError(
                f"{type(module).__name__} updates its batch_stats in inference mode, so a prediction would "
                "depend on the other images in the batch. Select BatchNorm's mode with a parameter of "
                f"__call__ named one of {', '.join(get_mode_flags(train))}."
            ) from error
        updated_arrays = flatten_arrays(updated)  # includes any values that `sow` has appended
        return output, {path: updated_arrays.get(path, array) for path, array in arrays.items()}

    def _initialize_variables(self, key: Array) -> Any:
        # In training mode, since some layers, such as auxiliary heads, may exist only then.
        random_key = jax.random.fold_in(key, 1)
        module, args, kwargs = self._prepare_call(jnp.zeros((1, *self._input_shape)), True, random_key)
        variables = module.init({"params": key, "dropout": random_key}, *args, **kwargs)
        return meta.unbox(collapse_params(variables))

    def _prepare_call(self, inputs: Array, train: bool, key: Array | None) -> tuple[nn.Module, tuple, Any]:
        """Returns the module with any mode attribute set, and the arguments of its `__call__`."""
        return clone_linen_module(self._module, train), *get_call_arguments(self._module, inputs, train, key)


def clone_linen_module(module: nn.Module, train: bool) -> nn.Module:
    """Returns a copy of `module` whose mode attributes, such as `deterministic`, are set for `train`."""
    fields = {field.name for field in dataclasses.fields(module)}
    # `nn.merge_param` rejects a flag that is given both as an attribute and as an argument.
    fields -= {name for name in get_parameters(module.__call__) if getattr(module, name, 0) is None}
    attributes: Any = {name: value for name, value in get_mode_flags(train).items() if name in fields}
    return module.clone(**attributes)


def flatten_arrays(tree: Any) -> Arrays:
    return {format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
