"""Imports and names the classes and functions that a user supplies, and reports their exceptions."""

import functools
import hashlib
import importlib
import os
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ovp_jax.errors import InputError, format_suggestion

Factory = Callable[..., Any]

REFERENCE = re.compile(r"(?P<source>.+\.py|\w+(?:\.\w+)*):(?P<name>\w+(?:\.\w+)*)")
FACTORY_NAME = re.compile(r"<(?P<name>\w+).*>")  # stands for a Python object, and cannot be imported

_LIBRARIES = {"ovp_jax", "jax", "jaxlib", "flax", "optax", "numpy", "jaxtyping"}
_sibling_module_names: set[str] = set()


def format_factory_name(factory: Factory) -> str:
    """Returns a name such as "<Net>", or "<Net(depth=3)>" for a partial, that is equal in every process."""
    keywords = factory.keywords if isinstance(factory, functools.partial) else {}
    function = factory.func if isinstance(factory, functools.partial) else factory
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    arguments = [f"{key}={value!r}" for key, value in sorted(keywords.items()) if _is_literal(value)]
    return f"<{name}({', '.join(arguments)})>" if arguments else f"<{name}>"


class _WrappedFactory(functools.partial):
    """Calls a factory, but is hashed and compared by its own identity."""


def wrap_factory(factory: Factory) -> Factory:
    """Returns `factory` as a new cache key, unless it is already wrapped.

    A factory may read global variables, so its traces from an earlier call of the library may be stale.

    Raises:
      InputError: if `factory` is not callable, or is a module instance.
    """
    # Both Linen and NNX modules have the method `sow`.
    if not callable(factory) or (hasattr(factory, "sow") and not isinstance(factory, type)):
        raise InputError(
            "model must be a class or function that returns a Linen or NNX module, "
            f"got an instance of {type(factory).__name__}."
        )
    return factory if isinstance(factory, _WrappedFactory) else _WrappedFactory(factory)


def resolve_reference(reference: str) -> str:
    """Returns `reference` with an absolute path if it is FILE.py:NAME, and otherwise unchanged."""
    match = REFERENCE.fullmatch(reference)
    if not match or not match["source"].endswith(".py"):
        return reference
    return f"{Path(os.path.expanduser(match['source'])).resolve()}:{match['name']}"  # noqa: PTH111


def import_factory(reference: str) -> Factory:
    """Imports a class or function. This runs its module's code, so `reference` must come from the user.

    Args:
      reference: FILE.py:NAME or PACKAGE.MODULE:NAME.

    Returns:
      The object called NAME.

    Raises:
      InputError: if `reference` is malformed, its module is missing or raises, or NAME is not in it.
    """
    if not (match := REFERENCE.fullmatch(resolve_reference(reference))):
        raise InputError(f"Expected FILE.py:NAME or PACKAGE.MODULE:NAME, got {reference!r}.")
    source = match["source"]
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"There is no file {source}.")
    with report_user_errors(f"Importing {source}"):
        value: Any = _run_file(Path(source)) if source.endswith(".py") else _import_module(source)
    for name in match["name"].split("."):
        if not hasattr(value, name):
            names = [key for key, member in vars(value).items() if callable(member) and key[0] != "_"]
            raise InputError(f"{source} has no {name!r}. {format_suggestion(name, names) if names else ''}")
        value = getattr(value, name)
    return value


@contextmanager
def report_user_errors(subject: str) -> Iterator[None]:
    """Converts an exception to a one-line `InputError` that names the user's file and line."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        locations = [
            f" at {frame.f_code.co_filename}:{line_number}"
            for frame, line_number in traceback.walk_tb(error.__traceback__)
            if _is_user_frame(frame)
        ]
        message = str(error).strip().partition("\n")[0][:400]
        if isinstance(error, SyntaxError):
            locations, message = [f" at {error.filename}:{error.lineno}"], error.msg
        raise InputError(
            f"{subject} raised {type(error).__name__}{''.join(locations[-1:])}: {message}"
        ) from error


def _import_module(name: str) -> types.ModuleType:
    if str(Path.cwd()) not in sys.path:  # `python -m` adds it, but the `ovp` script does not
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _run_file(path: Path) -> types.ModuleType:
    """Runs a file as a module that can import its siblings, and its own package if it is in one."""
    root = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
    directories = list(dict.fromkeys([str(root), str(path.parent)]))
    sys.path[:] = directories + [entry for entry in sys.path if entry not in directories]
    while _sibling_module_names:  # another file's siblings may have the same names
        sys.modules.pop(_sibling_module_names.pop(), None)
    importlib.invalidate_caches()

    module = types.ModuleType(f"_ovp_model_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__, module.__package__ = str(path), ".".join(path.parent.relative_to(root).parts)
    sys.modules[module.__name__] = module  # dataclasses look up their module
    loaded_names = set(sys.modules)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        for name in set(sys.modules) - loaded_names:
            package = name.partition(".")[0]
            stems = [Path(directory, package) for directory in directories if package not in loaded_names]
            if any(stem.is_dir() or stem.with_suffix(".py").exists() for stem in stems):
                _sibling_module_names.add(name)
    return module


def _is_user_frame(frame: types.FrameType) -> bool:
    file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and package in sys.stdlib_module_names
    return not (package in _LIBRARIES or is_standard or file.startswith("<"))


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    return isinstance(value, int | float | str | None)
