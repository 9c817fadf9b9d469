"""Describes each kind of model that `export_model` takes as one function of variables and inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import linen as nn

from ovp_jax.errors import InputError
from ovp_jax.factors import collapse_params
from ovp_jax.models.adapters.bindings import clone_linen_module
from ovp_jax.models.adapters.signatures import get_call_arguments
from ovp_jax.serving.model import Model
from ovp_jax.serving.training_record import TrainingRecord

SAMPLE_COUNT = 4


class ExportSource(NamedTuple):
    """A forward pass to export.

    Attributes:
      name: the name of the architecture.
      apply: a function of `variables` and a batch, in inference mode.
      variables: the collapsed variables.
      sample_inputs: the batch on which the export is verified, with the shape and dtype of the input.
      metadata: JSON-serializable values to store in the file.
    """

    name: str
    apply: Callable[[Any, Any], Any]
    variables: Any
    sample_inputs: np.ndarray
    metadata: dict[str, Any]


def create_export_source(model: Any, variables: Any, input_shape: Sequence[int] | None) -> ExportSource:
    """Returns the forward pass of `model`. The arguments and errors are those of `export_model`."""
    if isinstance(model, Model):
        if variables is not None or input_shape is not None:
            raise InputError("A Model has its own variables and input_shape, so both must be None.")
        return _describe_model(model)
    if not callable(model) or isinstance(model, type):
        raise InputError(f"model must be a Model, a Linen or NNX module or a function, got {model!r:.60}.")
    if not isinstance(input_shape, tuple | list) or not all(
        isinstance(size, int | np.integer) and size > 0 for size in input_shape
    ):
        raise InputError(
            f"input_shape must be the shape of one example, such as (32, 32, 3), got {input_shape!r}."
        )
    apply, variables = _get_forward_pass(model, variables)
    inputs = np.random.default_rng(0).standard_normal((SAMPLE_COUNT, *input_shape), np.float32)
    return ExportSource(getattr(model, "__name__", type(model).__name__), apply, variables, inputs, {})


def _describe_model(model: Model) -> ExportSource:
    adapter, preprocessing = model.adapter, model.spec.preparation

    def apply(variables: Any, images: Any) -> Any:
        # TensorRT accepts a uint8 input only as the operand of Cast.
        return adapter.compute_logits(variables, preprocessing(images.astype(np.float32)))

    # Noise at several brightness levels, so that the images also differ in their mean.
    noise = np.random.default_rng(0).integers(256, size=(SAMPLE_COUNT, *preprocessing.image_shape))
    images = (noise >> np.arange(SAMPLE_COUNT).reshape(-1, 1, 1, 1)).astype(np.uint8)
    metadata = {
        "class_names": model.class_names,
        "interpolation": preprocessing.interpolation,
        "crop_fraction": preprocessing.crop_fraction,
        "training_record": (model.training_record or TrainingRecord.create_missing()).to_json(),
    }
    return ExportSource(model.spec.model, apply, model.variables, images, metadata)


def _get_forward_pass(model: Any, variables: Any) -> tuple[Callable[[Any, Any], Any], Any]:
    """Returns a function of collapsed variables and a batch, and those variables."""
    from ovp_jax.models.adapters.nnx_binding import nnx, set_nnx_mode  # a Model may not need NNX

    if isinstance(model, nnx.Module):
        if variables is not None:
            raise InputError("An NNX module holds its own variables, so variables must be None.")
        model = nnx.clone(collapse_params(model))
        set_nnx_mode(model, train=False)
        graph_definition, state = nnx.split(model)

        def apply_nnx(state: Any, inputs: Any) -> Any:
            args, kwargs = get_call_arguments(model, inputs, train=False, key=None)
            return nnx.merge(graph_definition, state, copy=True)(*args, **kwargs)

        return apply_nnx, state
    if variables is None:
        raise InputError(f"A {type(model).__name__} needs variables, such as {{'params': state.params}}.")

    def apply_linen(variables: Any, inputs: Any) -> Any:
        args, kwargs = get_call_arguments(model, inputs, train=False, key=None)
        return clone_linen_module(model, train=False).apply(variables, *args, **kwargs)

    return apply_linen if isinstance(model, nn.Module) else model, collapse_params(variables)
