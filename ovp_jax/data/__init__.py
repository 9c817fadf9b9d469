"""Loads labelled images from TFDS, directories, CSV files, .npz files or the embedded sample."""

from ovp_jax.data.batches import read_batch
from ovp_jax.data.dataset import Dataset, Split
from ovp_jax.data.file_discovery import find_images
from ovp_jax.data.images import read_image, resize
from ovp_jax.data.loading import load_dataset, load_test_split

__all__ = [
    "Dataset",
    "Split",
    "find_images",
    "load_dataset",
    "load_test_split",
    "read_batch",
    "read_image",
    "resize",
]
