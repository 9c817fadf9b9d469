"""Reports the effect of factorization on each layer of a parameter tree."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ovp_jax._utils.terminal import format_table
from ovp_jax.factors.kernel import (
    UnpackedKernel,
    collapse_kernel,
    factorize_kernel,
    get_method_name,
    unpack_factors,
)
from ovp_jax.factors.method import Factors, Method, Shape
from ovp_jax.factors.selection import KernelSelection, Methods, Regex, Where, assign_methods
from ovp_jax.factors.tree import get_nodes_by_path

PROBE_ELEMENT_COUNT = 2**16  # random gradient elements, for about 1% error in `step_multiplier`
MAX_CONDITION_NUMBER = 1e7  # float32 cannot resolve a larger one


class LayerSummary(NamedTuple):
    """The statistics of one kernel, or of one stack of kernels.

    Attributes:
      shape: The shape of the collapsed kernel.
      method: The factorization method, or None for a plain kernel.
      extra_parameters: The parameter count of the factors minus that of the kernel.
      step_multiplier: The effective SGD learning rate relative to the plain layer's, averaged over gradient
        directions: the mean eigenvalue of `J Jᵀ`, where `J` is the Jacobian of the kernel with respect to
        its factors.
      conditions: The condition number of each factor; the maximum, for a stack of matrices.
      skipped: The reason why the layer has no method.
    """

    shape: Shape
    method: str | None = None
    extra_parameters: int = 0
    step_multiplier: float = 1.0
    conditions: Mapping[str, float] = {}
    skipped: str = ""


class Summary(dict[str, LayerSummary]):
    """Layer summaries keyed by kernel path. `str` formats them as a table."""

    def __str__(self) -> str:
        rows = [("layer", "shape", "method", "extra parameters", "step", "condition", "skipped because")]
        for path, layer in self.items():
            max_condition = max(layer.conditions.values(), default=1)
            values = (
                layer.method,
                f"{layer.extra_parameters:,}",
                f"x{layer.step_multiplier:,.1f}",
                f"{max_condition:.3g}",
            )
            cells = map(str, values) if layer.method else ["-"] * len(values)
            rows.append((path, "x".join(map(str, layer.shape)), *cells, layer.skipped))  # type: ignore[arg-type]
        return format_table(rows)


def summarize(
    params: Any, method: Methods | None = None, *, where: Where = None, dense: Regex | None = None
) -> Summary:
    """Computes the factorization statistics of every kernel in `params`.

    >>> kernel = jnp.full((1, 1, 64, 64), 64**-0.5)
    >>> print(summarize({"conv": {"kernel": kernel}, "head": {"kernel": kernel[0, 0]}}, "tqrd"))
    layer        shape      method  extra parameters  step   condition  skipped because
    conv/kernel  1x1x64x64  tqrd    1                 x64.0  1
    head/kernel  64x64      -       -                 -      -          it is dense

    Args:
      params: A plain or factorized parameter tree.
      method: If given, describes the result of `factorize_params(params, method, where=where)` instead.
      where: The kernels to select, as for `factorize_params`.
      dense: The dense kernels to select, as for `factorize_params`.

    Returns:
      A dict from kernel path to `LayerSummary`, which prints as a table.

    Raises:
      InputError: If `method`, `where` or `dense` is invalid, or stored factors have invalid shapes.
    """
    nodes, summary = get_nodes_by_path(params), Summary()
    # A plain kernel in a factorized tree may have been skipped by the tree's method, so report that reason.
    stored_method: Methods = next(filter(None, map(get_method_name, nodes.values())), {})
    for path, selection in assign_methods(params, method or stored_method, where, dense).items():
        node = nodes[path]
        if method and selection.method not in (None, get_method_name(node)):
            node = factorize_kernel(
                collapse_kernel(node, path), str(selection.method), jax.random.key(0), selection.stack_rank
            )
        summary[path] = _summarize_layer(node, path, selection)
    return summary


def _summarize_layer(node: Any, path: str, selection: KernelSelection) -> LayerSummary:
    if (name := get_method_name(node)) is None:
        return LayerSummary(selection.shape, skipped=selection.reason or "it was not selected")
    unpacked: UnpackedKernel = unpack_factors(node, path)
    multipliers, matrices = jax.device_get(unpacked.map_layers(_measure_factors))
    extra_parameter_count = sum(factor.size for factor in unpacked.factors.values()) - math.prod(
        selection.shape
    )
    conditions = {
        factor_name: _compute_condition_number(matrix, unpacked.stack_rank)
        for factor_name, matrix in matrices.items()
    }
    return LayerSummary(selection.shape, name, extra_parameter_count, float(np.mean(multipliers)), conditions)


def _measure_factors(method: Method, factors: Factors) -> tuple[Array, Factors]:
    kernel, compute_vjp = jax.vjp(method.compose, factors)
    probes = jax.random.rademacher(
        jax.random.key(0), (-(-PROBE_ELEMENT_COUNT // kernel.size), *kernel.shape), kernel.dtype
    )
    squared_norm = sum(jnp.sum(jnp.abs(leaf) ** 2) for leaf in jax.tree.leaves(jax.vmap(compute_vjp)(probes)))
    return jnp.asarray(squared_norm / probes.size), method.matrices(factors)


def _compute_condition_number(matrices: np.ndarray, stack_rank: int) -> float:
    double_matrices = np.nan_to_num(
        matrices.astype(np.complex128 if np.iscomplexobj(matrices) else np.float64)
    )
    singular_values = (
        np.linalg.svdvals(double_matrices)
        if double_matrices.ndim - stack_rank > 1
        else np.abs(np.atleast_1d(double_matrices))
    )
    return float(
        np.max(
            1
            / np.maximum(
                singular_values.min(-1) / np.maximum(singular_values.max(-1), 1e-300),
                1 / MAX_CONDITION_NUMBER,
            )
        )
    )
