"""Presents an NNX module as pure functions of a flat dict of arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from ovp_jax._utils.tree_paths import format_path
from ovp_jax.factors import collapse_params, find_convolutions
from ovp_jax.factors.convolutions import ConvolutionSelector
from ovp_jax.models.adapters.bindings import Arrays, flatten_arrays
from ovp_jax.models.adapters.signatures import get_call_arguments, get_mode_flags

# The first filter that matches a variable determines its collection.
_COLLECTION_FILTERS: dict[str, Any] = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "state": ...}


class NnxBinding:
    """Binds the NNX module that `create_module(key)` returns.

    Its random streams are not stored. Each call seeds them from its key, so resuming reproduces them.
    """

    def __init__(self, create_module: Callable[[Array], nnx.Module]) -> None:
        self._create_module = create_module

        def split_module() -> tuple[Any, ...]:
            self._graph_definition, *states = _split_module(self._create_plain_module(jax.random.key(0)))
            return tuple(states)

        self._rng_template, self._templates = jax.eval_shape(split_module)
        self.shapes = flatten_arrays(self._templates)

    @functools.cached_property
    def convolutions(self) -> ConvolutionSelector:
        return find_convolutions(
            nnx.merge(self._graph_definition, self._rng_template, *self._templates.values())
        )

    def initialize_arrays(self, key: Array) -> Arrays:
        return flatten_arrays(_split_module(self._create_plain_module(key))[-1])

    def apply(self, arrays: Arrays, inputs: Array, train: bool, key: Array | None) -> tuple[Any, Arrays]:
        states = jax.tree.map_with_path(lambda path, _: arrays[format_path(path)], self._templates)
        call_key, state_key = (None, None) if key is None else jax.random.split(key)
        module = nnx.merge(self._graph_definition, self._create_rng_state(state_key), *states.values())
        set_nnx_mode(module, train)
        args, kwargs = get_call_arguments(module, inputs, train, call_key)
        output = module(*args, **kwargs)
        updated_arrays = flatten_arrays(_split_module(module)[-1])  # includes any values of `sow`
        return output, {path: updated_arrays.get(path, array) for path, array in arrays.items()}

    def _create_plain_module(self, key: Array) -> nnx.Module:
        module = self._create_module(key)
        collapsed = collapse_params(module)
        # Mapping over a module duplicates its shared submodules, so keep the original if it has no factors.
        return module if len(jax.tree.leaves(collapsed)) == len(jax.tree.leaves(module)) else collapsed

    def _create_rng_state(self, key: Array | None) -> Any:
        """Returns the module's random streams, each with a count of zero and its own key."""
        leaves, structure = jax.tree.flatten(self._rng_template)
        key = jax.random.key(0) if key is None else key
        arrays = [
            jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else jnp.zeros(leaf.shape, leaf.dtype)
            for index, leaf in enumerate(leaves)
        ]
        return jax.tree.unflatten(structure, arrays)


def set_nnx_mode(module: nnx.Module, train: bool) -> None:
    """Calls `train()` or `eval()`, and sets the boolean attributes that those omit, such as `training`."""
    for _, node in nnx.iter_graph(module):
        for name, value in get_mode_flags(train).items():
            if isinstance(node, nnx.Module) and isinstance(vars(node).get(name), bool):
                setattr(node, name, value)
    (module.train if train else module.eval)()


def _split_module(module: nnx.Module) -> tuple[Any, Any, dict[str, Any]]:
    """Returns the graph definition, the random streams, and the state of each collection."""
    graph_definition, rng_state, *states = nnx.split(module, nnx.RngState, *_COLLECTION_FILTERS.values())
    return graph_definition, rng_state, dict(zip(_COLLECTION_FILTERS, states, strict=True))
