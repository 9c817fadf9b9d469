"""Factorized kernels inside `flax.nnx` variables. Imported only after the caller has imported NNX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.core import meta
from jax.sharding import PartitionSpec

from ovp_jax._utils.tree_paths import format_path
from ovp_jax.errors import InputError
from ovp_jax.factors.kernel import collapse_kernel, get_method_name

# NNX applies a variable's annotation to every array in it, and the factors differ in rank from the kernel.
# These metadata keys are therefore renamed while a variable holds factors.
_FACTORIZED_KEYS = {"out_sharding": "kernel_out_sharding", "optimizer_sharding": "kernel_optimizer_sharding"}
_PLAIN_KEYS = {factorized: plain for plain, factorized in _FACTORIZED_KEYS.items()}
_COLLAPSE_HINT = "Use collapse_params(model) in place of the model, or train with factorize_optimizer."


@functools.cache
def _make_factorized_type(plain_type: type[nnx.Variable]) -> type[nnx.Variable]:
    """Returns a subclass of `plain_type` for which `variable[...]` is the product of the factors."""

    def get_item(self: nnx.Variable, index: Any) -> Any:
        value = self.get_value()
        return value[index] if isinstance(index, str) else collapse_kernel(value, "kernel")[index]

    def get_attribute(self: nnx.Variable, name: str) -> Any:
        if name in ("shape", "ndim", "dtype", "size") and get_method_name(self.get_raw_value()):
            raise AttributeError(f"Cannot read {name!r} of a factorized kernel. {_COLLAPSE_HINT}")
        return plain_type.__getattr__(self, name)

    def set_item(self: nnx.Variable, index: Any, value: Any) -> None:
        if not isinstance(index, str) and get_method_name(self.get_raw_value()):
            raise InputError(f"Cannot assign to a factorized kernel. {_COLLAPSE_HINT}")
        plain_type.__setitem__(self, index, value)

    attributes = {
        "__getitem__": get_item,
        "__setitem__": set_item,
        "__getattr__": get_attribute,
        "__module__": __name__,
        "plain_type": plain_type,
    }
    return type(f"Factorized{plain_type.__name__}", (plain_type,), attributes)


FactorizedParam = _make_factorized_type(nnx.Param)  # pickle looks the class up by this name


def restore_variable_sharing(tree: Any, original: Any) -> Any:
    """Shares variables between the paths of `tree` that share one in `original`. The first path is used."""
    originals = get_variables_by_path(original)
    variables_by_id: dict[int, Any] = {}

    def get_shared_variable(keys: tuple, node: Any) -> Any:
        variable = originals.get(format_path(keys))
        return node if variable is None else variables_by_id.setdefault(id(variable), node)

    return jax.tree.map_with_path(get_shared_variable, tree, is_leaf=_is_variable)


def update_variable_types(tree: Any) -> Any:
    """Gives each variable that holds factors a factorized type, and restores the type of collapsed ones."""

    def update_type(node: Any) -> Any:
        if not _is_variable(node):
            return node
        plain_type: Any = getattr(type(node), "plain_type", type(node))
        value = node.get_raw_value()
        is_factorized = get_method_name(value) is not None
        new_type = _make_factorized_type(plain_type) if is_factorized else plain_type
        keys = _FACTORIZED_KEYS if is_factorized else _PLAIN_KEYS
        metadata = {keys.get(key, key): entry for key, entry in node.get_metadata().items()}
        if new_type is type(node) and metadata.keys() == node.get_metadata().keys():
            return node
        return new_type.from_metadata(value, metadata)

    return jax.tree.map(update_type, tree, is_leaf=_is_variable)


def factorize_variable(variable: nnx.Variable, factorize: Callable[[Any], Any]) -> Any:
    """Returns `factorize(kernel)`, with the variable's sharding annotation carried over to each factor.

    The factors of an annotated kernel are variables, so that `nnx.get_partition_spec` shards them.
    """
    kernel, metadata = variable.get_value(), variable.get_metadata()
    axis_names = metadata.pop("optimizer_sharding", metadata.get("out_sharding"))
    if not isinstance(axis_names, tuple | PartitionSpec):
        return factorize(kernel)

    def convert_box(factor: Any) -> Any:
        if not isinstance(factor, meta.Partitioned):
            return factor
        return type(variable).from_metadata(factor.value, metadata | {"out_sharding": factor.names})

    factorized = factorize(meta.Partitioned(kernel, tuple(axis_names)))
    return jax.tree.map(convert_box, factorized, is_leaf=lambda node: isinstance(node, meta.Partitioned))


def get_variables_by_path(tree: Any) -> dict[str, nnx.Variable]:
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_is_variable)
    return {format_path(keys): node for keys, node in nodes if _is_variable(node)}


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
