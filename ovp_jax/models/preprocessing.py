"""Converts uint8 images to a network's input, in both training and serving."""

from typing import Annotated, Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from ovp_jax._utils.resizing import Interpolation, Resizing

MIN_SIDE = 32  # VGG halves the feature map five times

_Side = Annotated[int, Field(ge=1, le=2**14)]


class Preprocessing(BaseModel):
    """Crops the center, pads images smaller than `min_size` with black, then standardizes each channel.

    Attributes:
      image_shape: the height, width and channels of the images that the model takes.
      mean: the mean of each channel, from 0 to 255. Three values broadcast grayscale images to RGB.
      std: the standard deviation of each channel, on the same scale.
      crop_fraction: the central fraction of each side that the network receives; timm's `crop_pct`.
      interpolation: the resizing filter.
      min_size: the minimum height and width of the network's input.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    image_shape: tuple[_Side, _Side, _Side]
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]
    crop_fraction: float = Field(default=1.0, gt=0, le=1)
    interpolation: Interpolation = "bicubic"
    min_size: _Side = MIN_SIDE

    @model_serializer(mode="wrap")
    def _omit_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omits default values, so that release 0.3.1 can read files that use no optional field."""
        fields = type(self).model_fields
        return {name: value for name, value in serialize(self).items() if value != fields[name].default}

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if len(self.mean) != len(self.std) or self.image_shape[-1] not in (1, len(self.mean)):
            raise ValueError(
                f"mean={self.mean} and std={self.std} need one value for each channel "
                f"of image_shape={self.image_shape}"
            )
        return self

    @property
    def cropped_shape(self) -> tuple[int, int]:
        """The height and width after the center crop."""
        return self.resizing.cropped_shape

    @property
    def crop_slices(self) -> tuple[slice, slice]:
        """The rows and columns of the center crop, rounded as by torchvision."""
        (top, left), (height, width) = (
            self.resizing.get_crop_offsets(*self.image_shape[:2]),
            self.cropped_shape,
        )
        return slice(top, top + height), slice(left, left + width)

    @property
    def square_size(self) -> int | None:
        """The height and width after the center crop, or None if they differ."""
        height, width = self.cropped_shape
        return height if height == width else None

    @property
    def resizing(self) -> Resizing:
        """The size and interpolation that produce images of `image_shape`."""
        return Resizing(*self.image_shape[:2], self.interpolation, self.crop_fraction)

    @property
    def padding(self) -> list[tuple[int, int]]:
        """The (before, after) padding along the height and the width, in pixels."""
        total_padding = [max(0, self.min_size - side) for side in self.cropped_shape]
        return [(pixels // 2, pixels - pixels // 2) for pixels in total_padding]

    @property
    def output_shape(self) -> tuple[int, int, int]:
        """The height, width and channels of the network's input."""
        height, width = (max(side, self.min_size) for side in self.cropped_shape)
        return height, width, len(self.mean)

    def __call__(self, images: UInt8[Array, "n h w c"]) -> Float[Array, "n padded_h padded_w c"]:
        """Converts images to the network's input.

        Args:
          images: a uint8 batch of images of `image_shape`.

        Returns:
          A float32 batch of inputs of `output_shape`.
        """
        if self.crop_fraction < 1:
            images = images[:, *self.crop_slices]
        padded = jnp.pad(images, [(0, 0), *self.padding, (0, 0)]).astype(jnp.float32)
        mean, std = (np.array(values, np.float32).reshape(1, 1, 1, -1) for values in (self.mean, self.std))
        return (padded - mean) / std
