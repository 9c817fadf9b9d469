"""Loads models to fine-tune: ovp_jax model files, and timm's safetensors checkpoints."""

import difflib
from pathlib import Path

import jax
import numpy as np

from ovp_jax._utils.user_code import Factory
from ovp_jax.errors import InputError, format_suggestion
from ovp_jax.models import build_model
from ovp_jax.models.spec import ModelSpec
from ovp_jax.serving.hub import HUB_NAME, download_model
from ovp_jax.serving.model import Model
from ovp_jax.serving.model_file import MODEL_FILE, load_model, read_safetensors
from ovp_jax.serving.timm_config import ARCHITECTURES, CONFIG_FILE, read_timm_config
from ovp_jax.serving.timm_weights import convert_from_timm, get_class_count

_SUGGESTED_HUB_NAMES = (
    "timm/resnet18.a1_in1k",
    "timm/resnet34.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/mobilenetv2_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/convnext_atto.d2_in1k",
)


class _TimmModel(Model):
    def compute_fingerprint(self) -> str:
        """Replaces the class names by indices, as in the fingerprints that runs have stored."""
        indices = tuple(map(str, range(len(self.class_names))))
        return Model(
            self.spec.model_copy(update={"class_names": indices}), self.variables
        ).compute_fingerprint()


def load_pretrained(source: str, model: Factory | None = None) -> Model:
    """Loads a model to fine-tune.

    Args:
      source: a run directory, a safetensors file, a directory with one, or a hub `name[@revision]`.
      model: the code of a user-defined model, as for `load_model`.

    Returns:
      The model, with plain kernels.

    Raises:
      InputError: if `source` cannot be found or downloaded, or is not a supported model.
    """
    path = Path(source) if Path(source).exists() else _download_missing_source(source)
    file = path / MODEL_FILE if path.is_dir() else path
    arrays, metadata = read_safetensors(file)
    if "ovp_jax" in metadata:
        return load_model(file, model)
    if model:
        raise InputError(f"{file} was not written by ovp_jax, so a user-defined model cannot load it.")
    return _convert_timm_model(arrays, file)


def _download_missing_source(source: str) -> Path:
    sibling_paths = [str(path) for path in Path(source).parent.glob("*")]
    hub_name = HUB_NAME.fullmatch(source)
    if not hub_name or source.endswith(".safetensors"):
        choices = [*_SUGGESTED_HUB_NAMES, *sibling_paths]
        raise InputError(f"There is no pretrained model {source!r}. {format_suggestion(source, choices)}")
    try:
        return download_model(**hub_name.groupdict())
    except InputError as error:
        if similar_paths := difflib.get_close_matches(source, sibling_paths, n=1):
            raise InputError(f"{error} Did you mean {similar_paths[0]!r}?") from None
        raise


def _convert_timm_model(arrays: dict[str, np.ndarray], file: Path) -> Model:
    config_path = file.with_name(CONFIG_FILE)
    config = read_timm_config(config_path)
    architecture = _infer_resnet_name(arrays) if config.is_resnet else config.architecture
    model, width = ARCHITECTURES[architecture]
    class_count = get_class_count(build_model(model), arrays)
    spec = ModelSpec(
        model=model,
        width=width,
        stem="imagenet",
        # With num_classes=0, fine-tuning replaces this one-class head.
        class_names=config.get_class_names(class_count) if class_count else ("0",),
        preparation=config.build_preprocessing(),
    )
    try:
        variables = convert_from_timm(spec, arrays)
    except InputError as error:
        # The weights do not identify the others: tf_efficientnet_b0 differs only in padding and epsilon.
        hint = (
            "" if config_path.exists() else f" Any other architecture needs timm's {CONFIG_FILE} beside it."
        )
        expected = (
            "a plain timm ResNet18, ResNet34 or ResNet50" if config.is_resnet else f"timm's {architecture}"
        )
        raise InputError(f"{file} is neither an ovp_jax model nor {expected}: {error}.{hint}") from None
    return _TimmModel(spec, jax.device_put(variables))


def _infer_resnet_name(arrays: dict[str, np.ndarray]) -> str:
    if "layer1.0.conv3.weight" in arrays:
        return "resnet50"
    return "resnet34" if "layer1.2.conv1.weight" in arrays else "resnet18"
