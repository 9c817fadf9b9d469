"""Streams the arrays of an .npz file in chunks of rows, whereas NumPy loads an entire array at once."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from ovp_jax.errors import InputError

_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class StoredArray:
    path: Path
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def name(self) -> str:
        return self.member.removesuffix(".npy")

    def iter_chunks(self) -> Iterator[np.ndarray]:
        """Yields consecutive slices along the first axis."""
        row_count, *row_shape = self.shape
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        rows_per_chunk = max(_CHUNK_BYTES // max(row_bytes, 1), 1)
        with _open_archive(self.path) as archive, archive.open(self.member) as file:
            _, is_column_major, _ = _read_header(file)
            extracted = self._extract_to_memmap(file) if is_column_major else None
            for start in range(0, row_count, rows_per_chunk):
                if extracted is None:
                    content = file.read(min(rows_per_chunk, row_count - start) * row_bytes)
                    yield np.frombuffer(content, self.dtype).reshape(-1, *row_shape)
                else:
                    yield np.ascontiguousarray(extracted[start : start + rows_per_chunk])

    def _extract_to_memmap(self, file: IO[bytes]) -> np.ndarray:
        """Extracts a column-major array to a temporary file, since each row spans the entire member."""
        with tempfile.TemporaryFile() as temporary_file:
            shutil.copyfileobj(file, temporary_file)
            temporary_file.flush()
            return np.memmap(temporary_file, self.dtype, "r", shape=self.shape, order="F")


def list_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    """Returns the members of the archive at `path`, keyed by array name."""
    with _open_archive(path) as archive:
        return {member.filename.removesuffix(".npy"): member for member in archive.infolist()}


def open_stored_array(path: Path, member: zipfile.ZipInfo) -> StoredArray:
    with _open_archive(path) as archive, archive.open(member) as file:
        shape, _, dtype = _read_header(file)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} has dtype object, which requires unpickling")
        # This also makes `iter_chunks` read to the member's end, where zipfile verifies its checksum.
        if min(shape, default=0) < 0 or file.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"{member.filename} has a size that does not match its header's shape {shape}")
    return StoredArray(path, member.filename, shape, dtype)


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except Exception as error:  # zipfile, its decompressors and NumPy's header parser raise many types
        raise InputError(
            f"Cannot read {path} as an .npz file ({error}). "
            "Write it with numpy.savez, from arrays of numbers rather than of Python objects."
        ) from error
