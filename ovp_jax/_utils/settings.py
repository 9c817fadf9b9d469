"""Reads and validates the TOML settings of configs and study plans."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ovp_jax.errors import InputError, format_suggestion

MAX_FILE_BYTES = 2**20

ModelT = TypeVar("ModelT", bound=BaseModel)


def read_settings(source: str | os.PathLike[str], presets: Mapping[str, Path]) -> dict[str, Any]:
    """Parses the preset or TOML file `source`, or raises `InputError` if it is missing or invalid."""
    path = presets.get(str(source), Path(source))
    if not path.is_file():
        files = [str(file) for file in path.parent.glob("*.toml")]
        raise InputError(
            f"No preset or file is named {str(source)!r}. "
            f"{format_suggestion(str(source), [*presets, *files])}"
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} exceeds the 1 MiB size limit for a config.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None


def validate_settings(
    model_class: type[ModelT], settings: Mapping[str, Any], context: str, strict: bool = True
) -> ModelT:
    """Returns a `model_class` instance, or raises a one-line `InputError` for the first invalid setting."""
    values = {key: os.fspath(value) if isinstance(value, Path) else value for key, value in settings.items()}
    try:
        return model_class.model_validate(values, strict=strict)
    except ValidationError as error:
        first_error = error.errors()[0]
    key = str(first_error["loc"][0])
    if first_error["type"] == "extra_forbidden":
        raise InputError(
            f"{context}Unknown setting {key!r}. {format_suggestion(key, model_class.model_fields)}"
        )
    if first_error["type"] == "missing":
        raise InputError(f"{context}{key!r} is missing.")
    reason = first_error["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    raise InputError(f"{context}Invalid {key}: {first_error['input']!r}. {reason}")
