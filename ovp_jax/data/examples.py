"""The interface that every data source implements, so that one loader decodes, caches and validates all."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ovp_jax.data.images import DecodedImage, Size

SPLITS = ("train", "val", "test")
UNSPLIT = "all"  # the only key of a source whose images are split after decoding


@dataclass(frozen=True)
class Examples:
    """The labels and undecoded images of a source.

    Attributes:
      class_names: the name of each class, indexed by label.
      labels: the labels of each available split of SPLITS, or of UNSPLIT.
      decode_images: called with `(splits, size)`, yields each image of those splits in order, with a name
        for error messages.
      has_class_names: False if `class_names` only contains the label indices as strings.
    """

    class_names: tuple[str, ...]
    labels: dict[str, np.ndarray]
    decode_images: Callable[[Sequence[str], Size | None], Iterator[tuple[DecodedImage, str]]]
    has_class_names: bool = True


@dataclass(frozen=True)
class Source:
    """An opened data source.

    Attributes:
      path: the location of the data, which is part of the cache key.
      compute_stamp: returns a cheap version identifier that changes whenever the data does.
      read_examples: called only on a cache miss.
    """

    path: Path
    compute_stamp: Callable[[], object]
    read_examples: Callable[[], Examples]


@dataclass(frozen=True)
class Request:
    """The splits and image format to load. Its `repr` is part of the cache key.

    Attributes:
      size: the size to resize to, or None to keep the original size.
      max_size: used as `size` if the images exceed it or differ in size.
      channels: the channel count, or None to infer it from the images.
      test_only: whether only the test split is required.
      whole: whether a source with no named splits is used entirely as the test split.
      legacy: whether to read and split as release 0.3.1 did, for the runs and models that it stored.
    """

    size: Size | None = None
    max_size: int | None = None
    channels: int | None = None
    test_only: bool = False
    whole: bool = False
    legacy: bool = False

    @property
    def required_splits(self) -> tuple[str, ...]:
        return ("test",) if self.test_only else ("train", "test")
