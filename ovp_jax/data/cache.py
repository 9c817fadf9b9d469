"""On-disk cache of decoded datasets, so that each is decoded once and need not fit in memory.

An entry records the stamp (version identifier) of its source files. A stale or corrupt entry is a cache
miss and is replaced. Writing an entry evicts the least recently used ones.
"""

import hashlib
import logging
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

from ovp_jax._utils.files import get_cache_directory, remove_temporary_files, replace_atomically
from ovp_jax.data import store
from ovp_jax.data.checks import check_disk_space
from ovp_jax.data.decoding import decode_examples
from ovp_jax.data.examples import Request, Source
from ovp_jax.errors import InputError

DEFAULT_LIMIT_GIB = 10

_DECODER_VERSION = 2  # increment whenever the decoded arrays change for the same files
_ENTRY_PATTERN = re.compile(r"(?:\.\d+\.)?(.*-[0-9a-f]{16})\.(?:images|lock)", re.DOTALL)
_CACHE_DIRECTORY_HINT = "Set OVP_CACHE_DIR to another directory."

logger = logging.getLogger(__name__)


def load_cached(source: Source, request: Request) -> store.Store:
    """Returns the decoded images of `source`, decoding and caching them on a cache miss."""
    path = source.path.resolve()
    key = _compute_key(str(path), request)
    entry = get_cache_directory() / "data" / f"{path.name[:40]}-{key[:16]}.images"
    if cached := _read_entry(entry, source):
        return cached
    with ExitStack() as stack:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
            remove_temporary_files(entry)
        except OSError as error:
            logger.warning("The decoded images will not be cached (%s). %s", error, _CACHE_DIRECTORY_HINT)
            return _decode_source(source, request, None)
        # Another process may have written the entry while this one waited for the lock.
        return _read_entry(entry, source) or _decode_source(source, request, entry)


def _read_entry(entry: Path, source: Source) -> store.Store | None:
    """Returns the contents of `entry`, or None if it is missing, stale or corrupt."""
    with suppress(OSError, ValueError), entry.open("rb") as file:
        cached = store.read_store(file, _compute_key(source.compute_stamp()))
        with suppress(OSError):  # the cache may be read-only
            os.utime(entry)  # eviction orders the entries by modification time
        return cached
    return None


def _decode_source(source: Source, request: Request, entry: Path | None) -> store.Store:
    """Decodes `source` into `entry`, or if that is None into a temporary file that the result keeps alive."""
    examples = source.read_examples()
    stamp = _compute_key(source.compute_stamp())  # after read_examples, which may prepare TFDS files
    directory = entry.parent if entry else Path(tempfile.gettempdir())
    try:
        with ExitStack() as stack:
            if entry:
                entry.unlink(missing_ok=True)  # frees the stale entry's disk space
                file = stack.enter_context(stack.enter_context(replace_atomically(entry)).open("w+b"))
            else:
                file = stack.enter_context(tempfile.TemporaryFile())
            decode_examples(file, partial(_reserve_space, directory, entry), examples, request, stamp)
            return store.read_store(file, stamp)
    except OSError as error:
        raise InputError(
            f"Cannot write the decoded images to {directory}: {error.strerror}. {_CACHE_DIRECTORY_HINT}"
        ) from error


def _reserve_space(directory: Path, new_entry: Path | None, byte_count: int) -> None:
    """Evicts entries until `byte_count` more bytes fit the limit. Raises if they do not fit the disk."""
    if new_entry:
        sizes = _get_entry_sizes(directory)
        sizes.pop(new_entry, None)
        excess_bytes = sum(sizes.values()) + byte_count - _get_limit_bytes()
        for entry, size in sizes.items():
            # The most recent entry stays, so that evaluating does not evict a large training set.
            is_over_limit = excess_bytes > 0 and entry != next(reversed(sizes))
            is_disk_full = 0 < byte_count - shutil.disk_usage(directory).free <= sum(sizes.values())
            if (is_over_limit or is_disk_full or not size) and _evict_entry(entry):
                excess_bytes -= size
    check_disk_space(byte_count, directory)


def _get_entry_sizes(directory: Path) -> dict[Path, int]:
    """Returns each entry's byte count, least recently used first. An unfinished entry counts as 0."""
    entry_stats = []
    for name in {match[1] for path in directory.iterdir() if (match := _ENTRY_PATTERN.fullmatch(path.name))}:
        entry = directory / f"{name}.images"
        try:
            entry_stat = entry.stat()
            entry_stats.append((entry_stat.st_mtime_ns, entry, entry_stat.st_size))
        except OSError:
            entry_stats.append((0, entry, 0))
    return {entry: size for _, entry, size in sorted(entry_stats)}


def _evict_entry(entry: Path) -> bool:
    """Deletes `entry` unless a process is writing it. A process that has mapped it is unaffected."""
    lock_path = entry.with_suffix(".lock")
    with suppress(OSError), FileLock(lock_path, blocking=False):  # filelock.Timeout is an OSError
        remove_temporary_files(entry)
        entry.unlink(missing_ok=True)
        lock_path.unlink(missing_ok=True)
        return True
    return False


def _get_limit_bytes() -> float:
    text = os.environ.get("OVP_DATA_CACHE_GIB") or str(DEFAULT_LIMIT_GIB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise InputError(f"OVP_DATA_CACHE_GIB must be a non-negative number, but is {text!r}.")


def _compute_key(*components: object) -> str:
    return hashlib.sha256(repr((_DECODER_VERSION, components)).encode()).hexdigest()
