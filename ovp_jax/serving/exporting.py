"""Exports a model for another runtime, and verifies the export before writing it."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from ovp_jax._utils.files import write_atomically
from ovp_jax.errors import InputError, format_suggestion
from ovp_jax.inference.dynamic_batch import trace_with_dynamic_batch
from ovp_jax.inference.folding import fold_affine_maps
from ovp_jax.inference.tracing import uses_half_precision
from ovp_jax.serving.export_sources import ExportSource, create_export_source
from ovp_jax.serving.formats import TracedModel
from ovp_jax.serving.model import Model

FORMATS = ("onnx", "stablehlo")  # each has a module in `formats`, imported on first use
MAX_BYTES = 2**31 - 2**24  # protobuf and FlatBuffers are both limited to 2 GiB
TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 5e-2  # the export computes in float32, so it lacks the original's rounding errors


def export_model(
    model: Any,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    variables: Any = None,
    input_shape: Sequence[int] | None = None,
) -> float:
    """Exports `model` in inference mode, verifies the export on four inputs, and writes it atomically.

    The export computes in float32, for any batch size. Factorized kernels are collapsed, and BatchNorm is
    folded into them.

    Args:
      model: a `Model`, whose export takes uint8 images. Or a Linen module, an NNX module, or a function
        `model(variables, inputs)`, whose export takes float32 inputs. A module is copied and set to inference
        mode, through `eval()` and through parameters or attributes such as `train` and `deterministic`.
      path: the output file.
      format: "onnx" or "stablehlo". By default "stablehlo" if that is the suffix of `path`, or else "onnx".
      variables: for a Linen module or a function, all its variable collections.
      input_shape: for all but a `Model`, the shape of one example, without the batch axis.

    Returns:
      The maximum absolute difference between the outputs of the export and of `model`.

    Raises:
      InputError: if an argument is invalid, the model fails to trace or uses a primitive that `format` does
        not support, the weights exceed the 2 GiB limit, or the outputs are not finite or differ by more than
        `TOLERANCE`, relative to the largest output if that exceeds 1.
    """
    if format is None:
        format = "stablehlo" if Path(path).suffix.lower() == ".stablehlo" else "onnx"
    content, difference = serialize_model(model, format, variables=variables, input_shape=input_shape)
    write_atomically(Path(path), content)
    return difference


def check_format(format: str, choices: Sequence[str] = FORMATS) -> None:
    """Raises InputError if `format` is not one of `choices`."""
    if format not in choices:
        raise InputError(f"Unknown format {format!r}. {format_suggestion(format, choices)}")


def serialize_model(
    model: Any, format: str, *, variables: Any = None, input_shape: Sequence[int] | None = None
) -> tuple[bytes, float]:
    """Returns the content of the file that `export_model` would write, and that function's result."""
    check_format(format)
    source = create_export_source(model, variables, input_shape)
    _check_size(source, format)
    expected, tolerance = _compute_reference(source)
    content = _serialize_source(source, format)
    with convert_errors(f"export the model with format={format!r}"), jax.default_matmul_precision("highest"):
        logits = _import_backend(format).compute_logits(content, source.sample_inputs)
    difference = float(np.abs(logits - expected).max()) if logits.shape == expected.shape else np.inf
    if not difference <= tolerance * max(1, np.abs(expected).max()):
        raise InputError(
            f"The {format} file's logits differ from the model's by {difference:.2g}, so it was not written."
        )
    return content, difference


def serialize_unverified_model(model: Model, format: str) -> bytes:
    """Returns the content that `serialize_model` would, without running it or `model`."""
    source = create_export_source(model, None, None)
    _check_size(source, format)
    return _serialize_source(source, format)


def _check_size(source: ExportSource, format: str) -> None:
    byte_count = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(source.variables))
    if byte_count > MAX_BYTES:
        raise InputError(f"The model's {byte_count:,} bytes exceed the 2 GiB limit of format={format!r}.")


def _import_backend(format: str) -> ModuleType:
    return importlib.import_module(f"ovp_jax.serving.formats.{format}_format")


def _compute_reference(source: ExportSource) -> tuple[np.ndarray, float]:
    """Returns the output of the unmodified forward pass on the sample inputs, and the tolerance for it."""
    apply, inputs = jax.jit(source.apply), source.sample_inputs
    with jax.default_matmul_precision("highest"):
        with convert_errors(f"trace the model with inputs of shape {inputs.shape}"):
            traced = apply.trace(source.variables, inputs)
        if not jax.tree_util.all_leaves([traced.out_info]):
            raise InputError(f"The model must return one array, got a {type(traced.out_info).__name__}.")
        expected = np.asarray(apply(source.variables, inputs), np.float32)
    if not np.isfinite(expected).all():
        raise InputError("The model returns NaN or infinity for random inputs, so no export can be verified.")
    return expected, HALF_PRECISION_TOLERANCE if uses_half_precision(traced.jaxpr) else TOLERANCE


def _serialize_source(source: ExportSource, format: str) -> bytes:
    inputs = source.sample_inputs
    with convert_errors("trace the model with a dynamic batch size"):
        images, logits = trace_with_dynamic_batch(
            source.apply, source.variables, inputs.shape[1:], inputs.dtype
        )
    model = TracedModel(source.name, images, fold_affine_maps(logits), source.variables, source.metadata)
    with convert_errors(f"export the model with format={format!r}"):
        return _import_backend(format).serialize_model(model)


@contextmanager
def convert_errors(action: str) -> Iterator[None]:
    """Converts an exception of the model, JAX or the format's runtime to a one-line `InputError`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        message = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot {action}. {type(error).__name__}: {message}") from error
