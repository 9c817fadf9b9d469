"""Computes the logits of uint8 images, and caches the folded weights."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from ovp_jax import ops
from ovp_jax.inference.planning import create_program
from ovp_jax.inference.programs import Program
from ovp_jax.inference.weights import compute_weights
from ovp_jax.models.adapters import ModelAdapter
from ovp_jax.models.preprocessing import MIN_SIDE, Preprocessing

MAX_CPU_BATCH_PIXELS, MAX_ACCELERATOR_BATCH_PIXELS = 2**18, 2**20


def are_identical_leaves(leaves: list[Any], other_leaves: list[Any]) -> bool:
    """Returns whether both lists hold the same objects, so that weights cached for one suit the other."""
    return list(map(id, leaves)) == list(map(id, other_leaves))


class InferenceRunner:
    """Runs the trace of a model's forward pass in float32, with BatchNorm folded into the kernels.

    It holds the folded weights of the latest variables. Compiled programs are shared between runners.

    Args:
      adapter: the model.
      preprocessing: converts the images to the model's input.
    """

    def __init__(self, adapter: ModelAdapter, preprocessing: Preprocessing) -> None:
        self._adapter, self._preprocessing = adapter, preprocessing
        self._cache = _Cache([])

    @property
    def max_batch_size(self) -> int:
        """The maximum number of images in a batch: a power of two, smaller for larger images."""
        pixel_count = MAX_CPU_BATCH_PIXELS if ops.is_cpu_backend() else MAX_ACCELERATOR_BATCH_PIXELS
        height, width, _ = self._preprocessing.image_shape
        return 1 << max(0, (pixel_count // max(height * width, MIN_SIDE**2)).bit_length() - 1)

    def get_padded_batch_size(self, image_count: int) -> int:
        """Rounds a batch size up to a power of two, so that few sizes are compiled.

        Args:
          image_count: the number of images to classify.

        Returns:
          The batch size, which is at most `max_batch_size`.
        """
        return min(self.max_batch_size, 1 << max(image_count - 1, 0).bit_length())

    def __call__(self, variables: Any, images: UInt8[np.ndarray | Array, "n h w c"]) -> Float[Array, "n k"]:
        """Computes the logits of one batch.

        Args:
          variables: the model's collapsed variables.
          images: a batch whose size is a result of `get_padded_batch_size`.

        Returns:
          The float32 logits, on the device.
        """
        (leaves, structure), cache = jax.tree.flatten(variables), self._cache
        if not are_identical_leaves(leaves, cache.leaves):
            cache = self._cache = _Cache(leaves)
        key = len(images), ops.get_platform()
        if key not in cache.programs:
            types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in map(jax.typeof, leaves))
            cache.programs[key] = create_program(self._adapter, self._preprocessing, structure, types, *key)
        program = cache.programs[key]
        return program.run(cache.get_weights(program), images)


class _Cache:
    """The programs and weights for one set of variables. Programs share equal weights."""

    def __init__(self, leaves: list[Any]) -> None:
        self.leaves = leaves
        self.programs: dict[tuple[int, str], Program] = {}
        self._weights_by_key: dict[Hashable, Array] = {}
        self._weights_by_program: dict[Program, list[Array]] = {}

    def get_weights(self, program: Program) -> list[Array]:
        if program not in self._weights_by_program:
            if missing := {key: node for key, node in program.weights if key not in self._weights_by_key}:
                with jax.ensure_compile_time_eval():  # a call inside `jax.jit` would cache tracers
                    values = compute_weights(list(missing.values()), self.leaves)
                self._weights_by_key.update(zip(missing, values, strict=True))
            self._weights_by_program[program] = [self._weights_by_key[key] for key, _ in program.weights]
        return self._weights_by_program[program]
