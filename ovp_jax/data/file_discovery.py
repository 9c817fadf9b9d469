"""Finds the files under a directory, excluding system files, documentation and training output."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR

from ovp_jax.data.checks import format_list
from ovp_jax.errors import InputError

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_DOCUMENTATION_SUFFIXES = (
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".json",
    ".xml",
    ".xmp",
    ".aae",
    ".sh",
    ".py",
    "license",
    "readme",
)
_TOOL_DIRECTORY_PATTERN = re.compile(
    r"\.(git|hg|svn|dvc|idea|vscode|cache|local|config|v?env.*|ipynb_checkpoints|trash.*|.*thumb.*|appledouble"
    r"|picasaoriginals|snapshots?)",
    re.IGNORECASE,
)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Lists image files, searching directories recursively.

    Args:
      paths: image files and directories.

    Returns:
      The sorted paths of the given files and of the images under the given directories, without duplicates.

    Raises:
      InputError: if a path does not exist, a directory is unreadable, or no image is found.
    """
    input_paths = [Path(path) for path in paths]
    if missing_paths := [str(path) for path in input_paths if not os.path.exists(path)]:  # noqa: PTH110, never raises
        raise InputError(f"No such file or directory: {format_list(missing_paths)}.")
    image_paths = {path for path in input_paths if not path.is_dir()}
    for directory in set(input_paths) - image_paths:
        image_paths.update(
            directory / name for name, _ in walk_files(directory) if not is_documentation_file(name)
        )
    if not image_paths:
        raise InputError(
            f"There are no images in {format_list([str(path) for path in input_paths]) or 'no paths'}."
        )
    return sorted(image_paths)


def is_documentation_file(name: str) -> bool:
    """Returns whether `name` has a known non-image suffix. Other files must decode or are reported."""
    return name.lower().endswith(_DOCUMENTATION_SUFFIXES)


def list_entries(directory: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the name and stat of each non-hidden entry of `directory`, sorted, except training output."""
    # A directory file descriptor avoids resolving the full path for every file.
    descriptor, name = None, ""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        for name in sorted(os.listdir(descriptor)):  # noqa: PTH208
            if name[0] != "." and name.lower() not in _SYSTEM_FILES:
                file_stat = os.stat(name, dir_fd=descriptor)
                is_output = False
                # lost+found is unreadable, and may be a sibling of the splits.
                with suppress(PermissionError):
                    is_output = S_ISDIR(file_stat.st_mode) and _is_training_output(directory / name)
                if not is_output:
                    yield name, file_stat
    except OSError as error:
        raise InputError(f"Cannot read {directory / name}: {error.strerror}. Repair or remove it.") from error
    finally:
        if descriptor is not None:
            os.close(descriptor)


def list_subdirectories(directory: Path) -> list[str]:
    """Returns the sorted names of the subdirectories, including hidden ones that no known tool writes."""
    with os.scandir(directory) as children:
        names = sorted(child.name for child in children if child.is_dir())
    return [
        name
        for name in names
        if name.lower() not in _SYSTEM_FILES and not _TOOL_DIRECTORY_PATTERN.fullmatch(name)
    ]


def _is_training_output(directory: Path, depth: int = 3) -> bool:
    """Returns whether `directory` is a run or study directory, or contains only those, up to `depth` deep."""
    for names in (("config.toml", ".lock"), ("config.toml", "metrics.jsonl"), ("study.json", "runs")):
        if all((directory / name).exists() for name in names):
            return True
    is_output = directory.name == "runs"  # a run that was interrupted early may leave empty directories
    with os.scandir(directory) as children:
        for child in children:
            if (
                child.name[0] == "."
                or child.name.lower() in _SYSTEM_FILES
                or is_documentation_file(child.name)
            ):
                continue
            if not (depth and child.is_dir()):
                return False
            if _is_training_output(Path(child), depth - 1):
                is_output = True
            elif any(name[0] != "." for name in os.listdir(child)):  # noqa: PTH208
                return False
    return is_output


def walk_files(directory: Path, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yields `prefix` plus the relative path, and the stat, of each non-hidden file under `directory`."""
    for name, file_stat in list_entries(directory):
        if S_ISDIR(file_stat.st_mode):
            yield from walk_files(directory / name, f"{prefix}{name}/")
        else:
            yield prefix + name, file_stat
