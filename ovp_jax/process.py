"""Process-wide settings that make training faster. The commands apply them; importing does not."""

import ctypes
import functools
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from ovp_jax._utils.compilation_cache import enable_compilation_cache
from ovp_jax._utils.files import get_cache_directory

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def tune_process() -> None:
    """Configures the process to reuse freed memory and compiled programs.

    Call it before JAX computes anything.
    """
    retain_freed_memory()
    # Otherwise a CPU step may start before the previous one frees its temporary buffer, doubling the memory.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        enable_compilation_cache(get_cache_directory() / "compiled")


def retain_freed_memory() -> None:
    """Stops glibc from returning each step's temporary buffer to the OS, which causes slow page faults."""
    if glibc := _load_glibc():
        for setting, value in [(_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)]:
            glibc.mallopt(setting, value)


class HeapTrimmer:
    """Limits glibc heap growth caused by fragmentation of the training step's temporary buffer.

    Small allocations split the freed buffer, so a later step allocates another, and unused ones accumulate.
    All free memory is therefore released after a step that faults in more than 128 MiB.
    """

    def __init__(self) -> None:
        self._was_released = False

    @contextmanager
    def monitor_step(self) -> Iterator[None]:
        """Wraps one training step, and trims the heap afterwards if the step allocated a new buffer."""
        # The step after a release faults its memory in again, which must not trigger another release.
        initial_bytes, expects_faults, self._was_released = _get_faulted_bytes(), self._was_released, False
        yield
        if _get_faulted_bytes() - initial_bytes > 2**27 and not expects_faults:
            self.release_free_memory()

    def release_free_memory(self) -> None:
        """Returns all free heap memory to the OS."""
        self._was_released = True
        if glibc := _load_glibc():
            glibc.malloc_trim(0)


heap_trimmer = HeapTrimmer()


def _get_faulted_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()


@functools.cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
