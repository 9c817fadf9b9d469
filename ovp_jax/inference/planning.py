"""Traces a model in the layout that suits the platform."""

import functools
from typing import Any

import jax
import numpy as np

from ovp_jax.inference.folding import fold_affine_maps
from ovp_jax.inference.graph import Node
from ovp_jax.inference.layout import Layout, convert_layout
from ovp_jax.inference.programs import Program
from ovp_jax.inference.tracing import trace_model
from ovp_jax.models.adapters import ModelAdapter
from ovp_jax.models.preprocessing import Preprocessing


@functools.lru_cache(maxsize=64)
def create_program(
    adapter: ModelAdapter,
    preprocessing: Preprocessing,
    variable_structure: Any,
    variable_types: tuple[jax.ShapeDtypeStruct, ...],
    batch_size: int,
    platform: str,
) -> Program:
    """Traces a model for `batch_size` images. Its variables are given as `jax.tree.flatten` splits them."""
    images = Node("input", (batch_size, *preprocessing.image_shape), np.dtype(np.uint8))
    logits = trace_model(
        lambda variables, images: adapter.compute_logits(variables, preprocessing(images)),
        variable_structure.unflatten(variable_types),
        images,
    )
    layout = Layout("SNC", "SIO") if platform == "cpu" else Layout("NSC", "OSI")  # Winograd's, or cuDNN's
    return Program(images, convert_layout(fold_affine_maps(logits), layout))
