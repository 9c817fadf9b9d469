"""Detects the type of a data source from its name or path, and loads it."""

import difflib
import logging
import os
import re
from numbers import Integral
from pathlib import Path

from ovp_jax._utils.resizing import Resizing
from ovp_jax.data.checks import MAX_IMAGE_SIZE, check_labels, check_not_blank
from ovp_jax.data.dataset import Dataset, Split
from ovp_jax.data.examples import UNSPLIT, Examples, Request, Source
from ovp_jax.data.images import Size
from ovp_jax.data.sources.arrays import open_arrays
from ovp_jax.data.sources.directories import open_directory
from ovp_jax.data.sources.tables import open_table
from ovp_jax.data.splitting import remove_overlap, split_by_content
from ovp_jax.data.store import Store
from ovp_jax.errors import InputError

SAMPLE_PATH = Path(__file__).parent / "sample" / "fashion_mnist.npz"

_BUILTIN_NAMES = ("sample", "cifar10", "cifar100", "fashion_mnist", "emnist/balanced")
_SOURCE_HINT = f"Pass an image directory, a .csv or .npz file, or a name such as {', '.join(_BUILTIN_NAMES)}."
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_TFDS_NAME_PATTERN = re.compile(r"[\w-]+(/\w[\w.-]*)?(:\d+\.\d+\.\d+)?")

logger = logging.getLogger(__name__)


def load_dataset(
    source: str | os.PathLike[str],
    image_size: Size | None = None,
    max_size: int | None = None,
    *,
    legacy: bool = False,
) -> Dataset:
    """Loads a dataset, decoding it into the cache on first use.

    >>> load_dataset("sample").test.images.shape
    (1000, 28, 28, 1)

    Args:
      source: "sample", a TFDS name, or the path of an image directory, CSV file or .npz file.
      image_size: the size to which every image is resized: the side of a square, or (height, width).
      max_size: ignored if `image_size` is given. Otherwise, all images are resized to it unless they
        share one size with no side above it. If both are None, all images must have the same size.
      legacy: whether to return the splits of release 0.3.1, which may overlap.

    Returns:
      The dataset. Unless `legacy` is set, no image is in two splits.

    Raises:
      InputError: if the source is missing or invalid, or exceeds a size limit.
    """
    request = Request(image_size, max_size if image_size is None else None, legacy=legacy)
    splits, class_names, _ = load_splits(source, request)
    return Dataset(splits["train"], splits["test"], class_names, splits.get("val"))


def load_test_split(
    source: str | os.PathLike[str],
    image_size: Size | None = None,
    *,
    whole: bool = False,
    channels: int | None = None,
) -> tuple[Split, tuple[str, ...]]:
    """Loads the test split that `load_dataset` returns, without requiring the other named splits.

    Args:
      source: as for `load_dataset`.
      image_size: as for `load_dataset`.
      whole: whether to return all images of a directory or CSV file that has no named splits.
      channels: the channel count to convert to, as in `read_batch`. If None, it is 1 if all images are
        grayscale and otherwise 3.

    Returns:
      The test split and the class names.

    Raises:
      InputError: if the source is missing or invalid, or exceeds a size limit.
    """
    request = Request(image_size, channels=channels, test_only=True, whole=whole)
    splits, class_names, _ = load_splits(source, request)
    return splits["test"], class_names


def load_splits(source: str | os.PathLike[str], request: Request) -> Store:
    """Returns the validated splits of `source`. With `request.test_only`, only "test" is guaranteed."""
    stored = _load_store(source, request)
    splits = stored.splits
    if not request.test_only:
        check_not_blank(splits[UNSPLIT if UNSPLIT in splits else "train"])
    if UNSPLIT in splits:
        splits = (
            {"test": splits[UNSPLIT]} if request.whole else split_by_content(splits[UNSPLIT], str(source))
        )
    elif not request.legacy:
        splits = remove_overlap(splits, str(source))
    if not request.test_only:
        check_labels({name: split.labels for name, split in splits.items()}, stored.class_names)
    return stored._replace(splits=splits)


def resolve_source_path(source: str) -> str:
    """Returns `source` as an absolute path if it is an existing path, and otherwise unchanged."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    return (
        str(path.absolute().resolve())
        if source and source not in _BUILTIN_NAMES and path.exists()
        else source
    )


def _load_store(source: str | os.PathLike[str], request: Request) -> Store:
    from ovp_jax.data import cache  # its imports would add 0.1 s to the predict command

    for size in (request.size, request.max_size):
        if size is None or isinstance(size, Resizing):  # a model's own size needs no validation
            continue
        sides = size if isinstance(size, tuple) else (size, size)
        if len(sides) != 2 or not all(
            isinstance(n, Integral) and 1 <= int(n) <= MAX_IMAGE_SIZE for n in sides
        ):
            raise InputError(f"image_size must be N or (H, W), from 1 to {MAX_IMAGE_SIZE}, but is {size!r}.")
    try:
        return cache.load_cached(_open_source(source, request), request)
    except OSError as error:
        raise InputError(f"Cannot load {source}: {error}") from error


def _open_source(source: str | os.PathLike[str], request: Request) -> Source:
    path = Path(os.path.expanduser(source))  # noqa: PTH111, Path.expanduser raises for an unknown ~user
    if source in _BUILTIN_NAMES:
        if (path / "train").is_dir():
            logger.warning(
                "%s is the built-in dataset. For the directory of that name, pass ./%s", source, source
            )
        return open_arrays(SAMPLE_PATH, request) if source == "sample" else _open_tfds(str(source), request)
    if source == "":
        raise InputError(f"The data source is an empty string. {_SOURCE_HINT}")
    if path.is_dir():
        return open_directory(path, request)
    if path.exists():
        return (
            open_table(path, request)
            if path.suffix.lower() in _TABLE_SUFFIXES
            else open_arrays(path, request)
        )
    is_in_local_directory = len(path.parts) > 1 and path.parent.is_dir()
    if (
        isinstance(source, str)
        and _TFDS_NAME_PATTERN.fullmatch(source)
        and path.suffix.lower() not in (".npz", *_TABLE_SUFFIXES)
        and not is_in_local_directory
    ):
        return _open_tfds(source, request)
    raise InputError(f"{path} does not exist. {_suggest_source(path)}")


def _open_tfds(name: str, request: Request) -> Source:
    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()

    def compute_stamp() -> list[tuple[str, int]]:
        info_paths = (data_dir / name.split(":")[0]).rglob("dataset_info.json")
        return sorted((str(path.relative_to(data_dir)), path.stat().st_mtime_ns) for path in info_paths)

    def read_examples() -> Examples:
        from ovp_jax.data.sources import tfds  # takes about 1 s, so import only on a cache miss

        try:
            return tfds.read_examples(tfds.load_prepared_builder(name, data_dir), request.legacy)
        except tfds.UnknownNameError as error:
            raise InputError(
                f"{name!r} is neither a path nor a TFDS dataset. "
                f"{_suggest_source(Path(name), error.known_names)}"
            ) from None

    return Source(data_dir / name, compute_stamp, read_examples)


def _suggest_source(path: Path, names: tuple[str, ...] = ()) -> str:
    """Returns a message that suggests the dataset name or existing path most similar to `path`."""
    first_missing = next(part for part in (*reversed(path.parents), path) if not part.exists())
    siblings = [other.name for other in first_missing.parent.glob("*")]
    paths = [
        str(first_missing.with_name(sibling) / path.relative_to(first_missing))
        for sibling in difflib.get_close_matches(first_missing.name, siblings, n=1)
    ]
    if suggestions := paths + difflib.get_close_matches(str(path).lower(), (*_BUILTIN_NAMES, *names), n=1):
        return f"Did you mean {' or '.join(map(repr, suggestions))}?"
    return _SOURCE_HINT
