"""Shuffled batches, stacked so that one dispatch runs several training steps."""

import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from ovp_jax.data import Split
from ovp_jax.training.devices import replicate_tree
from ovp_jax.training.execution import ExecutionPolicy


class Batches:
    """Reshuffles `split` every epoch, and drops the incomplete last batch."""

    def __init__(self, split: Split, batch_size: int, seed: int, mesh: Mesh, policy: ExecutionPolicy) -> None:
        self.split, self.batch_size, self.seed = split, batch_size, seed
        self.step_count = len(split) // batch_size
        self.sharding = NamedSharding(mesh, PartitionSpec(None, "data"))
        self.steps_per_stack = policy.count_steps_per_dispatch(split, batch_size)
        self.resident_images = None
        if policy.keeps_on_device(split):
            self.resident_images = replicate_tree(split.take(np.arange(len(split))), mesh)
            self.gather = jax.jit(operator.getitem, out_shardings=self.sharding)  # compiled once for all runs

    def iterate_epoch(self, epoch: int) -> Iterator[tuple[Array, Array]]:
        """Yields stacks of images and labels, with leading axes (steps, batch)."""
        # NumPy guarantees a stable stream across versions for RandomState, but not for Generator.
        order = np.random.RandomState([self.seed, epoch]).permutation(len(self.split))
        order = order[: self.step_count * self.batch_size].reshape(self.step_count, self.batch_size)
        order = order.astype(np.int32)
        for start in range(0, self.step_count, self.steps_per_stack):
            yield self._load_stack(order[start : start + self.steps_per_stack])

    def _load_stack(self, indices: np.ndarray) -> tuple[Array, Array]:
        def shard_array(values: np.ndarray) -> Array:
            return jax.make_array_from_callback(values.shape, self.sharding, values.__getitem__)

        labels = shard_array(self.split.labels[indices])
        if self.resident_images is not None:
            return self.gather(self.resident_images, shard_array(indices)), labels

        def read_images(shard_index: Any) -> np.ndarray:  # each host reads only its own devices' images
            return self.split.take(indices[shard_index[:2]])

        shape = (*indices.shape, *self.split.image_shape)
        return jax.make_array_from_callback(shape, self.sharding, read_images), labels
