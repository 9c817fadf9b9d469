"""A trained plain network, with the preprocessing and class names that it needs to classify raw images."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float, UInt8

from ovp_jax._utils.files import compute_checksum
from ovp_jax._utils.resizing import Resizing
from ovp_jax.errors import InputError
from ovp_jax.models.adapters import ModelAdapter
from ovp_jax.models.spec import ModelSpec
from ovp_jax.serving.runtime import Runtime
from ovp_jax.serving.training_record import TrainingRecord


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained classifier that maps any number of uint8 NHWC images to logits.

    Attributes:
      spec: the architecture, preprocessing and class names.
      variables: collapsed "params", and any other collections such as "batch_stats", for `adapter`.
      training_record: the images that it was trained on; None unless ovp_jax trained or saved it.
    """

    spec: ModelSpec
    variables: Any
    training_record: TrainingRecord | None = None

    @property
    def adapter(self) -> ModelAdapter:
        """The functions that initialize and apply the model."""
        return self.spec.create_adapter()

    @property
    def class_names(self) -> tuple[str, ...]:
        """The class of each logit."""
        return self.spec.class_names

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The height, width and channels of the images that the model takes."""
        return self.spec.preparation.image_shape

    @property
    def resizing(self) -> Resizing:
        """The size and interpolation that produce images of `image_shape`."""
        return self.spec.preparation.resizing

    @property
    def batch_size(self) -> int:
        """The maximum number of images in a batch: a power of two, smaller for larger images."""
        return self._runtime.max_batch_size

    def __call__(self, images: UInt8[np.ndarray | Array, "n h w c"]) -> Float[np.ndarray, "n classes"]:
        """Computes logits, in batches of at most `batch_size` images.

        Args:
          images: uint8 NHWC images of shape `spec.preparation.image_shape`.

        Returns:
          The float32 logits, one row for each image.

        Raises:
          InputError: if `images` has another dtype or shape.
        """
        images, shape = np.asarray(images), self.image_shape
        if images.dtype != np.uint8 or images.shape[1:] != shape:
            raise InputError(
                f"The model expects uint8 images of shape (N, {', '.join(map(str, shape))}), from 0 to 255, "
                f"but images has dtype {images.dtype} and shape {images.shape}. "
                "Use ovp_jax.data.read_batch to read image files in that format."
            )
        starts = range(0, len(images), self.batch_size)
        logits = [self._runtime(images[start : start + self.batch_size]) for start in starts]
        return np.concatenate([np.empty((0, len(self.class_names)), np.float32), *logits])

    @cached_property
    def _runtime(self) -> Runtime:
        return Runtime(self)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the variables by path, as contiguous arrays, since safetensors corrupts any others."""
        arrays = traverse_util.flatten_dict(self.variables, sep="/")
        return {path: np.asarray(array, order="C") for path, array in arrays.items()}

    def compute_fingerprint(self) -> str:
        """Returns a checksum of the variables, the class names, and the preprocessing mean and std."""
        return compute_checksum(
            self.to_arrays(), [self.class_names, self.spec.preparation.mean, self.spec.preparation.std]
        )

    def __repr__(self) -> str:
        return f"Model({self.spec!r})"
