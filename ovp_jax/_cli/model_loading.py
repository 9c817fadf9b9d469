"""Loads the MODEL argument of a command, and imports only the runtime that it needs."""

from pathlib import Path

from ovp_jax.errors import InputError
from ovp_jax.serving.classifier import Classifier

_ONNX_PREFIX = b"\x08\x08\x12\x07ovp_jax"  # the IR version and the producer, as protobuf encodes them


def load_classifier(path: Path, model: str | None) -> Classifier:
    """Loads an ONNX export, or else calls `load_model` with the same arguments."""
    if not is_onnx_file(path):
        from ovp_jax.process import tune_process
        from ovp_jax.serving import load_model

        tune_process()
        return load_model(path, model)
    if model is not None:
        raise InputError(f"{path} is an ONNX file, which contains its network, so omit --model.")
    from ovp_jax.serving.onnx_model import OnnxModel

    return OnnxModel(path.read_bytes(), path)


def is_onnx_file(path: Path) -> bool:
    """Returns whether `path` is a file with the suffix .onnx, or an ONNX export under another name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".onnx" or file.read(len(_ONNX_PREFIX)) == _ONNX_PREFIX
