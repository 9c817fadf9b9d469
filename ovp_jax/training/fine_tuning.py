"""Classifier replacement and reduced backbone learning rates for fine-tuning."""

from typing import Any

import jax
import numpy as np
import optax
from flax import traverse_util

from ovp_jax._utils.tree_paths import format_path, has_path_prefix
from ovp_jax.errors import InputError
from ovp_jax.factors.kernel import METHOD_TAG_PREFIX
from ovp_jax.models.spec import ModelSpec
from ovp_jax.training.model_files import Model

# In tqrd, rsvd, lu and normed, the norm of the largest factor is independent of the kernel's norm, so at the
# same learning rate its direction changes much faster than that of a pretrained kernel.
FACTOR_LR_SCALE = 0.04


def reset_classifier(model: Model, spec: ModelSpec, key: jax.Array | np.ndarray) -> Any:
    """Returns the variables of `model` for `spec`, with a new head if their class names differ.

    A built-in model's head is initialized to zero, so that the first step sends no random gradients to the
    backbone. A user-defined head may normalize its weights or outputs, so it uses its own initializer.

    Raises:
      InputError: if `spec` changes the shape of any other variable, as another image size may.
    """
    adapter, arrays = spec.create_adapter(), model.to_arrays()
    shapes = traverse_util.flatten_dict(adapter.get_variable_shapes(), sep="/")
    head = adapter.classifier_paths if spec.class_names != model.class_names else ()
    head_paths = [path for path in shapes if has_path_prefix(path.partition("/")[2], head)]

    @jax.jit
    def initialize_head(key: jax.Array) -> dict[str, jax.Array]:
        variables = traverse_util.flatten_dict(adapter.initialize_variables(key), sep="/")
        return {path: variables[path] for path in head_paths}

    if spec.factory and head_paths:
        arrays |= jax.device_get(initialize_head(key))
    else:
        arrays |= {path: np.zeros(shapes[path].shape, shapes[path].dtype) for path in head_paths}
    for path, expected in shapes.items():
        if (shape := getattr(arrays.get(path), "shape", None)) != expected.shape:
            raise InputError(
                f"{path} has shape {shape} in the pretrained model, but needs {expected.shape} for "
                f"{len(spec.class_names)} classes and images of shape {spec.preparation.image_shape}."
            )
    return traverse_util.unflatten_dict(arrays, sep="/")


def get_learning_rate_scale(scale: float, method: str | None) -> float:
    """Returns the learning-rate multiplier of a pretrained layer that is factorized with `method`."""
    return scale * (FACTOR_LR_SCALE if method in ("tqrd", "rsvd", "lu", "normed") else 1)


def scale_backbone_updates(scale: float, head: tuple[str, ...]) -> optax.GradientTransformation:
    """Scales the updates of all layers but `head`."""

    def scale_update(path: tuple, update: jax.Array) -> jax.Array:
        if has_path_prefix(format_path(path), head):
            return update
        parent = format_path(path).rpartition("/")[0]
        method = parent.rpartition("/")[2].removeprefix(METHOD_TAG_PREFIX)
        return update * get_learning_rate_scale(scale, method)

    return optax.stateless(lambda updates, _: jax.tree.map_with_path(scale_update, updates))
