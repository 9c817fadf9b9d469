"""Runs each batch of a `Model` on the faster of onnxruntime and XLA.

On a CPU, onnxruntime is faster, and starts sooner, except where Winograd convolution dominates the run time.
`benchmarks/benchmark_serving.py` times the result.
"""

from __future__ import annotations

import logging
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ovp_jax import ops
from ovp_jax.errors import InputError
from ovp_jax.inference.runner import InferenceRunner, are_identical_leaves

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

    from ovp_jax.serving.model import Model
    from ovp_jax.serving.onnx_model import OnnxModel

MIN_WINOGRAD_BATCH_SIZE = 64  # larger images have smaller batches, on which onnxruntime is faster

logger = logging.getLogger(__name__)


class Runtime:
    """Computes the logits of `model`. Each backend caches the weights until a variable is replaced."""

    def __init__(self, model: Model) -> None:
        self._model = replace(model)  # a reference cycle would delay freeing the weights
        self._runner = InferenceRunner(model.adapter, model.spec.preparation)
        self._export_lock = threading.Lock()
        self._exported_leaves: list[Any] | None = None
        self._onnx_model: OnnxModel | None = None

    def __reduce__(self) -> tuple[type[Runtime], tuple[Model]]:
        """Omits the backends from a copy, since a session and a lock cannot be copied."""
        return Runtime, (self._model,)

    @property
    def max_batch_size(self) -> int:
        return self._runner.max_batch_size

    def __call__(self, images: UInt8[np.ndarray, "n h w c"]) -> Float[np.ndarray, "n classes"]:
        """Returns the logits of 1 to `max_batch_size` images."""
        prefers_onnx = ops.is_cpu_backend() and not self._is_winograd_faster(len(images))
        if prefers_onnx and (onnx_model := self._update_onnx_model()):
            return onnx_model(images)
        padding = self._runner.get_padded_batch_size(len(images)) - len(images)
        padded = np.pad(images, [(0, padding), (0, 0), (0, 0), (0, 0)]) if padding else images
        return np.asarray(self._runner(self._model.variables, padded))[: len(images)]

    def _is_winograd_faster(self, image_count: int) -> bool:
        """Returns whether the batch is full and large, and most kernel weights are outside 1x1 layers."""
        if not image_count == self.max_batch_size >= MIN_WINOGRAD_BATCH_SIZE:
            return False
        kernels = [leaf for leaf in jax.tree.leaves(self._model.variables) if np.ndim(leaf) == 4]
        spatial_weight_count = sum(kernel.size for kernel in kernels if kernel.shape[:2] != (1, 1))
        return 2 * spatial_weight_count > sum(kernel.size for kernel in kernels)

    def _update_onnx_model(self) -> OnnxModel | None:
        """Returns the ONNX model, after converting the current variables if they are new."""
        leaves = jax.tree.leaves(self._model.variables)
        with self._export_lock:
            if self._exported_leaves is None or not are_identical_leaves(leaves, self._exported_leaves):
                self._onnx_model, self._exported_leaves = _convert_to_onnx(self._model), leaves
            return self._onnx_model


def _convert_to_onnx(model: Model) -> OnnxModel | None:
    """Returns None if `model` has no ONNX export, as when it contains a loop."""
    from ovp_jax.serving import exporting
    from ovp_jax.serving.onnx_model import OnnxModel

    try:
        if model.spec.factory is None:  # verification would compile it, and the tests cover its architecture
            return OnnxModel(exporting.serialize_unverified_model(model, "onnx"))
        return OnnxModel(exporting.serialize_model(model, "onnx")[0])
    except InputError as error:
        logger.info("%s runs on XLA, since it has no ONNX export. %s", model.spec.model, error)
        return None
