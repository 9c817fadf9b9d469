"""Writes the commands' output files without overwriting anything that a user made or edited.

The SHA-256 digest of each output is recorded in the cache. A file with a recorded digest is an unmodified
earlier output, and only such a file is replaced without `--force`.
"""

import hashlib
import itertools
import logging
import os
from contextlib import suppress
from pathlib import Path

from ovp_jax._utils.files import (
    SHA256_GLOB,
    evict_least_recently_used,
    get_cache_directory,
    replace_atomically,
)
from ovp_jax.errors import InputError

MAX_RECORD_BYTES = 2**24  # 4,096 records, at one disk block each

logger = logging.getLogger(__name__)


def check_output(path: Path, suffix: str, force: bool) -> None:
    """Raises `InputError` if `--output path` has another suffix, is not writable, or holds a user's file."""
    if path.is_dir() or not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"Cannot write {path}: --output must be a regular file in an existing directory.")
    if path.suffix and path.suffix.lower() != suffix.lower():
        raise InputError(f"--output must end in {suffix}, but {path} ends in {path.suffix}.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its directory is not writable. Choose another --output.")
    if not force and not _is_replaceable(path):
        raise InputError(
            f"{path} exists and is not a known, unmodified output of ovp, so it is not replaced. "
            "Choose another --output, or pass --force."
        )


def write_output(
    path: Path, content: bytes, *, force: bool = False, is_partial: bool = False, owner: str = ""
) -> None:
    """Writes `content` atomically. A different file at `path` is renamed unless it may be replaced.

    Args:
      path: the output file.
      content: its new content.
      force: whether to replace a file that is not an unmodified earlier output.
      is_partial: whether the command failed in part, in which case no existing file is replaced.
      owner: if set, only a call with the same `owner` may later replace the file, and `--output` may not.
    """
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
        digest = _compute_digest(temporary_path)
        is_different = path.is_file() and _compute_digest(path) != digest
        if is_different and (is_partial or not (force or _is_replaceable(path, owner))):
            move_to_backup(path)
    with suppress(OSError):  # without the record, replacing this file needs --force
        record = _get_record_path(digest, owner)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
        evict_least_recently_used(record.parent, SHA256_GLOB, MAX_RECORD_BYTES)


def move_to_backup(path: Path) -> None:
    """Renames `report.md` to the first unused name of the form `report.backup-1.md`."""
    candidates = (path.with_stem(f"{path.stem}.backup-{index}") for index in itertools.count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    path.rename(backup_path)
    logger.warning("The existing %s was renamed to %s.", path, backup_path.name)


def _is_replaceable(path: Path, owner: str = "") -> bool:
    if not path.exists() or not path.stat().st_size:
        return True
    return _get_record_path(_compute_digest(path), owner).exists()


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_record_path(digest: str, owner: str) -> Path:
    return get_cache_directory() / "outputs" / hashlib.sha256((owner + digest).encode()).hexdigest()
