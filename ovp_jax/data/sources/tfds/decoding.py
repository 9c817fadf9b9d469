"""Decodes a prepared TFDS dataset into arrays."""

import logging
import string
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

from ovp_jax.data.batches import read_images
from ovp_jax.data.digests import compute_digest
from ovp_jax.data.examples import Examples
from ovp_jax.data.images import (
    DecodedImage,
    ImageFile,
    Size,
    decode_image,
    get_resizing,
    read_image,
    resize,
)
from ovp_jax.data.sources.tfds.records import read_records
from ovp_jax.errors import InputError

# TFDS has no class names for EMNIST. Merged variants keep only lowercase letters that differ from uppercase.
_EMNIST_MERGED_CLASSES = string.digits + string.ascii_uppercase + "abdefghnqrt"
_EMNIST_CLASSES = {
    "balanced": _EMNIST_MERGED_CLASSES,
    "bymerge": _EMNIST_MERGED_CLASSES,
    "byclass": string.digits + string.ascii_uppercase + string.ascii_lowercase,
    "letters": string.ascii_uppercase,
}

logger = logging.getLogger(__name__)


def get_feature_keys(info: tfds.core.DatasetInfo) -> tuple[str, str]:
    """Returns the keys of the image and label features, or raises InputError if there is no such pair."""
    features = dict(info.features.items()) if isinstance(info.features, tfds.features.FeaturesDict) else {}
    for image, label in ((info.supervised_keys or (None, None))[:2], ("image", "label")):
        image_feature, label_feature = features.get(str(image)), features.get(str(label))
        if (
            isinstance(image_feature, tfds.features.Image)
            and image_feature.np_dtype != np.float32  # stored as the four channels of a PNG
            and isinstance(label_feature, tfds.features.ClassLabel)
        ):
            return str(image), str(label)
    raise InputError(
        f"{info.name} has no image feature with a class label. Choose an image classification dataset."
    )


def read_examples(builder: tfds.core.DatasetBuilder, legacy: bool) -> Examples:
    """Reads the labels of a prepared dataset. Its images are decoded lazily.

    Args:
      builder: the result of `load_prepared_builder`.
      legacy: whether to keep TFDS's labels and class names for emnist/letters, as release 0.3.1 did.

    Returns:
      The examples of the train and test splits.

    Raises:
      InputError: if the dataset is corrupt, has unlabelled images, or lacks a required split or feature.
    """
    info = builder.info
    image_key, label_key = get_feature_keys(info)
    tfds_split_names = {"train": "train", "test": _select_test_split(builder, label_key)}
    labels = {
        split: np.fromiter(
            (_get_label(example, label_key) for example in _iter_examples(builder, name)), np.int32
        )
        for split, name in tfds_split_names.items()
    }
    if any(split_labels.min() < 0 for split_labels in labels.values()):
        raise InputError(
            f"{info.name} has unlabelled images. Save the labelled ones as a directory or an .npz file."
        )
    is_emnist = info.name == "emnist"

    def decode_images(splits: Sequence[str], size: Size | None) -> Iterator[tuple[DecodedImage, str]]:
        files = (
            (example.features.feature[image_key].bytes_list.value[0], f"{info.name} {name}[{index}]")
            for name in map(tfds_split_names.__getitem__, splits)
            for index, example in enumerate(_iter_examples(builder, name))
        )
        if not is_emnist:
            return read_images(files, partial(decode_image, size=size))
        return read_images(files, partial(_decode_transposed, size=size))

    class_names = tuple(info.features[label_key].names)
    is_letters = is_emnist and info.config_name == "letters"
    if is_emnist and not (is_letters and legacy):
        class_names = tuple(_EMNIST_CLASSES.get(info.config_name, class_names))
        if is_letters:  # TFDS declares 37 classes, of which the labels use 1 to 26
            labels = {split: split_labels - 1 for split, split_labels in labels.items()}
    return Examples(class_names, labels, decode_images)


def _decode_transposed(content: ImageFile, name: str, size: Size | None) -> DecodedImage:
    """Decodes an EMNIST image, which is stored transposed."""
    pixels = read_image(content, name)
    if size is not None:
        resizing = get_resizing(size)
        size = resizing._replace(height=resizing.width, width=resizing.height)
    resized = pixels if size is None else resize(pixels, size)
    return DecodedImage(resized.swapaxes(0, 1), compute_digest(pixels.swapaxes(0, 1)))


def _select_test_split(builder: tfds.core.DatasetBuilder, label_key: str) -> str:
    """Returns "test" if it is labelled, or else "validation": many datasets publish no test labels."""
    splits = [name for name, split in builder.info.splits.items() if split.num_examples]
    for split in ("test", "validation"):
        if {"train", split} <= set(splits) and _get_label(
            next(_iter_examples(builder, split)), label_key
        ) >= 0:
            if split != "test":
                logger.warning("%s has no labelled test split; testing on its %s split.", builder.name, split)
            return split
    raise InputError(
        f"{builder.name} has the splits {', '.join(splits)}, but needs train and a labelled test or "
        "validation split. Split it manually, and save it as a directory or an .npz file."
    )


def _get_label(example: Example, key: str) -> int:
    return example.features.feature[key].int64_list.value[0]


def _iter_examples(builder: tfds.core.DatasetBuilder, split: str) -> Iterator[Example]:
    """Yields raw Example protos, so that unused features are not decoded and need no TensorFlow."""
    split_info, record_count = builder.info.splits[split], 0
    try:
        if builder.info.file_format in tfds.core.FileFormat.with_random_access():
            records = builder.as_data_source(
                split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
            )
        else:
            records = (record for path in split_info.filepaths for record in read_records(Path(path)))
        for record in records:
            record_count += 1
            yield Example.FromString(record)
        if record_count != split_info.num_examples:
            raise OSError(f"{split} has {record_count:,} of its {split_info.num_examples:,} examples")
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"The prepared {builder.name} is corrupt: {error}. Delete {builder.data_dir} to prepare it again."
        ) from error
