"""Assigns each parameter to a group, which determines its update rule and its weight decay."""

from typing import Any

import jax

from ovp_jax._utils.tree_paths import has_path_prefix
from ovp_jax.factors import get_method
from ovp_jax.factors.kernel import get_method_name
from ovp_jax.factors.tree import map_kernels


def label_parameters(params: Any, head_paths: tuple[str, ...]) -> Any:
    """Labels the leaves of a plain or factorized tree.

    Args:
      params: the parameters, or any tree with their structure and shapes.
      head_paths: the paths of the head's layers or parameters, such as "Dense_0".

    Returns:
      A tree of labels: "kernel" for kernels and their tall factors, "factor" for the remaining factors,
      "bias" for biases, and "other" for the rest, which includes normalization scales and the head.
    """

    def label_node(path: str, node: Any) -> Any:
        name, is_head = path.rpartition("/")[2], has_path_prefix(path, head_paths)
        if not is_head and (method_name := get_method_name(node)):
            return {tag: _label_factors(factors, method_name) for tag, factors in node.items()}
        label = name if name == "bias" or (name == "kernel" and not is_head) else "other"
        return jax.tree.map(lambda _: label, node)

    return map_kernels(label_node, params)


def _label_factors(factors: Any, method_name: str) -> dict[str, Any]:
    sizes = {name: jax.tree.leaves(factor)[0].size for name, factor in factors.items()}
    tall_names = get_method(method_name).sharded or [
        name for name, size in sizes.items() if size == max(sizes.values())
    ]
    labels = {name: "kernel" if name in tall_names else "factor" for name in factors}
    return jax.tree.map(lambda label, factor: jax.tree.map(lambda _: label, factor), labels, dict(factors))
