"""StableHLO, as `jax.export` serializes it. It has no metadata, so `fun_name` holds any class names."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jaxtyping import Array

from ovp_jax.inference.graph import evaluate_nodes
from ovp_jax.inference.weights import embed_weights
from ovp_jax.serving.formats import TracedModel


def serialize_model(model: TracedModel) -> bytes:
    """Returns the model as a program for CPU, CUDA, ROCm and TPU, with its weights as constants."""
    logits = embed_weights(model.logits, model.variables)

    def classify_images(images: Array) -> Array:
        return evaluate_nodes([logits], {model.images: images})[0]

    images = jax.ShapeDtypeStruct(model.images.shape, model.images.dtype)
    exported = jax.export.export(jax.jit(classify_images), platforms=("cpu", "cuda", "rocm", "tpu"))(images)
    if "class_names" in model.metadata:
        exported = dataclasses.replace(exported, fun_name=json.dumps(model.metadata["class_names"]))
    return bytes(exported.serialize())


def compute_logits(content: bytes, images: np.ndarray) -> np.ndarray:
    """Runs the serialized model `content` on `images`."""
    with _bypass_compilation_cache():
        return np.asarray(jax.export.deserialize(bytearray(content)).call(images))


@contextmanager
def _bypass_compilation_cache() -> Iterator[None]:
    """The weights are constants of an exported program, so the cache would store a copy of every export."""
    setting = "jax_persistent_cache_min_compile_time_secs"
    previous_value = jax.config.values[setting]
    jax.config.update(setting, float("inf"))
    try:
        yield
    finally:
        jax.config.update(setting, previous_value)
