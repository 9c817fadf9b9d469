"""The interface that the commands need of a trained model, whichever runtime executes it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np

from ovp_jax._utils.resizing import Resizing
from ovp_jax.serving.training_record import TrainingRecord

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8


class Classifier(Protocol):
    """A `Model` or an `OnnxModel`. The members are documented in `Model`."""

    @property
    def class_names(self) -> tuple[str, ...]: ...

    @property
    def image_shape(self) -> tuple[int, int, int]: ...

    @property
    def resizing(self) -> Resizing: ...

    @property
    def batch_size(self) -> int: ...

    @property
    def training_record(self) -> TrainingRecord | None: ...

    def __call__(self, images: UInt8[np.ndarray, "n h w c"]) -> Float[np.ndarray, "n classes"]: ...
