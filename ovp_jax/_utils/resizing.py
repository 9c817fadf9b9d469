"""How images are resized for a model. `ovp_jax.data` applies it, and a model file stores it."""

import math
from typing import Literal, NamedTuple

Interpolation = Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"]


class Resizing(NamedTuple):
    """Scales an image to cover `height` and `width`, and crops the center.

    If the model then keeps only a `crop_fraction` of each side, as timm's models do, the scaled size and the
    crop's offset are rounded to whole pixels as by torchvision.
    """

    height: int
    width: int
    interpolation: Interpolation = "bicubic"
    crop_fraction: float = 1.0

    @property
    def cropped_shape(self) -> tuple[int, int]:
        """The height and width after the model's crop."""
        # Rounding first keeps a floating-point error from adding a pixel.
        height, width = (math.ceil(round(side * self.crop_fraction, 6)) for side in (self.height, self.width))
        return height, width

    def get_crop_offsets(self, height: int, width: int) -> tuple[int, int]:
        """Returns the first row and column of a central `cropped_shape`, in an image of the given size."""
        cropped_height, cropped_width = self.cropped_shape
        return round((height - cropped_height) / 2), round((width - cropped_width) / 2)
