"""Builds the train, validation and test splits so that no image occurs in two of them."""

import logging

from ovp_jax.data.dataset import Split
from ovp_jax.errors import InputError

TEST_FRACTION = 0.2

logger = logging.getLogger(__name__)


def split_by_content(images: Split, source_name: str) -> dict[str, Split]:
    """Returns train and test splits whose members and order depend only on pixels and labels."""
    train, test = images.sort_by_content().partition(TEST_FRACTION, minimum_count=1)
    if not len(test):
        raise InputError(
            f"{source_name} has one distinct image per class, so the test split is empty. Add images."
        )
    return {"train": train, "test": test}


def remove_overlap(splits: dict[str, Split], source_name: str) -> dict[str, Split]:
    """Removes test images from the other splits, and validation images from the train split.

    The test split never changes, so accuracy remains comparable. An emptied validation split is dropped.
    """
    splits = dict(splits)
    for name, other_name in (("val", "test"), ("train", "test"), ("train", "val")):
        if name not in splits or other_name not in splits:
            continue
        is_shared = splits[name].match_digests(splits[other_name].get_digests())
        if not is_shared.any():
            continue
        overlap = (
            f"{is_shared.sum():,} of the {len(is_shared):,} {name} images of {source_name} "
            f"are also in its {other_name} split"
        )
        if is_shared.all() and name == "train":
            raise InputError(f"{overlap}, so the train split is empty. Use different images in each split.")
        logger.warning("%s; removed them from the %s split.", overlap, name)
        splits[name] = splits[name].select(~is_shared)
        if not len(splits[name]):
            del splits[name]
    return splits
