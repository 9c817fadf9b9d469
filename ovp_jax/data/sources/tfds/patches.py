"""Patches that let TFDS builders run without TensorFlow. Each lasts for one `with` block."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from tensorflow_datasets.core import file_adapters
from tensorflow_datasets.core.download import extractor
from tensorflow_datasets.core.features import image_feature
from tensorflow_datasets.image_classification import cifar, mnist

from ovp_jax.data.images import to_pillow
from ovp_jax.data.sources.tfds.records import write_records


@contextmanager
def patch_tensorflow_calls() -> Iterator[None]:
    """Replaces the TensorFlow calls of the CIFAR and MNIST builders with equivalents that do not need it."""
    tf = SimpleNamespace(
        io=SimpleNamespace(gfile=SimpleNamespace(GFile=open)), compat=SimpleNamespace(as_text=os.fsdecode)
    )
    with (
        patch.object(extractor, "tf", tf),
        patch.object(cifar, "tf", tf),
        patch.object(mnist, "tf", tf),
        patch.object(image_feature._ImageEncoder, "_encode_image", staticmethod(_encode_png)),
        patch.object(file_adapters.TfRecordFileAdapter, "write_examples", _write_examples),
    ):
        yield


def _encode_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    to_pillow(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _write_examples(path: os.PathLike[str], examples: Iterable[tuple[Any, bytes]]) -> None:
    write_records(Path(path), (record for _, record in examples))
