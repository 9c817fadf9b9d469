"""Enables JAX's persistent compilation cache, bounds its size, and replaces its corrupt entries."""

import glob
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from ovp_jax._utils.files import SHA256_GLOB, evict_least_recently_used

MAX_CACHE_BYTES = 2**30

_READ_ERROR_PATTERN = r"Error reading persistent compilation cache entry for '(.*?)'"


def enable_compilation_cache(directory: Path) -> None:
    """Caches compiled programs in `directory`, after reducing it to `MAX_CACHE_BYTES`."""
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # With jax_compilation_cache_max_size, one entry without an access-time file makes every write fail.
    with suppress(OSError):
        evict_least_recently_used(directory, f"*-{SHA256_GLOB}-cache", MAX_CACHE_BYTES)
    _delete_entries_on_read_error(directory)


def _delete_entries_on_read_error(directory: Path) -> None:
    """JAX never overwrites an entry, and reports a corrupt one only by a warning that names the program.

    Deleting that program's entries during the warning lets JAX store the result of its recompilation.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if match := re.match(_READ_ERROR_PATTERN, str(message)):
            with suppress(OSError):
                for entry in directory.glob(f"{glob.escape(match[1])}-*"):
                    entry.unlink(missing_ok=True)
                return
        show_warning(message, *args, **kwargs)

    warnings.filterwarnings("always", _READ_ERROR_PATTERN)
    warnings.showwarning = handle_warning
