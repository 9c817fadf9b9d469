"""Atomic file writes, checksums, and the cache directory."""

import glob
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import platformdirs

from ovp_jax.errors import InputError

SHA256_GLOB = "[0-9a-f]" * 64

_DISK_BLOCK_BYTES = 4096


def get_cache_directory() -> Path:
    """Returns the cache directory for decoded data and compiled programs, which are safe to delete."""
    return Path(os.environ.get("OVP_CACHE_DIR") or platformdirs.user_cache_path("ovp_jax"))


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which atomically replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(path: Path) -> None:
    """Deletes the temporary files that killed processes left for `path`. No process may be writing it."""
    for temporary_path in path.parent.glob(f".[0-9]*.{glob.escape(path.name)}"):
        if temporary_path.name.removesuffix(f".{path.name}")[1:].isdecimal():  # a process id
            temporary_path.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def evict_least_recently_used(directory: Path, pattern: str, max_bytes: int) -> None:
    """Deletes the least recently used files that match the glob `pattern` until the rest fit in `max_bytes`.

    Other files stay, since OVP_CACHE_DIR may name a directory that also holds a user's files.
    """
    entries = []
    for path in directory.glob(pattern):
        with suppress(FileNotFoundError):  # another process evicted it
            status = path.stat()
            entries.append((max(status.st_atime_ns, status.st_mtime_ns), status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += max(size, _DISK_BLOCK_BYTES)
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)


def compute_checksum(arrays: Mapping[str, np.ndarray], metadata: Any) -> str:
    """Returns a digest of `arrays` and their JSON `metadata`. It detects corruption, not tampering."""
    array_checksums = {
        name: (array.shape, array.dtype.name, google_crc32c.value(np.ascontiguousarray(array)))
        for name, array in arrays.items()
    }
    return hashlib.sha256(json.dumps([array_checksums, metadata], sort_keys=True).encode()).hexdigest()[:16]


def check_format_version(version: int, max_version: int, path: Path) -> None:
    """Raises `InputError` if the format of `path` is newer than this release."""
    if version > max_version:
        raise InputError(
            f"{path} has format version {version}, but this release supports up to {max_version}. "
            "Upgrade ovp_jax."
        )
