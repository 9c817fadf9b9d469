"""Reads TensorFlow Datasets (TFDS) without TensorFlow. Slow to import, since it imports TFDS."""

from ovp_jax.data.sources.tfds.builders import UnknownNameError, load_prepared_builder
from ovp_jax.data.sources.tfds.decoding import read_examples

__all__ = ["UnknownNameError", "load_prepared_builder", "read_examples"]
