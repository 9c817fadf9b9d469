"""Size limits and validation shared by all data sources."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ovp_jax.data.dataset import Split
from ovp_jax.errors import InputError

MAX_DATASET_BYTES = 2**40
MAX_CLASSES = 100_000
MAX_IMAGE_SIZE = 4096
MAX_PIXELS = 178_956_970  # per image; equals Pillow's decompression bomb limit


def parse_image_size(value: object) -> tuple[int, int]:
    """Returns the height and width of N, "N", "HxW" or (H, W), or raises `ValueError`."""
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value).removesuffix(".0")
    match = re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", text.strip().lower())
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (1 <= height <= MAX_IMAGE_SIZE and 1 <= width <= MAX_IMAGE_SIZE):
        raise ValueError(f"It should be N or HxW, such as 96x160, with sides from 1 to {MAX_IMAGE_SIZE}.")
    return height, width


def check_dataset_size(byte_count: int, remedy: str) -> None:
    if byte_count > MAX_DATASET_BYTES:
        raise InputError(
            f"The images require {_format_gib(byte_count)}, "
            f"but the limit is {_format_gib(MAX_DATASET_BYTES)}. {remedy}"
        )


def check_disk_space(byte_count: int, directory: Path) -> None:
    check_dataset_size(byte_count, "Choose a smaller image_size, or use fewer images.")
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"The decoded images need {_format_gib(byte_count)} in {directory}, "
            f"which has {_format_gib(free_bytes)} free. "
            "Free disk space, set OVP_CACHE_DIR to another directory, or reduce image_size."
        )


def check_labels(labels: dict[str, np.ndarray], class_names: Sequence[str]) -> None:
    """Raises InputError unless `labels['train']` has at least two classes, and all those of other splits."""
    train_classes = np.unique(labels["train"])
    for split, split_labels in labels.items():
        if missing_classes := [class_names[label] for label in np.setdiff1d(split_labels, train_classes)]:
            raise InputError(
                f"These classes have {split} images but no training images: {format_list(missing_classes)}. "
                f"Use the same class names in all splits, or remove these classes from the {split} split."
            )
    if len(train_classes) < 2:
        raise InputError("The train split has only one class. Provide at least two classes.")


def check_not_blank(train: Split) -> None:
    first_value = train.pixels.flat[0]
    if all((image == first_value).all() for image in train.pixels):
        raise InputError(
            "All training images are blank after conversion to 8-bit on a white background. "
            "Save them as opaque 8-bit images."
        )


def describe_narrow_range(maxima: Mapping[str, int]) -> str | None:
    """Returns a message if 16-bit images with these `maxima`, by name, are nearly black as 8-bit."""
    if not maxima:
        return None
    maximum, median = max(maxima.values()), np.median(list(maxima.values()))
    # The median detects 12-bit data in which a few images have saturated pixels.
    if maximum >= 2**14 and median >= 2**12:
        return None
    return (
        f"The values of the {len(maxima):,} 16-bit images range from 0 to {maximum} (median maximum "
        f"{median:.0f}), but 65535 is read as white. Multiply them by one factor so that they span "
        f"0 to 65535, or save them as 8-bit: {format_list(sorted(maxima), 3)}"
    )


def format_list(names: Sequence[str], max_count: int = 10) -> str:
    """Returns the first `max_count` of `names`, comma-separated, followed by the number omitted."""
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    )


def _format_gib(byte_count: int) -> str:
    return f"{byte_count / 2**30:,.2f} GiB"
