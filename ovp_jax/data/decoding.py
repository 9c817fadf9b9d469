"""Decodes a source's examples into a store, with a uniform size and channel count."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

from rich.console import Console
from rich.progress import Progress

from ovp_jax.data import store
from ovp_jax.data.checks import check_labels, describe_narrow_range
from ovp_jax.data.examples import UNSPLIT, Examples, Request
from ovp_jax.data.images import DecodedImage, convert_channels, format_dimensions
from ovp_jax.errors import InputError

logger = logging.getLogger(__name__)


class _RestartDecoding(Exception):
    """Signals that an image needs another size or channel count, so decoding must restart with `request`."""

    def __init__(self, request: Request) -> None:
        self.request = request


def decode_examples(
    file: IO[bytes], reserve_space: Callable[[int], None], examples: Examples, request: Request, stamp: str
) -> None:
    """Writes `examples` to `file`, calling `reserve_space` with the byte count before the first image."""
    if not request.test_only:
        labels = examples.labels
        check_labels({"train": labels[UNSPLIT]} if UNSPLIT in labels else labels, examples.class_names)
    elif UNSPLIT not in examples.labels:
        examples = replace(examples, labels={"test": examples.labels["test"]})
    console = Console(stderr=True)
    while True:
        try:
            with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
                image_count = sum(map(len, examples.labels.values()))
                images = progress.track(
                    _decode_uniform_images(examples, request, image_count, reserve_space),
                    image_count,
                    description="Decoding",
                )
                return store.write_store(file, images, examples, stamp)
        except _RestartDecoding as restart:
            request = restart.request
            file.seek(0)
            file.truncate()


def _decode_uniform_images(
    examples: Examples, request: Request, image_count: int, reserve_space: Callable[[int], None]
) -> Iterator[DecodedImage]:
    """Yields images of one shape, inferred from the first image to avoid a separate pass over the files."""
    shape, first_name = None, None
    maxima_16_bit = {}
    for (pixels, digest, maximum), name in examples.decode_images(list(examples.labels), request.size):
        is_first = shape is None
        if shape is None:
            shape, first_name = (*pixels.shape[:2], request.channels or pixels.shape[-1]), name
        size_differs = pixels.shape[:2] != shape[:2]
        if request.max_size and not request.size and (size_differs or max(shape[:2]) > request.max_size):
            raise _RestartDecoding(replace(request, size=request.max_size))
        if size_differs:
            raise InputError(
                f"The images differ in size: {first_name} is {format_dimensions(shape)} and "
                f"{name} is {format_dimensions(pixels.shape)} (HxW). Set image_size to resize them all."
            )
        if pixels.shape[-1] > shape[-1] and not request.channels:
            raise _RestartDecoding(replace(request, channels=3))
        pixels = convert_channels(pixels, shape[-1])
        if is_first:
            reserve_space(image_count * pixels.size)
        if maximum:
            maxima_16_bit[name] = maximum
        yield DecodedImage(pixels, digest)
    if message := describe_narrow_range(maxima_16_bit):
        if not request.legacy:
            raise InputError(message)
        logger.warning("%s", message)
