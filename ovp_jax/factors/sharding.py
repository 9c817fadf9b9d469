"""Propagates partitioning (`linen.Partitioned` names and mesh shardings) between a kernel and its factors.

Each stack axis and each of the last two axes inherits the name of the same axis of a source array, if the two
axes have the same size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import meta
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array


def unbox_array(value: Any) -> Array:
    """Returns the array in `value`, replicated if it is on an explicit mesh.

    On such a mesh a sharded axis cannot be reshaped or decomposed.
    """
    return reshard_like(_get_array(value), (), like=value)


def copy_partitioning(array: Array, sources: Sequence[Any], stack_rank: int) -> Any:
    """Returns `array` with the sharding and the `Partitioned` axis names of `sources`."""

    def merge_axis_names(
        sources: Sequence[Any], get_source_names: Callable[[Any], Sequence[Any]]
    ) -> tuple[Any, ...]:
        axis_names: list[Any] = [None] * array.ndim
        for source in sources:
            shape = _get_array(source).shape
            source_names = (*get_source_names(source), *[None] * len(shape))[: len(shape)]
            channel_rank = min(2, array.ndim - stack_rank, len(shape) - stack_rank)
            for axis in (*range(stack_rank), *range(-channel_rank, 0)):
                if source_names[axis] is not None and shape[axis] == array.shape[axis]:
                    axis_names[axis] = source_names[axis]
        return tuple(axis_names)

    if sharded_sources := [source for source in sources if any(get_partition_spec(source))]:
        array = reshard_like(
            array, merge_axis_names(sharded_sources, get_partition_spec), like=sharded_sources[0]
        )
    boxes = [source for source in sources if isinstance(source, meta.Partitioned)]
    if not boxes:
        return array
    return boxes[0].replace(value=array, names=merge_axis_names(boxes, lambda box: box.names))  # type: ignore[attr-defined]


def copy_auto_sharding(array: Array, source: Array) -> Array:
    """Shards the channel axes of `array` as those of `source`, if `source` is on a mesh with Auto axes.

    Such a sharding is unknown while tracing, and XLA does not propagate it through a decomposition or
    through a reshape that merges the channel axes. It does through an elementwise operation, so zeros that
    are derived from `source` are added.
    """
    mesh, channel_rank = jax.typeof(source).sharding.mesh, min(2, array.ndim, source.ndim)
    if not mesh.auto_axes or mesh.size == 1 or not channel_rank:
        return array
    index = [
        slice(None if array.shape[axis] == source.shape[axis] else 1) for axis in range(-channel_rank, 0)
    ]
    channels = jax.lax.stop_gradient(source)[(0,) * (source.ndim - channel_rank) + tuple(index)]
    return array + 0 * jnp.broadcast_to(channels, array.shape).astype(array.dtype)


def get_partition_spec(value: Any) -> tuple[Any, ...]:
    return tuple(jax.typeof(_get_array(value)).sharding.spec)


def reshard_like(array: Array, axis_names: Sequence[Any], like: Any) -> Array:
    """Reshards `array` by `axis_names` if `like` is sharded over an explicit mesh, using that mesh."""
    if not any(get_partition_spec(like)):
        return array
    source = _get_array(like)
    mesh = (jax.typeof(source) if isinstance(source, jax.core.Tracer) else source).sharding.mesh  # type: ignore[union-attr]
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*axis_names)))


def _get_array(value: Any) -> Array:
    return jnp.asarray(value.value if isinstance(value, meta.Partitioned) else value)
