"""Saving, loading and running trained models."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ovp_jax.serving.training_record import TrainingRecord

if TYPE_CHECKING:
    from ovp_jax.models.spec import ModelSpec
    from ovp_jax.serving.model import Model
    from ovp_jax.serving.model_file import MODEL_FILE, load_model, save_model

__all__ = ["MODEL_FILE", "Model", "ModelSpec", "TrainingRecord", "load_model", "save_model"]

# onnxruntime's wheels otherwise send usage events over the network. It reads this when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Imports the names that need JAX on first use, so that an ONNX model runs without it."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.model_file"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
