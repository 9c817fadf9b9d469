"""Reads image directories with the layout `<class>/*` or `<split>/<class>/*`."""

import re
from collections import Counter
from pathlib import Path
from stat import S_ISDIR

from ovp_jax.data.checks import format_list
from ovp_jax.data.examples import Request, Source
from ovp_jax.data.file_discovery import is_documentation_file, list_entries, list_subdirectories, walk_files
from ovp_jax.data.sources.manifest import Manifest
from ovp_jax.data.sources.split_names import SPLIT_NAMES, has_only_split_words, parse_split_names
from ovp_jax.errors import InputError

_IMAGE_SUFFIX_PATTERN = re.compile(
    r"\.(jpe?g|jfif|png|bmp|gif|p[pg]m|tiff?|webp|avif|hei[cf])$", re.IGNORECASE
)


def open_directory(root: Path, request: Request) -> Source:
    manifest = Manifest(root)
    directories = [name for name, entry_stat in list_entries(root) if S_ISDIR(entry_stat.st_mode)]
    splits = _find_split_directories(root, directories, request.legacy)
    if splits:
        manifest.unused_paths += [f"{name}/" for name in directories if name not in splits.values()]
    elif not request.legacy:
        _check_distinct_subdirectories(root, directories)
    prefixes: dict[str | None, str] = {split: f"{name}/" for split, name in splits.items()} or {None: ""}
    for split, prefix in prefixes.items():
        if not request.legacy:
            _check_no_hidden_class(root / prefix)
        _add_classes(manifest, root, prefix, split)
    return manifest.to_source(root, request)


def _find_split_directories(root: Path, directories: list[str], legacy: bool) -> dict[str, str]:
    """Returns the directory name of each split, or an empty dict if `directories` are classes."""
    named_splits = {name: SPLIT_NAMES[name.lower()] for name in directories if name.lower() in SPLIT_NAMES}
    if not (legacy and len(named_splits) > 1):
        named_splits |= _find_split_synonyms(root, directories, named_splits, legacy)
    splits: dict[str, str] = {}
    for name, split in named_splits.items():
        if splits.setdefault(split, name) != name:
            raise InputError(
                f"{root} has both {splits[split]}/ and {name}/, which name the same split. "
                "Merge them, or remove one."
            )
    other_names = [f"{name}/" for name in directories if name not in named_splits]
    if len(splits) == 1 and (
        class_candidates := [name for name in other_names if _contains_images(root / name)]
    ):
        (name,) = splits.values()
        raise InputError(
            f"{root} has {name}/, which names a split, and {format_list(class_candidates)}, "
            "which may be classes. Move every class directory into a split directory, as in "
            f"train/<class>/, including {name}/ if it is a class."
        )
    return splits


def _find_split_synonyms(
    root: Path, directories: list[str], named_splits: dict[str, str], legacy: bool
) -> dict[str, str]:
    """Returns the split of each directory whose name is a synonym for a split absent from `named_splits`.

    Such a directory may also be a class (test_tube) or hold results (eval), so its name is not sufficient.
    """
    parsed_splits = parse_split_names(directories)
    children = {name: set(list_subdirectories(root / name)) for name in parsed_splits}
    synonyms = {name: split for name, split in parsed_splits.items() if split not in named_splits.values()}
    if len(named_splits) > 1:
        class_names = {child for name in named_splits for child in children[name]}
        return {name: split for name, split in synonyms.items() if children[name] & class_names}
    if len(set(parsed_splits.values())) == len(directories):
        return synonyms
    synonyms = {name: split for name, split in synonyms.items() if children[name]}
    split_count = len({*named_splits.values(), *synonyms.values()})
    other_directories = (root / name for name in directories if name not in parsed_splits)
    if split_count > 1 and split_count >= sum(map(_contains_images, other_directories)):
        return synonyms
    if legacy:
        return {}
    _check_distinct_subdirectories(root, list(synonyms))
    return {name: split for name, split in synonyms.items() if has_only_split_words(name)}


def _check_distinct_subdirectories(root: Path, directories: list[str]) -> None:
    """Rejects `directories` that repeat the same subdirectories, since either level may be the classes."""
    counts = Counter(child for name in directories for child in list_subdirectories(root / name))
    shared_names = [child for child, count in counts.items() if count >= max(2, len(directories) / 2)]
    if len(shared_names) > 1:  # a single one, as in <class>/images/, cannot be a list of classes
        raise InputError(
            f"The directories {format_list(directories)} in {root} have the same subdirectories "
            f"({format_list(shared_names)}), so it is unclear which level names the classes. "
            "Arrange the images as train/<class>/ and test/<class>/. "
            "If the top level names the classes, move it into train/."
        )


def _check_no_hidden_class(directory: Path) -> None:
    names = [name for name in list_subdirectories(directory) if name[0] == "."]
    if hidden_names := [f"{name}/" for name in names if _contains_images(directory / name)]:
        raise InputError(
            f"{directory} has hidden directories that contain images: {format_list(hidden_names)}. "
            "Remove the leading dot to use one as a class, move it elsewhere, "
            "or pass a CSV file of paths and labels."
        )


def _add_classes(manifest: Manifest, root: Path, prefix: str, split: str | None) -> None:
    """Adds the files of each class directory in `root / prefix` to `manifest`."""
    unlabelled_files: list[str] = []
    empty_directories, initial_count = [], len(manifest)
    for class_name, entry_stat in list_entries(root / prefix):
        name = prefix + class_name
        if not S_ISDIR(entry_stat.st_mode):
            # The root directory may also contain licenses, archives and scripts.
            is_unused = is_documentation_file(name) if split else not _has_image_suffix(name)
            (manifest.unused_paths if is_unused else unlabelled_files).append(name)
            continue
        class_initial_count = len(manifest)
        for file, file_stat in walk_files(root / name, f"{name}/"):
            if is_documentation_file(file):
                manifest.unused_paths.append(file)
            else:
                manifest.add_file(file, file_stat, class_name, split)
        if len(manifest) == class_initial_count and split in ("train", None):
            empty_directories.append(name)
    if unlabelled_files:
        raise InputError(
            f"These files in {root} are not in a class directory: {format_list(unlabelled_files)}. "
            f"Move them into {prefix}<class>/, remove them, or pass a CSV file of paths and labels."
        )
    if len(manifest) == initial_count:
        raise InputError(f"{root / prefix} has no images. Put them in {prefix}<class>/.")
    if empty_directories:
        raise InputError(
            f"These directories in {root} have no images: {format_list(empty_directories)}. "
            "Add images or remove the directories."
        )


def _contains_images(directory: Path) -> bool:
    return any(_has_image_suffix(name) for name, _ in walk_files(directory))


def _has_image_suffix(name: str) -> bool:
    return bool(_IMAGE_SUFFIX_PATTERN.search(name))
