"""Containers for labelled images, in memory or memory-mapped, which every data source returns."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import google_crc32c
import numpy as np

from ovp_jax.data.digests import compute_digest
from ovp_jax.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import Bool, Int, Int32, UInt8, UInt32, UInt64

FINGERPRINT_LENGTH = 16


@dataclass(frozen=True)
class Split:
    """Labelled images, constructed as `Split(images, labels)`.

    Subsets share `pixels` with the original, and read none of them until `take` or `images` is used.

    Attributes:
      pixels: the backing array of images.
      labels: the class index of each image in the split.
      checksums: the CRC-32C of each row of `pixels`, or None to compute them on demand.
      rows: the indices into `pixels` of the images in the split, or None for all rows.
      digests: the digests of each row of `pixels` (see `get_digests`), or None to compute them on demand.
    """

    pixels: UInt8[np.ndarray, "stored height width channels"]
    labels: Int32[np.ndarray, "count"]
    checksums: UInt32[np.ndarray, "stored"] | None = None
    rows: Int[np.ndarray, "count"] | None = None
    digests: UInt64[np.ndarray, "stored 2"] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def images(self) -> UInt8[np.ndarray, "count height width channels"]:
        """All images in the split. If `rows` is set, as by `select`, each access copies them into memory."""
        return self._select_rows(self.pixels)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The height, width and channel count of each image."""
        _, height, width, channels = self.pixels.shape
        return height, width, channels

    def take(self, indices: np.ndarray) -> UInt8[np.ndarray, "*indices height width channels"]:
        """Reads only the images at `indices`.

        Args:
          indices: indices into the split, of any shape.

        Returns:
          An array of shape `(*indices.shape, *image_shape)`.
        """
        return self.pixels[indices if self.rows is None else self.rows[indices]]

    def subset(self, count: int | None) -> "Split":
        """Selects a deterministic random subset. A larger subset contains every smaller one.

        Args:
          count: the maximum number of images, or None for all.

        Returns:
          A split of at most `count` images.

        Raises:
          InputError: if `count` is less than 1.
        """
        if count is None or count >= len(self):
            return self
        if count < 1:
            raise InputError(f"The subset's count must be at least 1, but is {count}.")
        return self.select(_generate_random_ranks(len(self), seed=0) < count)

    def hold_out(self, fraction: float, *, legacy: bool = False) -> tuple["Split", "Split"]:
        """Partitions the split deterministically, stratified by class.

        The selection depends on image content, so duplicates stay in the same partition.

        Args:
          fraction: the fraction of each class's distinct images to hold out.
          legacy: whether to select by image index instead, as release 0.3.1 did.

        Returns:
          The remaining split and the held-out split.

        Raises:
          InputError: if `fraction` is not strictly between 0 and 1, or either result is empty.
        """
        if not 0 < fraction < 1:
            raise InputError(f"The hold-out fraction must be between 0 and 1, but is {fraction}.")
        if legacy:
            is_held_out = select_lowest_per_class(
                self.labels, _generate_random_ranks(len(self), seed=1), fraction
            )
            rest, held_out = self.select(~is_held_out), self.select(is_held_out)
        else:
            rest, held_out = self.partition(fraction)
        if not len(held_out) or not len(rest):
            raise InputError(
                f"A hold-out fraction of {fraction} per class leaves an empty split of {len(self)} images. "
                "Choose a larger fraction or more distinct images."
            )
        return rest, held_out

    def partition(self, fraction: float, minimum_count: int = 0) -> tuple["Split", "Split"]:
        """Holds out each class's images with the lowest digests, but never an entire class.

        Args:
          fraction: the fraction of each class's distinct images to hold out.
          minimum_count: the minimum number of distinct images to hold out per class.

        Returns:
          The remaining split and the held-out split.
        """
        digests = self.get_digests()
        unique_digests, first_indices = np.unique(digests[:, 0], return_index=True)
        is_selected = select_lowest_per_class(
            self.labels[first_indices], unique_digests, fraction, minimum_count
        )
        # This also holds out different originals that are identical after resizing.
        is_held_out = self.match_digests(digests[first_indices[is_selected]])
        is_held_out = self.match_digests(digests[is_held_out])
        return self.select(~is_held_out), self.select(is_held_out)

    def get_digests(self) -> UInt64[np.ndarray, "count 2"]:
        """Returns two digests for each image: of the original, and of the resized pixels in this split."""
        if self.digests is not None:
            return self._select_rows(self.digests)
        digests = np.fromiter(map(compute_digest, self.pixels), np.uint64, len(self.pixels))
        return self._select_rows(np.column_stack([digests, digests]))

    def match_digests(self, digests: np.ndarray) -> Bool[np.ndarray, "count"]:
        """Finds the images whose original or resized digest is in `digests`.

        Args:
          digests: an array of any shape, as from `get_digests`.

        Returns:
          A boolean mask with one entry per image.
        """
        return np.asarray(np.isin(self.get_digests(), digests).any(axis=1))

    def sort_by_content(self) -> "Split":
        """Returns the images ordered by label and digest, which is independent of their file names."""
        return self.select(np.lexsort((self.get_digests()[:, 0], self.labels)))

    def select(self, selection: np.ndarray) -> "Split":
        """Selects images without copying their pixels.

        Args:
          selection: a boolean mask over the split, or an array of indices into it.

        Returns:
          A split of the selected images, which shares `pixels` with this one.
        """
        rows = np.arange(len(self)) if self.rows is None else self.rows
        return replace(self, labels=self.labels[selection], rows=rows[selection])

    def fingerprint(self) -> str:
        """Returns a hash of all pixels and labels. It detects accidental changes, not tampering."""
        checksums = compute_image_checksums(self.pixels) if self.checksums is None else self.checksums
        digest = hashlib.sha256(repr(self.image_shape).encode())
        for column in (self._select_rows(checksums), self.labels):
            digest.update(column.astype("<u4").data)
        return digest.hexdigest()[:FINGERPRINT_LENGTH]

    def _select_rows(self, stored: np.ndarray) -> np.ndarray:
        return stored if self.rows is None else stored[self.rows]


@dataclass(frozen=True)
class Dataset:
    """The splits of a dataset.

    Attributes:
      train: the training split.
      test: the test split.
      class_names: the name of each class, indexed by label.
      validation: the validation split, or None if the source has none.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    validation: Split | None = None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the images and labels, keyed by their names in an .npz file."""
        arrays: dict[str, np.ndarray] = {}
        for name, split in self._get_splits().items():
            arrays |= {f"x_{name}": split.images, f"y_{name}": split.labels}
        return arrays

    def fingerprint(self) -> str:
        """Hashes the pixels and labels of every split, and the class names.

        Returns:
          A string of 16 hexadecimal digits.
        """
        splits = [split.fingerprint() for split in self._get_splits().values()]
        return hashlib.sha256(repr((splits, self.class_names)).encode()).hexdigest()[:FINGERPRINT_LENGTH]

    def _get_splits(self) -> dict[str, Split]:
        splits = {"train": self.train, "val": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}


def compute_image_checksum(image: np.ndarray) -> int:
    return google_crc32c.value(np.ascontiguousarray(image))


def compute_image_checksums(images: np.ndarray) -> UInt32[np.ndarray, "count"]:
    return np.fromiter(map(compute_image_checksum, images), np.uint32, len(images))


def select_lowest_per_class(
    labels: np.ndarray, ranks: np.ndarray, fraction: float, minimum_count: int = 0
) -> Bool[np.ndarray, "count"]:
    """Returns a mask of the lowest-ranked `fraction` of each class, never selecting an entire class."""
    sorted_indices = np.lexsort((ranks, labels))
    is_selected = np.zeros(len(labels), bool)
    for class_indices in np.split(sorted_indices, np.flatnonzero(np.diff(labels[sorted_indices])) + 1):
        count = max(round(fraction * len(class_indices)), minimum_count)
        is_selected[class_indices[: min(count, len(class_indices) - 1)]] = True
    return is_selected


def _generate_random_ranks(count: int, seed: int) -> np.ndarray:
    # NumPy guarantees a stable stream across versions for RandomState, but not for Generator.
    return np.random.RandomState(seed).permutation(count)
