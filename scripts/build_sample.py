"""Rebuilds the `sample` dataset from Fashion-MNIST: python scripts/build_sample.py

Selects the first images of each class: 100 from the test split, and from the training split as many
as keep the sample directory, including its license, within 3 MB.
"""

import bisect
import io

import numpy as np

from ovp_jax.data import Dataset, Split, load_dataset
from ovp_jax.data.loading import SAMPLE_PATH

MAX_BYTES = 3_000_000
TEST_COUNT_PER_CLASS = 100


def select_balanced_subset(split: Split, count_per_class: int) -> Split:
    class_indices = [
        np.flatnonzero(split.labels == label)[:count_per_class] for label in np.unique(split.labels)
    ]
    # Interleave the classes, so that every prefix is also balanced.
    indices = np.stack(class_indices, axis=1).ravel()
    return Split(split.images[indices], split.labels[indices])


def serialize_sample(dataset: Dataset, train_count_per_class: int) -> bytes:
    train, test = (
        select_balanced_subset(dataset.train, train_count_per_class),
        select_balanced_subset(dataset.test, TEST_COUNT_PER_CLASS),
    )
    arrays = Dataset(train, test, dataset.class_names).to_arrays()
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, class_names=dataset.class_names, **arrays)
    return buffer.getvalue()


def main() -> None:
    dataset = load_dataset("fashion_mnist")
    available_bytes = MAX_BYTES - SAMPLE_PATH.with_name("LICENSE").stat().st_size
    count_per_class = bisect.bisect(
        range(1, 1000), available_bytes, key=lambda count: len(serialize_sample(dataset, count))
    )
    byte_count = SAMPLE_PATH.write_bytes(serialize_sample(dataset, count_per_class))
    print(f"{SAMPLE_PATH}: {count_per_class} training images per class, {byte_count:,} bytes")


if __name__ == "__main__":
    main()
