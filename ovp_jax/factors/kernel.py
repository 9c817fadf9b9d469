"""Converts between a kernel and its factorized form, the dict `{"ovp_<method>": factors}`.

The tag names the method and the factor shapes determine the kernel shape. Collapsing therefore needs no
model, and the tree works with any code that serializes or maps over nested dicts.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.core import meta
from jaxtyping import Array

from ovp_jax.errors import InputError
from ovp_jax.factors.method import Factors, Method, Shape
from ovp_jax.factors.methods import get_method, resolve_method_name
from ovp_jax.factors.sharding import (
    copy_auto_sharding,
    copy_partitioning,
    get_partition_spec,
    reshard_like,
    unbox_array,
)

METHOD_TAG_PREFIX = "ovp_"
_METHODS_WITH_KERNEL_FACTOR = ("scaled_qr", "whitened")  # no other method may name a factor "kernel"


class UnpackedKernel(NamedTuple):
    """The method and the unboxed factors, in float32 or wider, whose first `stack_rank` axes index layers."""

    method: Method
    factors: Factors
    stack_rank: int

    def map_layers(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(method, factors, *arguments)`, vectorized over the stack axes."""
        return _vectorize_over_stack(function, self.method, self.stack_rank)(self.factors, *arguments)


def is_kernel_node(node: Any) -> bool:
    """Returns whether a tree traversal must treat `node` as a leaf: a factorized kernel or a Linen box."""
    return get_method_name(node) is not None or isinstance(node, meta.Partitioned)


def get_method_name(node: Any) -> str | None:
    """Returns the factorization method of `node`, or None if it is not a factorized kernel."""
    if not isinstance(node, Mapping) or len(node) != 1:
        return None
    ((tag, factors),) = node.items()
    if not (isinstance(tag, str) and tag.startswith(METHOD_TAG_PREFIX) and isinstance(factors, Mapping)):
        return None
    # A user module's name may start with "ovp_". Unlike factors, it contains submodules or a layer's kernel.
    name = tag.removeprefix(METHOD_TAG_PREFIX)
    has_layer_kernel = "kernel" in factors and name not in _METHODS_WITH_KERNEL_FACTOR
    is_module = has_layer_kernel or any(isinstance(child, Mapping) for child in factors.values())
    is_masked_out = bool(factors) and not jax.tree.leaves(factors)  # as by `optax.masked`
    return None if is_module or is_masked_out else name


def factorize_kernel(kernel: Any, method_name: str, key: Array, stack_rank: int = 0) -> dict[str, Any]:
    """Returns the factorized form of `kernel`, separately for each layer of its first `stack_rank` axes."""
    method_name = resolve_method_name(method_name)
    method, array = get_method(method_name), unbox_array(kernel)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise InputError(
            f"Cannot factorize a kernel of dtype {array.dtype}. Convert it to floating point first."
        )
    keys = jax.random.split(key, array.shape[:stack_rank]) if stack_rank else key
    factors = _vectorize_over_stack(_decompose, method, stack_rank)(promote_to_float32(array), keys)
    if method_name not in _METHODS_WITH_KERNEL_FACTOR and {"kernel", "bias"} & factors.keys():
        raise InputError(
            f"Method {method_name!r} returned the factors {list(factors)}, but the names 'kernel' and "
            "'bias' are reserved. Rename them."
        )
    return {
        METHOD_TAG_PREFIX + method_name: {
            name: copy_partitioning(
                factor.astype(array.dtype), [kernel] * (name in (method.sharded or factors)), stack_rank
            )
            for name, factor in factors.items()
        }
    }


def collapse_kernel(node: Any, path: str) -> Any:
    """Returns the product of the factors in `node`, or `node` itself if it is not factorized."""
    if get_method_name(node) is None:
        return node
    unpacked, (stored_factors,) = unpack_factors(node, path), node.values()
    kernel = unpacked.map_layers(_compose).astype(jnp.result_type(*jax.tree.leaves(stored_factors)))
    return copy_partitioning(kernel, list(stored_factors.values()), unpacked.stack_rank)


def unpack_factors(node: Any, path: str) -> UnpackedKernel:
    method_name, (stored_factors,) = str(get_method_name(node)), node.values()
    factors = {name: promote_to_float32(unbox_array(factor)) for name, factor in stored_factors.items()}
    shapes = {name: factor.shape for name, factor in factors.items()}
    stack_rank = _infer_stack_rank(get_method(method_name), tuple(shapes.items()))
    if stack_rank is None:
        raise InputError(
            f"{path} has factor shapes {shapes}, which are invalid for method {method_name!r}. "
            "Create factors with factorize_params or FactorizedConv."
        )
    return UnpackedKernel(get_method(method_name), factors, stack_rank)


def replace_factors(node: Any, factors: Factors) -> Any:
    """Returns `node` with the values of `factors`, keeping its boxes, dtypes and sharding."""
    values = [
        reshard_like(factors[name].astype(old_factor.dtype), get_partition_spec(old_factor), like=old_factor)
        for name, old_factor in zip(sorted(factors), jax.tree.leaves(node), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(node), values)


def promote_to_float32(array: Array) -> Array:
    """Casts `array` to float32 if its dtype is narrower.

    LAPACK does not support half precision, and a sum of rounded products would drift from the kernel.
    """
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def _decompose(method: Method, kernel: Array, key: Array) -> Factors:
    factors = method.decompose(kernel, key)
    if not (isinstance(factors, Mapping) and all(hasattr(factor, "shape") for factor in factors.values())):
        raise InputError(f"decompose must return a flat dict of arrays, got {jax.tree.map(type, factors)}.")
    if (shape := jax.eval_shape(method.compose, factors).shape) != kernel.shape:
        raise InputError(f"compose must return the kernel shape {kernel.shape}, got {shape}.")
    return {
        name: copy_auto_sharding(factor, kernel) if name in (method.sharded or factors) else factor
        for name, factor in factors.items()
    }


def _compose(method: Method, factors: Factors) -> Array:
    kernel = method.compose(factors)
    return copy_auto_sharding(kernel, factors[method.sharded[0]]) if method.sharded else kernel


@functools.cache
def _vectorize_over_stack(
    function: Callable[..., Any], method: Method, stack_rank: int
) -> Callable[..., Any]:
    if stack_rank:
        return jax.vmap(_vectorize_over_stack(function, method, stack_rank - 1))
    return jax.jit(functools.partial(function, method))  # layers of the same shape share one trace


@functools.cache
def _infer_stack_rank(method: Method, shapes: tuple[tuple[str, Shape], ...]) -> int | None:
    """Returns the number of stack axes in the factor `shapes`, or None if they are invalid for `method`.

    It is the number of leading axes to remove so that `decompose(compose(factors))` has the same shapes.
    """
    factors = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes}
    with suppress(KeyError, IndexError, TypeError, ValueError, ZeroDivisionError):
        kernel, key = jax.eval_shape(method.compose, factors), jax.eval_shape(jax.random.key, 0)
        if jax.tree.map(jnp.shape, dict(jax.eval_shape(method.decompose, kernel, key))) == dict(shapes):
            return 0
    leading_shapes = {shape[:1] for _, shape in shapes}
    if len(leading_shapes) == 1 and leading_shapes != {()}:  # as from `nn.scan`, `nn.vmap` or replication
        inner_rank = _infer_stack_rank(method, tuple((name, shape[1:]) for name, shape in shapes))
        return None if inner_rank is None else inner_rank + 1
    return None
