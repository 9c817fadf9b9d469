"""Decodes sequences of image files in order, using a thread pool for large files."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ovp_jax._utils.resizing import Resizing
from ovp_jax.data.checks import describe_narrow_range
from ovp_jax.data.images import ImageFile, Pixels, convert_channels, decode_image, format_dimensions
from ovp_jax.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import UInt8

_THREAD_COUNT = min(os.cpu_count() or 1, 8)  # each thread holds one full-size image in memory
_THREADING_THRESHOLD_BYTES = 8_000  # smaller files decode mostly under the GIL, so threads do not help

T = TypeVar("T")

logger = logging.getLogger(__name__)


def read_batch(
    paths: Sequence[str | os.PathLike[str]], image_shape: tuple[int, int, int], resize: bool | Resizing
) -> UInt8[np.ndarray, "count height width channels"]:
    """Decodes image files into a batch, with the preprocessing used in training.

    Args:
      paths: the image files.
      image_shape: the model's input shape, as (height, width, channels).
      resize: whether to resize images of another size. Pass a model's `spec.preparation.resizing`
        to also apply its interpolation and rounding.

    Returns:
      A uint8 array of shape `(len(paths), *image_shape)`.

    Raises:
      InputError: if a file is unreadable, or has another size and `resize` is False. The message lists
        every such file.
    """
    images = np.empty((len(paths), *image_shape), np.uint8)
    for index, (pixels, _) in enumerate(read_model_inputs(paths, image_shape, resize)):
        images[index] = pixels
    return images


def read_model_inputs(
    paths: Iterable[str | os.PathLike[str]], image_shape: tuple[int, int, int], resize: bool | Resizing
) -> Iterator[tuple[Pixels, str]]:
    """Yields the pixels and name of each file, decoded as by `read_batch`."""
    height, width, channels = image_shape
    size = resize if isinstance(resize, Resizing) else Resizing(height, width) if resize else None
    maxima_16_bit: dict[str, int] = {}

    def read_input(file: ImageFile, name: str) -> Pixels:
        pixels, _, maximum = decode_image(file, name, size, with_digest=False)
        if maximum:
            maxima_16_bit[name] = maximum
        if pixels.shape[:2] != (height, width):
            raise InputError(
                f"{name}: the image size is {format_dimensions(pixels.shape)}, "
                f"but the model expects {format_dimensions(image_shape)} (HxW)"
            )
        return convert_channels(pixels, channels)

    yield from read_images(((path, str(path)) for path in paths), read_input)
    if message := describe_narrow_range(maxima_16_bit):  # not an error: a small batch may be dark
        logger.warning("%s", message)


def read_images(
    files: Iterable[tuple[ImageFile, str]], read: Callable[[ImageFile, str], T]
) -> Iterator[tuple[T, str]]:
    """Yields `(read(file, name), name)` for each readable file, then raises one InputError for all others."""
    error_messages = []
    for get_result, name in _prefetch_images(files, read):
        try:
            yield get_result(), name
        except InputError as error:
            error_messages.append(str(error))
    if error_messages:
        raise InputError("\n  ".join(["Cannot load these files. Repair or remove them:", *error_messages]))


def _prefetch_images(
    files: Iterable[tuple[ImageFile, str]], read: Callable[[ImageFile, str], T]
) -> Iterator[tuple[Callable[[], T], str]]:
    """Yields a function that returns each file's result. The prefetch queue is bounded to limit memory."""
    pending: deque[tuple[Callable[[], T], str]] = deque()
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for file, name in files:
            task = partial(read, file, name)
            pending.append((pool.submit(task).result if _is_large_file(file) else task, name))
            if len(pending) > 2 * _THREAD_COUNT:
                yield pending.popleft()
        yield from pending


def _is_large_file(file: ImageFile) -> bool:
    try:
        return (len(file) if isinstance(file, bytes) else os.path.getsize(file)) > _THREADING_THRESHOLD_BYTES  # noqa: PTH202
    except OSError:
        return False  # decoding the file reports the error
