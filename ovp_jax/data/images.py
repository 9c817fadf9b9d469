"""Decodes image files into uint8 arrays and resizes them, for both training and serving."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ovp_jax._utils.resizing import Resizing
from ovp_jax.data import metadata
from ovp_jax.data.digests import compute_bytes_digest, compute_digest
from ovp_jax.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import UInt8

ImageFile = str | os.PathLike[str] | bytes  # a path, or the content of a file
Pixels: TypeAlias = "UInt8[np.ndarray, 'height width channels']"
Size = int | tuple[int, int] | Resizing  # an int is the side of a square, and a pair is (height, width)

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_RAW_MODE_16_BIT_PATTERN = re.compile(r"(RGB|RGBA|LA);16")
_MAX_FULLY_DECODED_PIXELS = 2**20  # a larger JPEG is identified by its compressed pixels
_MAX_SCALED_ASPECT_RATIO = 32  # a longer image is cropped before it is scaled, which bounds the memory


class DecodedImage(NamedTuple):
    """The result of `decode_image`.

    Attributes:
      pixels: the image, resized if requested.
      digest: identifies the image before resizing, regardless of its file name and metadata.
      maximum_16_bit: the highest value of a 16-bit image, rounded up if it has several channels; otherwise 0.
    """

    pixels: Pixels
    digest: int
    maximum_16_bit: int = 0


def read_image(file: ImageFile, name: str | None = None, size: Size | None = None) -> Pixels:
    """Decodes an image to 8 bits, applying its EXIF orientation and compositing transparency over white.

    Args:
      file: a path, or the content of an image file.
      name: the file's name in error messages. Defaults to its path.
      size: if given, the image is resized as in training. See `resize`.

    Returns:
      A uint8 array of shape (height, width, channels), with 1 channel if grayscale and otherwise 3.

    Raises:
      InputError: if the file is unreadable, corrupt or in an unsupported format.
    """
    return decode_image(file, name, size, with_digest=False).pixels


def decode_image(
    file: ImageFile, name: str | None = None, size: Size | None = None, with_digest: bool = True
) -> DecodedImage:
    """Decodes `file` as `read_image` does. The digest is 0 unless `with_digest` is set."""
    name = name or ("the image" if isinstance(file, bytes) else str(file))
    try:
        # Given a path, Pillow memory-maps an uncompressed TIFF and misreads it if it is stored rotated.
        with io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb") as stream:
            try:
                return _decode_stream(stream, size, with_digest)
            except Exception:  # Pillow also raises for malformed or oversized metadata
                stream.seek(0)
                if not stream.read(8).startswith((metadata.PNG_SIGNATURE, metadata.JPEG_SIGNATURE)):
                    raise
                stream.seek(0)
                return _decode_stream(io.BytesIO(metadata.remove_metadata(stream.read())), size, with_digest)
    except UnidentifiedImageError as error:
        format_name = Path(name).suffix[1:].upper() or "image"
        raise InputError(f"{name}: unreadable {format_name} data; convert it to JPEG or PNG") from error
    except Exception as error:  # Pillow's decoders raise many exception types for corrupt data
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def _decode_stream(stream: IO[bytes], size: Size | None, with_digest: bool) -> DecodedImage:
    with Image.open(stream, formats=_FORMATS) as image:
        # A camera's MPO is a JPEG whose additional frames are previews.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise ValueError("the image has several frames; save each frame as a separate file")
        is_jpeg, pixel_count = image.format in ("JPEG", "MPO"), image.width * image.height
        if size is not None:
            # JPEG decodes faster at 1/2 to 1/8 scale. Twice `size` keeps enough detail for resampling.
            min_side = 2 * max(get_resizing(size)[:2])
            image.draft(None, (min_side, min_side))
        # Pillow reduces these to their high byte, and only the raw mode shows the original depth.
        is_truncated = image.format in ("PNG", "TIFF") and bool(
            _RAW_MODE_16_BIT_PATTERN.search(str(image.tile[0].args))
        )
        image.load()
        oriented = _convert_to_8_bit(image)
        if (transposition := metadata.get_transposition(image)) is not None:
            oriented = oriented.transpose(transposition)
        pixels = _resize_to_array(oriented, size)
        if not with_digest:
            digest = 0
        elif is_jpeg and pixel_count > _MAX_FULLY_DECODED_PIXELS:
            stream.seek(0)
            digest = compute_bytes_digest(metadata.get_jpeg_scan_data(stream.read()))
        elif image.width * image.height < pixel_count:  # decoded at a reduced scale
            digest = _decode_stream(stream, None, with_digest).digest
        else:
            digest = compute_digest(pixels if size is None else _resize_to_array(oriented, None))
        if _is_16_bit(image):
            return DecodedImage(pixels, digest, int(np.asarray(image).max()))
        if is_truncated:
            return DecodedImage(pixels, digest, int(np.asarray(image)[..., :3].max()) << 8 | 0xFF)
        return DecodedImage(pixels, digest)


def resize(pixels: Pixels, size: Size) -> Pixels:
    """Scales an image to cover `size`, with antialiasing, and crops the center.

    Args:
      pixels: a uint8 array of shape (height, width, channels).
      size: the side of a square, a (height, width) pair, or a `Resizing`, which also sets the
        interpolation. The default interpolation is bicubic.

    Returns:
      The resized image, or `pixels` itself if it already has that size.
    """
    is_unchanged = get_resizing(size)[:2] == pixels.shape[:2]
    return pixels if is_unchanged else _resize_to_array(to_pillow(pixels), size)


def get_resizing(size: Size) -> Resizing:
    return Resizing(*size) if isinstance(size, tuple) else Resizing(size, size)


def convert_channels(pixels: Pixels, channels: int) -> Pixels:
    """Converts `pixels` to `channels`, by repeating a grayscale channel or taking the luma of RGB."""
    if pixels.shape[-1] == channels:
        return pixels
    return _resize_to_array(to_pillow(pixels).convert("L" if channels == 1 else "RGB"), None)


def to_pillow(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def format_dimensions(shape: tuple[int, ...]) -> str:
    """Returns HxW, as the setting `image_size` takes it, for a `shape` that starts with (height, width)."""
    return f"{shape[0]}x{shape[1]}"


def _is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    if _is_16_bit(image):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow's conversion clips at 255
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed range; save the image as an 8-bit or 16-bit PNG")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _resize_to_array(image: Image.Image, size: Size | None) -> Pixels:
    return np.atleast_3d(np.asarray(image if size is None else _resize_image(image, get_resizing(size))))


def _resize_image(image: Image.Image, resizing: Resizing) -> Image.Image:
    height, width, interpolation, crop_fraction = resizing
    resampling = Image.Resampling[interpolation.upper()]
    if crop_fraction == 1 or max(image.size) > _MAX_SCALED_ASPECT_RATIO * min(image.size):
        return ImageOps.fit(image, (width, height), resampling)
    scaled_width = max(width, height * image.width // image.height)
    scaled_height = max(height, width * image.height // image.width)
    top, left = np.subtract(
        resizing.get_crop_offsets(scaled_height, scaled_width), resizing.get_crop_offsets(height, width)
    ).tolist()
    return image.resize((scaled_width, scaled_height), resampling).crop(
        (left, top, left + width, top + height)
    )
