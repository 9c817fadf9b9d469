"""Reads and writes TFRecord files, for which TFDS itself requires TensorFlow.

TFRecord is the default format of `tfds.load`, so the data directory can be shared with other projects.
A record is an 8-byte length followed by that many bytes, and each of the two fields has a checksum.
"""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import google_crc32c


def write_records(path: Path, records: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        for record in records:
            for field in (struct.pack("<Q", len(record)), record):
                file.write(field + _compute_masked_crc(field))


def read_records(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while file.peek(1):
            (length,) = struct.unpack("<Q", _read_field(file, 8))
            yield _read_field(file, length)


def _read_field(file: IO[bytes], length: int) -> bytes:
    field = file.read(length)
    if file.read(4) != _compute_masked_crc(field):
        raise OSError(f"{file.name} has a checksum mismatch")
    return field


def _compute_masked_crc(field: bytes) -> bytes:
    crc = google_crc32c.value(field)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
