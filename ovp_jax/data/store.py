"""The file format for decoded images. A store is written sequentially and read through a memory map.

    pixels | two digests per image | one checksum per image | labels | JSON metadata | trailer

The trailer holds the offsets of the digests and the metadata, and a checksum of everything between the
pixels and the trailer. Reading a store verifies that checksum and the checksum of every image.
"""

import json
import mmap
import struct
from array import array
from collections.abc import Iterable
from typing import IO, NamedTuple

import numpy as np

from ovp_jax.data.dataset import Split, compute_image_checksum, compute_image_checksums
from ovp_jax.data.digests import compute_digest
from ovp_jax.data.examples import Examples
from ovp_jax.data.images import DecodedImage

_TRAILER = struct.Struct("=QQI")


class Store(NamedTuple):
    splits: dict[str, Split]
    class_names: tuple[str, ...]
    has_class_names: bool


def write_store(file: IO[bytes], images: Iterable[DecodedImage], examples: Examples, stamp: str) -> None:
    # On a full disk, file.write raises OSError, whereas writing to a memory map raises SIGBUS.
    digests, checksums = array("Q"), array("I")
    for image in images:
        pixels = np.ascontiguousarray(image.pixels)
        file.write(pixels.data)
        digests.extend((image.digest, compute_digest(pixels)))
        checksums.append(compute_image_checksum(pixels))
    metadata = {
        "stamp": stamp,
        "image_shape": pixels.shape,
        "counts": {name: len(split_labels) for name, split_labels in examples.labels.items()},
        "class_names": examples.class_names,
        "has_class_names": examples.has_class_names,
    }
    labels = np.concatenate(list(examples.labels.values()), dtype=np.int32)
    columns = digests.tobytes() + checksums.tobytes() + labels.tobytes()
    index, start = columns + json.dumps(metadata).encode(), file.tell()
    file.write(
        index
        + _TRAILER.pack(start, start + len(columns), compute_image_checksum(np.frombuffer(index, np.uint8)))
    )
    file.flush()


def read_store(file: IO[bytes], stamp: str) -> Store:
    """Memory-maps the store in `file`. The result remains valid after `file` is closed.

    Raises:
      ValueError: if the file is corrupt, or its stamp differs from `stamp`.
    """
    content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    content, trailer = content[: -_TRAILER.size], content[-_TRAILER.size :]
    columns_start, metadata_start, expected_checksum = _TRAILER.unpack(trailer.tobytes().rjust(_TRAILER.size))
    if (
        not columns_start < metadata_start < len(content)
        or compute_image_checksum(content[columns_start:]) != expected_checksum
    ):
        raise ValueError("the store's index is corrupt")
    metadata = json.loads(content[metadata_start:].tobytes())
    if metadata["stamp"] != stamp:
        raise ValueError(f"the store's stamp is {metadata['stamp']}, expected {stamp}")
    pixels = content[:columns_start].reshape(-1, *metadata["image_shape"])
    columns, digest_bytes = content[columns_start:metadata_start].copy(), 16 * len(pixels)
    digests = columns[:digest_bytes].view(np.uint64).reshape(-1, 2)
    checksums, labels = columns[digest_bytes:].view(np.uint32).reshape(2, len(pixels))
    if not np.array_equal(compute_image_checksums(pixels), checksums):
        raise ValueError("the store's pixels are corrupt")

    splits, start = {}, 0
    for name, count in metadata["counts"].items():
        rows = slice(start, start + count)
        splits[name] = Split(pixels[rows], labels[rows].view(np.int32), checksums[rows], None, digests[rows])
        start += count
    return Store(splits, tuple(metadata["class_names"]), metadata["has_class_names"])
