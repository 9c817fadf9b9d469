"""The callbacks of the training loop, which do all of its I/O."""

from ovp_jax.training.callbacks.base import CallbackList, TrainingCallback
from ovp_jax.training.callbacks.interval import IntervalSaver
from ovp_jax.training.callbacks.loggers import create_loggers
from ovp_jax.training.callbacks.terminal import TerminalReporter
from ovp_jax.training.callbacks.writers import (
    CheckpointWriter,
    MetricsWriter,
    ModelFileWriter,
    PlotWriter,
    create_writers,
)

__all__ = [
    "CallbackList",
    "CheckpointWriter",
    "IntervalSaver",
    "MetricsWriter",
    "ModelFileWriter",
    "PlotWriter",
    "TerminalReporter",
    "TrainingCallback",
    "create_loggers",
    "create_writers",
]
