"""Runs a model in inference mode, from a trace of its own forward pass."""

from ovp_jax.inference.runner import InferenceRunner

__all__ = ["InferenceRunner"]
