"""The platform whose formulation the operations use."""

from contextlib import AbstractContextManager

import jax

from ovp_jax.errors import InputError, format_suggestion

PLATFORMS = ("cpu", "gpu", "portable")

_platform = jax.make_user_context()


def use_platform(platform: str) -> AbstractContextManager[None]:
    """Selects the formulation of the operations in this thread, in place of that for JAX's default backend.

    The setting is part of the cache key of `jax.jit`. It does not select the device that runs the program.

    >>> with use_platform("gpu"):
    ...     is_cpu_backend()
    False

    Args:
      platform: "cpu", "gpu", or "portable" for standard `lax` operations on NHWC feature maps.

    Returns:
      A context manager.

    Raises:
      InputError: if `platform` is unknown.
    """
    if platform not in PLATFORMS:
        raise InputError(f"Unknown platform {platform!r}. {format_suggestion(platform, PLATFORMS)}")
    return _platform(platform)


def get_platform() -> str:
    """Returns the argument of the enclosing `use_platform`, or else JAX's default backend."""
    return _platform.value or jax.default_backend()


def is_cpu_backend() -> bool:
    """Returns whether the operations use their CPU formulation."""
    return get_platform() == "cpu"


def is_gpu_backend() -> bool:
    """Returns whether the operations use their GPU formulation."""
    return get_platform() == "gpu"
