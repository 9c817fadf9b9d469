"""The model file: variables by Flax path and the training record, with a spec and checksum as metadata."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util
from pydantic import ValidationError

from ovp_jax._utils.files import check_format_version, compute_checksum, write_atomically
from ovp_jax._utils.user_code import Factory
from ovp_jax.errors import InputError
from ovp_jax.models.spec import ModelSpec
from ovp_jax.serving.model import Model
from ovp_jax.serving.training_record import TrainingRecord

MODEL_FILE = "model.safetensors"
FORMAT_VERSION = 2  # adds user-defined models; a built-in model is still written as version 1


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes a model file atomically.

    Args:
      model: the model to save.
      path: the output file.
    """
    record = model.training_record or TrainingRecord.create_missing()
    arrays, spec = model.to_arrays() | record.to_arrays(), model.spec.model_dump(mode="json")
    version = FORMAT_VERSION if model.spec.definition else 1
    header = {"format_version": version, "spec": spec, "checksum": compute_checksum(arrays, spec)}
    write_atomically(Path(path), safetensors.numpy.save(arrays, {"ovp_jax": json.dumps(header)}))


def load_model(path: str | os.PathLike[str], model: Factory | str | None = None) -> Model:
    """Loads a trained model. No code that the file names is imported.

    Args:
      path: a model file, or a run directory that contains one.
      model: for a user-defined model, the class or function that it was trained with, or a reference to that
        as FILE.py:NAME or PACKAGE.MODULE:NAME.

    Returns:
      The model. `load_model(path)(images)` returns logits.

    Raises:
      InputError: if the file is missing or corrupt, was not written by ovp_jax, or has a newer format; or
        if it needs `model`, and that is missing or has another definition.
    """
    path = Path(path)
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise InputError(
                f"{path} has no {MODEL_FILE}. Pass a run directory in which an epoch has finished."
            )
        path /= MODEL_FILE
    arrays, metadata = read_safetensors(path)
    if "ovp_jax" not in metadata:
        raise InputError(f"{path} was not written by ovp_jax. Pass a run directory or its {MODEL_FILE}.")
    try:
        header = json.loads(metadata["ovp_jax"])
        check_format_version(header["format_version"], FORMAT_VERSION, path)
        if header["checksum"] != compute_checksum(arrays, header["spec"]):
            raise InputError(f"{path} is corrupt: it does not match its checksum. Copy it again.")
        spec = ModelSpec.model_validate(header["spec"])
        record = TrainingRecord.pop_from(arrays)
    except (json.JSONDecodeError, KeyError, TypeError, ValidationError):
        raise InputError(f"{path} is corrupt: its metadata cannot be parsed. Copy it again.") from None
    spec = spec.attach_factory(model, path)
    return Model(spec, jax.device_put(traverse_util.unflatten_dict(arrays, sep="/")), record)


def read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, ValueError, AttributeError) as error:
        if path.suffix.lower() == ".onnx":
            raise InputError(
                f"{path} is an ONNX file, which only the evaluate and predict commands accept. "
                f"Pass its run directory or {MODEL_FILE}."
            ) from None
        raise InputError(f"{path} is truncated, or is not a safetensors file ({error}).") from None
