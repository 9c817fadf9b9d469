"""Primitives that select elements at constant indices."""

from collections.abc import Mapping

import jax
import numpy as np
from jax import lax

from ovp_jax.inference.graph import Node
from ovp_jax.serving.formats.onnx_translation.builder import (
    GraphBuilder,
    Operand,
    Translator,
    UnsupportedError,
)
from ovp_jax.serving.formats.onnx_translation.shapes import add_reshape

_MIN_INDEX = np.iinfo(np.int64).min


def add_slice(builder: GraphBuilder, x: Operand, bounds: Mapping[int, tuple[int, int, int]]) -> str:
    """Slices `x`, given the start, stop and step for some of its axes."""
    if not bounds:
        return builder.get_name(x)
    if any(jax.export.is_symbolic_dim(index) for indices in bounds.values() for index in indices):
        raise UnsupportedError("a slice of the batch axis")
    starts, stops, steps = map(list, zip(*bounds.values(), strict=True))
    return builder.add_node("Slice", x, starts, stops, list(bounds), steps if set(steps) != {1} else "")


def _translate_slice(builder: GraphBuilder, node: Node) -> str:
    (x,), params = node.inputs, node.params
    bounds = zip(
        params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim, strict=True
    )
    return add_slice(
        builder, x, {axis: bound for axis, bound in enumerate(bounds) if node.shape[axis] != x.shape[axis]}
    )


def _translate_dynamic_slice(builder: GraphBuilder, node: Node) -> str:
    (x, *starts), bounds = node.inputs, {}
    for axis, (start, size) in enumerate(zip(starts, node.shape, strict=True)):
        if size != x.shape[axis]:
            index = max(int(_get_indices(start)), 0)
            if not jax.export.is_symbolic_dim(x.shape[axis]):
                index = min(index, x.shape[axis] - size)
            bounds[axis] = index, index + size, 1
    return add_slice(builder, x, bounds)


def _translate_rev(builder: GraphBuilder, node: Node) -> str:
    (x,) = node.inputs
    axes = [axis for axis in node.params["dimensions"] if x.shape[axis] != 1]
    return add_slice(builder, x, dict.fromkeys(axes, (-1, _MIN_INDEX, -1)))


def _translate_gather(builder: GraphBuilder, node: Node) -> str:
    """Translates a gather that indexes each axis independently, as strided slices and resizing do."""
    x, indices = node.inputs[0], _get_indices(node.inputs[1])
    dimensions, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    if dimensions.operand_batching_dims:
        raise UnsupportedError("batched indices")
    index_axes = [axis for axis in range(node.ndim) if axis not in dimensions.offset_dims]
    sliced_axes = [axis for axis in range(x.ndim) if axis not in dimensions.collapsed_slice_dims]
    output_axes = dict(zip(sliced_axes, dimensions.offset_dims, strict=True))
    columns = dict(zip(dimensions.start_index_map, np.moveaxis(indices, -1, 0), strict=True))
    name = builder.get_name(x)
    for axis in range(x.ndim):
        if sizes[axis] == x.shape[axis] and axis not in columns:
            continue
        if jax.export.is_symbolic_dim(x.shape[axis]):
            raise UnsupportedError("indices into the batch axis")
        column = columns.get(axis, np.zeros((), int))
        starts = np.clip(column, 0, x.shape[axis] - sizes[axis])
        if node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and np.any(starts != column):
            raise UnsupportedError("out-of-bounds indices")
        varying_axes = [index for index in range(starts.ndim) if np.diff(starts, axis=index).any()]
        if len(varying_axes) > (axis not in sliced_axes):
            raise UnsupportedError("indices that vary along several axes")
        if varying_axes:
            output_axes[axis] = index_axes[varying_axes[0]]
            vector = starts[
                tuple(slice(None) if index in varying_axes else 0 for index in range(starts.ndim))
            ]
            name = builder.add_node("Gather", name, vector.tolist(), axis=axis)
        else:
            start = int(starts.flat[0])
            name = add_slice(builder, name, {axis: (start, start + sizes[axis], 1)})
    order = [output_axes[axis] for axis in sorted(output_axes)]
    if order != sorted(set(order)) or any(
        size != 1 for size in np.delete(np.array(node.shape, object), order)
    ):
        raise UnsupportedError("indices that combine, reorder or repeat axes")
    return add_reshape(builder, name, node.shape)


def _get_indices(node: Node) -> np.ndarray:
    if node.operation != "constant":
        raise UnsupportedError("indices that depend on the input")
    return node.params["value"]


TRANSLATORS: dict[str, Translator] = {
    "dynamic_slice": _translate_dynamic_slice,
    "gather": _translate_gather,
    "rev": _translate_rev,
    "slice": _translate_slice,
}
