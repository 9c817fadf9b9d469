"""Factorizes and collapses parameter trees, without changing the model."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from ovp_jax._utils.tree_paths import format_path
from ovp_jax.factors.kernel import (
    collapse_kernel,
    factorize_kernel,
    get_method_name,
    is_kernel_node,
    unpack_factors,
)
from ovp_jax.factors.methods import DEFAULT_METHOD
from ovp_jax.factors.selection import Methods, Regex, Where, select_kernels


def factorize_params(
    params: Any,
    method: Methods | None = None,
    *,
    where: Where = None,
    dense: Regex | None = None,
    key: Array | None = None,
) -> Any:
    """Replaces convolution kernels with their factors. Call `collapse_params` in the loss to train them.

    >>> params = {"Conv_0": {"kernel": jax.numpy.ones((3, 3, 4, 8))}}
    >>> jax.tree.map(jax.numpy.shape, factorize_params(params))
    {'Conv_0': {'kernel': {'ovp_scaled_qr': {'kernel': (3, 3, 4, 8), 'r': (9, 9)}}}}

    Args:
      params: Any pytree, or an NNX module. A factorized kernel is converted only if `method` names a
        different method for it.
      method: A method name or "none", or a dict from regexes to those, in which the first regex that matches
        a kernel's path applies. "auto" is recommended. The default is "scaled_qr".
      where: Selects among the leaves named `kernel` of rank 3 or more: the result of `find_convolutions`, a
        regex searched for in paths such as "Block_0/Conv_1/kernel", or a predicate of the path and the
        kernel's shape and dtype. By default, 2-D convolutions are inferred from the shapes.
      dense: A regex that also selects the dense kernels whose path contains a match. Each is factorized as a
        1x1 convolution. By default none is selected.
      key: The random key for methods that initialize some factors randomly.

    Returns:
      `params` with each selected kernel replaced by `{"ovp_<method>": factors}`.

    Raises:
      InputError: If `method`, `where` or `dense` is invalid, no kernel is selected, or a selected kernel
        has an integer dtype.
    """
    selections = select_kernels(params, DEFAULT_METHOD if method is None else method, where, dense)
    get_key = _make_key_getter(params, key)

    def factorize(path: str, node: Any) -> Any:
        if path not in selections or get_method_name(node) == selections[path].method:
            return node
        if method is None and get_method_name(node):  # converting would invalidate the optimizer state
            return node
        stack_rank = (
            unpack_factors(node, path).stack_rank if get_method_name(node) else selections[path].stack_rank
        )
        return factorize_kernel(
            collapse_kernel(node, path), str(selections[path].method), get_key(path), stack_rank
        )

    return _convert_kernels(factorize, params)


def collapse_params(params: Any) -> Any:
    """Replaces every factorized kernel with the product of its factors. Pure, jittable and differentiable.

    >>> params = {"Conv_0": {"kernel": jax.numpy.ones((3, 3, 4, 8))}}
    >>> jax.tree.map(jax.numpy.shape, collapse_params(factorize_params(params)))
    {'Conv_0': {'kernel': (3, 3, 4, 8)}}

    Args:
      params: Any pytree, or an NNX module.

    Returns:
      `params` with plain kernels. All other leaves are unchanged.

    Raises:
      InputError: If a stored method is unknown, or its factors have invalid shapes.
    """
    return _convert_kernels(lambda path, node: collapse_kernel(node, path), params)


def refactorize_params(params: Any, *, key: Array | None = None) -> Any:
    """Decomposes each factorized kernel again with its stored method.

    Args:
      params: Any pytree, or an NNX module.
      key: The random key for methods that initialize some factors randomly.

    Returns:
      `params` with new factors whose products are unchanged.

    Raises:
      InputError: If a stored method is unknown, or its factors have invalid shapes.
    """
    get_key = _make_key_getter(params, key)

    def refactorize(path: str, node: Any) -> Any:
        if (name := get_method_name(node)) is None:
            return node
        return factorize_kernel(
            collapse_kernel(node, path), name, get_key(path), unpack_factors(node, path).stack_rank
        )

    return _convert_kernels(refactorize, params)


def map_kernels(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
    """Maps `function(path, node, *other_nodes)` over trees, treating a factorized kernel as one leaf."""
    return jax.tree.map_with_path(
        lambda path, *nodes: function(format_path(path), *nodes), tree, *other_trees, is_leaf=is_kernel_node
    )


def get_nodes_by_path(tree: Any) -> dict[str, Any]:
    return {format_path(path): node for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_kernel_node)}


def _convert_kernels(convert: Callable[[str, Any], Any], params: Any) -> Any:
    """Applies `map_kernels`, then updates the types of NNX variables and restores their sharing."""
    tree = map_kernels(convert, params)
    if "flax.nnx" not in sys.modules:  # the tree holds no NNX variable, and importing NNX is slow
        return tree
    from ovp_jax.factors.nnx_variables import restore_variable_sharing, update_variable_types

    return restore_variable_sharing(update_variable_types(tree), params)


def _make_key_getter(params: Any, key: Array | None) -> Callable[[str], Array]:
    index_by_path = {path: index for index, path in enumerate(get_nodes_by_path(params))}
    return lambda path: jax.random.fold_in(jax.random.key(0) if key is None else key, index_by_path[path])
