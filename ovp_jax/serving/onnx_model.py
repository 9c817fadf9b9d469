"""Runs an exported ONNX classifier with onnxruntime. It imports neither JAX nor the onnx package."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np
import onnxruntime

from ovp_jax._utils.resizing import Interpolation, Resizing
from ovp_jax.errors import InputError
from ovp_jax.serving.training_record import TrainingRecord

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

MAX_BATCH_PIXELS = 2**16  # a larger batch is no faster, since its feature maps exceed the CPU's caches

_LOG_FATAL_ONLY = 4  # onnxruntime otherwise prints each error that it also raises


def create_session(content: bytes, thread_count: int = 0) -> onnxruntime.InferenceSession:
    """Returns a CPU session for the ONNX file `content`. A `thread_count` of 0 uses every allowed core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or _get_default_thread_count()
    options.log_severity_level = _LOG_FATAL_ONLY
    # Threads that spin between calls take the cores from image decoding and from other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)


def _get_default_thread_count() -> int:
    """Returns 0, for onnxruntime's default, unless that would override the process's CPU affinity."""
    allowed_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if allowed_count == os.cpu_count() else allowed_count


class OnnxModel:
    """A `Classifier` from the ONNX export of a `Model`, in float32 or INT8.

    Args:
      content: the content of the ONNX file.
      name: the file's name in error messages.

    Raises:
      InputError: if `content` is corrupt, or is not such an export.
    """

    def __init__(self, content: bytes, name: str | Path = "The export") -> None:
        try:
            self._session = create_session(content)
            metadata = self._session.get_modelmeta().custom_metadata_map
        except Exception as error:  # onnxruntime's exceptions have no common base class
            reason = str(error).strip().partition("\n")[0].rpartition(" : ")[2].rstrip(".")
            raise InputError(f"{name} is corrupt, or is not an ONNX file ({reason:.200}).") from None
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        signature = [(tensor.name, tensor.type, len(tensor.shape)) for tensor in (*inputs, *outputs)]
        expected_signature = [("images", "tensor(uint8)", 4), ("logits", "tensor(float)", 2)]
        if "class_names" not in metadata or signature != expected_signature:
            raise InputError(
                f"{name} lacks the class names or the uint8 input of a classifier that ovp_jax exported. "
                "Pass a file that the export command wrote."
            )
        try:
            _, height, width, channels = inputs[0].shape
            self.image_shape = int(height), int(width), int(channels)
            self.class_names = tuple(map(str, json.loads(metadata["class_names"])))
            # Release 0.3.1 stored only the class names, and had bicubic interpolation and no crop.
            interpolation = json.loads(metadata.get("interpolation", '"bicubic"'))
            crop_fraction = float(metadata.get("crop_fraction", 1))
            self.training_record = TrainingRecord.from_json(json.loads(metadata.get("training_record", "{}")))
            is_resizing_valid = interpolation in get_args(Interpolation) and 0 < crop_fraction <= 1
            if not is_resizing_valid or len(self.class_names) != outputs[0].shape[1]:
                raise ValueError
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{name} is corrupt: its metadata is invalid. Export it again.") from None
        self.resizing = Resizing(height, width, interpolation, crop_fraction)
        self.batch_size = max(1, MAX_BATCH_PIXELS // (height * width))

    def __call__(self, images: UInt8[np.ndarray, "n h w c"]) -> Float[np.ndarray, "n classes"]:
        """Returns the logits of one or more `images`, computed in batches of at most `batch_size`."""
        batches = np.split(images, range(self.batch_size, len(images), self.batch_size))
        return np.concatenate([self._session.run(["logits"], {"images": batch})[0] for batch in batches])
