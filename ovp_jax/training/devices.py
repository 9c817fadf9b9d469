"""Data parallelism: every device holds a replica of the state and a shard of each batch.

The step is written for one device, and `jit` partitions it, so BatchNorm uses the global batch.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ovp_jax.errors import InputError


def create_data_mesh(batch_size: int) -> Mesh:
    """Returns a mesh of all devices or, on one host, of the largest count that divides `batch_size`."""
    devices = jax.devices()
    device_count = max(
        device_count for device_count in range(1, len(devices) + 1) if batch_size % device_count == 0
    )
    if jax.process_count() > 1 and device_count < len(devices):
        raise InputError(
            f"batch_size={batch_size} is not divisible by the {len(devices)} devices of all hosts."
        )
    return Mesh(np.array(devices[:device_count]), "data")


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def replicate_tree(tree: Any, mesh: Mesh) -> Any:
    """Replicates host arrays, which must be equal in every process, over `mesh`."""
    return jax.tree.map(
        lambda array: jax.make_array_from_process_local_data(get_replicated_sharding(mesh), array), tree
    )


def get_local_replica(tree: Any) -> Any:
    """Returns the replica of `tree` on this process's first device."""
    return jax.tree.map(lambda array: array.addressable_data(0), tree)


def is_primary_process() -> bool:
    """Returns whether this is process 0, the only one that accesses the run directory and prints."""
    return jax.process_index() == 0


def broadcast_from_primary(tree: Any) -> Any:
    """Returns the primary process's host arrays in every process."""
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree
