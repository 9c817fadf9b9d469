"""timm's checkpoint directory: a safetensors state dict, and a config with the preprocessing and classes."""

import json
import math
from typing import Any

import safetensors.numpy

from ovp_jax.errors import InputError
from ovp_jax.models.preprocessing import Preprocessing
from ovp_jax.models.spec import ModelSpec
from ovp_jax.serving.model import Model
from ovp_jax.serving.model_file import MODEL_FILE
from ovp_jax.serving.timm_config import ARCHITECTURES, CONFIG_FILE
from ovp_jax.serving.timm_weights import convert_to_timm, get_end_layer_names


def serialize_checkpoint(model: Model) -> dict[str, bytes]:
    """Serializes a model for `timm.create_model("local-dir:DIRECTORY", pretrained=True)`.

    Args:
      model: a built-in model.

    Returns:
      The content of each file of the directory, by name.

    Raises:
      InputError: if timm has no such architecture, width or stem, or the model pads its images.
    """
    architecture = _get_architecture_name(model.spec)
    # timm replaces these layers for a caller who passes another `in_chans` or `num_classes`.
    first_conv, classifier = get_end_layer_names(model.spec.build_network())
    config = {
        "architecture": architecture,
        "num_classes": len(model.class_names),
        "label_names": model.class_names,
        "model_args": {"in_chans": model.spec.preparation.output_shape[-1]},
        "pretrained_cfg": {
            "first_conv": first_conv,
            "classifier": classifier,
            **_describe_preprocessing(model.spec.preparation),
        },
    }
    return {
        MODEL_FILE: safetensors.numpy.save(convert_to_timm(model.spec, model.variables), {"format": "pt"}),
        CONFIG_FILE: f"{json.dumps(config, indent=2)}\n".encode(),
    }


def _get_architecture_name(spec: ModelSpec) -> str:
    names_by_width = {width: name for name, (model, width) in ARCHITECTURES.items() if model == spec.model}
    if not names_by_width:
        models = dict.fromkeys(model for model, _ in ARCHITECTURES.values())
        problem = f"one of the models {', '.join(models)}, but got {spec.model}"
    elif spec.width not in names_by_width:
        widths = " or ".join(f"{width:g}" for width in names_by_width)
        problem = f"width={widths} for {spec.model}, but got width={spec.width:g}"
    elif spec.stem != "imagenet":
        problem = f"stem='imagenet', but got stem={spec.stem!r}"
    else:
        return names_by_width[spec.width]
    raise InputError(f"format='timm' needs {problem}. Export it as ONNX instead.")


def _describe_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    height, width, channel_count = preprocessing.output_shape
    if (height, width) != preprocessing.cropped_shape:
        raise InputError(
            f"The model pads its inputs from {preprocessing.cropped_shape} to {(height, width)} pixels, "
            "which format='timm' cannot describe. Train with a larger image_size, or export it as ONNX."
        )
    return {
        "input_size": [channel_count, height, width],
        "interpolation": preprocessing.interpolation,
        "crop_pct": _get_crop_fraction(preprocessing),
        "crop_mode": "center",
        "mean": [value / 255 for value in preprocessing.mean],
        "std": [value / 255 for value in preprocessing.std],
    }


def _get_crop_fraction(preprocessing: Preprocessing) -> float:
    """Returns a `crop_pct` for which timm's resized size, `floor(input_size / crop_pct)`, is the model's."""
    sizes = list(zip(preprocessing.cropped_shape, preprocessing.image_shape[:2], strict=True))
    if all(int(cropped / preprocessing.crop_fraction) == resized for cropped, resized in sizes):
        return preprocessing.crop_fraction
    return math.nextafter(min(cropped / resized for cropped, resized in sizes), 0)
