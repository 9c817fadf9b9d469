"""The Python API for training. `train(load_config("quickstart"))` is equivalent to the train command."""

from ovp_jax.training.launch import train
from ovp_jax.training.run_directory import restore
from ovp_jax.training.state import TrainState

__all__ = ["TrainState", "restore", "train"]
