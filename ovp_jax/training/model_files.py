"""Reads and writes model files. No other module of `training` imports `serving`."""

from pathlib import Path
from typing import Any

from ovp_jax.models.spec import ModelSpec
from ovp_jax.serving import MODEL_FILE, Model, TrainingRecord, save_model
from ovp_jax.serving.pretrained import load_pretrained

__all__ = ["MODEL_FILE", "Model", "TrainingRecord", "load_pretrained", "write_model_file"]


def write_model_file(directory: Path, spec: ModelSpec, variables: Any, record: TrainingRecord | None) -> None:
    """Writes a run's model file atomically.

    Args:
      directory: the run directory.
      spec: the architecture, preprocessing and class names.
      variables: the collapsed variables.
      record: the digests of the training images, or None if they are unknown.
    """
    save_model(Model(spec, variables, record), directory / MODEL_FILE)
