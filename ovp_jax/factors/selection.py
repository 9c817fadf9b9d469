"""Assigns a factorization method, or a reason for skipping it, to each kernel of a parameter tree."""

import logging
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
from flax.core import meta

from ovp_jax._utils.tree_paths import format_path, get_leaf_name
from ovp_jax.errors import InputError
from ovp_jax.factors.convolutions import ConvolutionSelector
from ovp_jax.factors.kernel import collapse_kernel, is_kernel_node
from ovp_jax.factors.method import Shape
from ovp_jax.factors.methods import get_method, resolve_method_name

logger = logging.getLogger(__name__)

Regex = str | re.Pattern[str]
Where = Regex | Callable[[str, Any], Any] | None
Methods = str | Mapping[str, str]


class KernelSelection(NamedTuple):
    """A kernel's method and number of stack axes, or the reason why it is skipped."""

    shape: Shape
    method: str | None = None
    stack_rank: int = 0
    reason: str = ""
    is_dense: bool = False  # `dense` selects it
    is_ambiguous: bool = False  # the parameter tree does not determine whether it is a convolution
    is_unsupported: bool = False  # it is selected, but its method does not apply to its shape
    is_expected: bool = False  # "auto" skips it, which needs no warning if another kernel is factorized


def assign_methods(
    params: Any, method: Methods, where: Where, dense: Regex | None = None
) -> dict[str, KernelSelection]:
    """Returns the selection for every leaf of `params` named `kernel`, keyed by path."""
    rules = {_compile_pattern(key): name for key, name in _get_method_rules(method).items()}
    for name in set(rules.values()) - {"none"}:
        get_method(name)
    nodes = jax.tree.leaves_with_path(params, is_leaf=is_kernel_node)
    nodes_by_path = {
        format_path(path): node for path, node in nodes if get_leaf_name(path) in ("kernel", "bias")
    }
    arrays = jax.eval_shape(
        lambda nodes_by_path: {
            path: meta.unbox(collapse_kernel(node, path)) for path, node in nodes_by_path.items()
        },
        nodes_by_path,
    )

    def assign_method(path: str) -> KernelSelection:
        selection = _match_dense_kernel(path, arrays, where, dense) or _match_kernel(path, arrays, where)
        if selection.reason:
            return selection
        name = next((name for pattern, name in rules.items() if pattern.search(path)), "none")
        if name == "none":
            return selection._replace(reason="`method` assigns it no method")
        if reason := get_method(name).unsuited(selection.shape[selection.stack_rank :]):
            is_expected = name == "auto" and not selection.is_dense
            reason = f"{reason}, so {name} does not apply"
            return selection._replace(reason=reason, is_unsupported=True, is_expected=is_expected)
        return selection._replace(method=resolve_method_name(name))

    return {path: assign_method(path) for path in nodes_by_path if path.rpartition("/")[2] == "kernel"}


def select_kernels(
    params: Any, method: Methods, where: Where, dense: Regex | None = None
) -> dict[str, KernelSelection]:
    """Returns the kernels to factorize, keyed by path.

    Warns about ambiguous or unsupported kernels, and about patterns that match no kernel.

    Raises:
      InputError: If `where`, `dense` and `method` match no kernel, and `method` is not "none".
    """
    selections = assign_methods(params, method, where, dense)
    selected_kernels = {path: selection for path, selection in selections.items() if selection.method}
    if (
        not selected_kernels
        and method != "none"
        and not any(selection.is_unsupported for selection in selections.values())
    ):
        raise InputError(
            f"No kernel to factorize with where={where!r}. Pass where=find_convolutions(model, example), or "
            "a regex on the path. Dense kernels are selected only by `dense`. "
            f"Leaves named 'kernel': {_format_skipped_kernels(selections.items()) or 'none'}."
        )
    skipped_kernels = [
        (path, selection)
        for path, selection in selections.items()
        if selection.is_ambiguous
        or (selection.is_unsupported and not (selection.is_expected and selected_kernels))
    ]
    if skipped_kernels and method != "none":
        is_heuristic = where is None and any(selection.is_ambiguous for _, selection in skipped_kernels)
        hint = (
            " Pass where=find_convolutions(model, example) to select by layer type." if is_heuristic else ""
        )
        warnings.warn(f"Skipped kernels: {_format_skipped_kernels(skipped_kernels)}.{hint}", stacklevel=3)
    for pattern in _get_method_rules(method):
        if not any(map(_compile_pattern(pattern).search, selections)):
            warnings.warn(f"No kernel path matches {pattern!r} in `method`, so it is unused.", stacklevel=3)
    if dense is not None and not any(selection.is_dense for selection in selections.values()):
        warnings.warn(f"No dense kernel's path matches dense={dense!r}, so it is unused.", stacklevel=3)
    logger.info(
        "Factorizing %s",
        ", ".join(f"{path} with {selection.method}" for path, selection in selected_kernels.items()),
    )
    return selected_kernels


def _match_dense_kernel(
    path: str, arrays: Mapping[str, Any], where: Where, dense: Regex | None
) -> KernelSelection | None:
    """Returns the selection if `dense` matches `path` and the kernel is dense, or else None."""
    if dense is None or not _compile_pattern(dense).search(path):
        return None
    if isinstance(where, ConvolutionSelector) and (shape := where.get_dense_shape(path)):
        return _match_stack(path, arrays, shape)._replace(is_dense=True)
    return KernelSelection(arrays[path].shape, is_dense=True) if arrays[path].ndim == 2 else None


def _match_kernel(path: str, arrays: Mapping[str, Any], where: Where) -> KernelSelection:
    kernel = arrays[path]
    selection = KernelSelection(kernel.shape)
    if kernel.ndim < 3:
        return selection._replace(reason="it is dense")
    if where is None:
        reason = _get_ambiguity_reason(path, arrays)
        return selection._replace(reason=reason, is_ambiguous=bool(reason))
    if isinstance(where, ConvolutionSelector):
        if (shape := where.get_layer_shape(path)) is None:
            return selection._replace(reason="its layer is not a convolution")
        return _match_stack(path, arrays, shape)
    is_selected = where(path, kernel) if callable(where) else _compile_pattern(where).search(path)
    return selection if is_selected else selection._replace(reason="`where` excludes it")


def _match_stack(path: str, arrays: Mapping[str, Any], layer_shape: Shape) -> KernelSelection:
    """Returns the selection of a kernel that is `layer_shape`, or a stack of that shape on leading axes."""
    shape, bias = arrays[path].shape, arrays.get(path.removesuffix("kernel") + "bias")
    stack_rank = len(shape) - len(layer_shape)
    if shape[stack_rank:] != layer_shape or (bias and bias.shape[stack_rank:] != layer_shape[-1:]):
        reason = f"its shape is neither {layer_shape} nor a stack of that shape on leading axes"
        return KernelSelection(shape, reason=reason, is_ambiguous=True)
    return KernelSelection(shape, stack_rank=stack_rank)


def _get_ambiguity_reason(path: str, arrays: Mapping[str, Any]) -> str:
    """Returns why the shapes in `arrays` suggest that `path` is not a single 2-D convolution, if they do."""
    layer_prefix, kernel = path.removesuffix("kernel"), arrays[path]
    if kernel.ndim != 4:
        return "it is not of rank 4"
    if layer_prefix + "bias" in arrays and arrays[layer_prefix + "bias"].ndim > 1:
        return "its bias has more than one axis"
    block_prefix = re.sub("(query|key|value|out)/$", "", layer_prefix)
    query, out = (arrays.get(f"{block_prefix}{name}/kernel") for name in ("query", "out"))
    if block_prefix != layer_prefix and query and out and out.shape[:3] == (query.shape[0], *query.shape[2:]):
        return "its name and shape match a stack of attention layers"
    return ""


def _get_method_rules(method: Methods) -> Mapping[str, str]:
    return method if isinstance(method, Mapping) else {"": method}


def _compile_pattern(pattern: Any) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InputError(f"Invalid regex {pattern!r} in `where`, `dense` or `method`: {error}.") from None


def _format_skipped_kernels(selections: Iterable[tuple[str, KernelSelection]]) -> str:
    descriptions = [f"{path} {selection.shape}, because {selection.reason}" for path, selection in selections]
    return "; ".join(descriptions[:8]) + (f"; and {len(descriptions) - 8} more" if descriptions[8:] else "")
