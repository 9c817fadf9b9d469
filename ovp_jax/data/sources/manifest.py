"""A list of image files with their classes and splits, shared by the directory and CSV readers."""

import hashlib
import logging
import marshal
import os
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ovp_jax.data.batches import read_images
from ovp_jax.data.checks import format_list
from ovp_jax.data.dataset import select_lowest_per_class
from ovp_jax.data.examples import SPLITS, UNSPLIT, Examples, Request, Source
from ovp_jax.data.images import DecodedImage, Size, decode_image
from ovp_jax.data.splitting import TEST_FRACTION
from ovp_jax.errors import InputError

logger = logging.getLogger(__name__)


class Manifest:
    """A file list packed into arrays, since one Python object per file is too costly for a million files."""

    def __init__(self, root: Path) -> None:
        self.unused_paths: list[str] = []
        self._root = root
        self._names, self._offsets = bytearray(), array("q", [0])
        self._groups: dict[tuple[str | None, str], int] = {}  # the index of each (split, class) pair
        self._group_indices = array("i")
        self._stamp_hash = hashlib.sha256()

    def __len__(self) -> int:
        return len(self._group_indices)

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(sorted({_normalize_name(class_name) for _, class_name in self._groups}))

    def add_file(self, name: str, file_stat: os.stat_result, class_name: str, split: str | None) -> None:
        """Adds the file `root / name`. `split` must be one of SPLITS for all files, or None for all files."""
        self._names += name.encode(errors="surrogateescape")
        self._offsets.append(len(self._names))
        self._group_indices.append(self._groups.setdefault((split, class_name), len(self._groups)))
        state = (name, class_name, split, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
        # Several times faster than repr. The output of later marshal versions depends on reference counts.
        self._stamp_hash.update(marshal.dumps(state, 2))

    def to_source(self, path: Path, request: Request) -> Source:
        named_splits = {split for split, _ in self._groups}
        if not request.test_only and not named_splits & {"train", None}:
            raise InputError(
                f"{path} has no train split, only {' and '.join(sorted(map(str, named_splits)))}. "
                "Add one, or omit all split names to split the images automatically."
            )
        if "val" in named_splits and "test" not in named_splits:
            logger.warning("%s has no test split; testing on its validation split.", path)
        if request.test_only and named_splits == {None} and not request.whole:
            logger.warning(
                "%s has no named splits; using the held-out test split. Pass --whole to use all images.", path
            )
        return Source(path, self._stamp_hash.hexdigest, partial(self._read_examples, path, request))

    def _read_examples(self, path: Path, request: Request) -> Examples:
        if self.unused_paths:
            logger.warning("Not used in %s: %s", path, format_list(self.unused_paths))
        label_by_name = {name: label for label, name in enumerate(self.class_names)}
        group_labels = np.array([label_by_name[_normalize_name(name)] for _, name in self._groups], np.int32)
        labels = group_labels[self._group_indices]
        split_masks = self._compute_split_masks(labels, request)
        if "test" in split_masks and not split_masks["test"].any():
            raise InputError(f"{path} has one image per class, so the test split is empty. Add images.")

        def decode_images(splits: Sequence[str], size: Size | None) -> Iterator[tuple[DecodedImage, str]]:
            rows = (row for split in splits for row in np.flatnonzero(split_masks[split]))
            paths = (os.path.join(self._root, self._get_file_name(row)) for row in rows)  # noqa: PTH118, for speed
            return read_images(((path, path) for path in paths), partial(decode_image, size=size))

        return Examples(
            tuple(label_by_name), {split: labels[mask] for split, mask in split_masks.items()}, decode_images
        )

    def _compute_split_masks(self, labels: np.ndarray, request: Request) -> dict[str, np.ndarray]:
        """Returns a boolean mask over the files for each split."""
        masks = {
            split: np.array([group_split == split for group_split, _ in self._groups])[self._group_indices]
            for split in SPLITS
        }
        split_masks = {split: mask for split, mask in masks.items() if mask.any()}
        if "test" in split_masks:
            return split_masks
        if "val" in split_masks:
            split_masks["test"] = split_masks.pop("val")
            return split_masks
        if request.whole or not request.legacy:
            return {UNSPLIT: np.ones(len(self), bool)}
        ranks = np.fromiter(map(self._compute_legacy_rank, range(len(self))), np.uint64, len(self))
        is_test = select_lowest_per_class(labels, ranks, TEST_FRACTION, minimum_count=1)
        return {"train": ~is_test, "test": is_test}

    def _compute_legacy_rank(self, row: int) -> int:
        """Returns the hash of the file name, by which release 0.3.1 chose the test split."""
        name = _normalize_name(self._get_file_name(row).rpartition("/")[2])
        return int.from_bytes(hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:8])

    def _get_file_name(self, row: int | np.integer) -> str:
        return self._names[self._offsets[row] : self._offsets[row + 1]].decode(errors="surrogateescape")


def _normalize_name(name: str) -> str:
    """Returns `name` in Unicode NFC, since macOS stores accented letters decomposed, unlike other systems."""
    return unicodedata.normalize("NFC", name)
