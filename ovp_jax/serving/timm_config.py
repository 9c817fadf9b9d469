"""timm's config.json. Each field that changes the network or its preprocessing is applied or rejected."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from ovp_jax._utils.resizing import Interpolation
from ovp_jax.data.checks import MAX_IMAGE_SIZE
from ovp_jax.errors import InputError
from ovp_jax.models.preprocessing import Preprocessing

CONFIG_FILE = "config.json"

_Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)]

# timm's name of each supported architecture, with its built-in model and width.
ARCHITECTURES: dict[str, tuple[str, float]] = {
    "resnet18": ("resnet18", 1),
    "resnet34": ("resnet34", 1),
    "resnet50": ("resnet50", 1),
    "mobilenetv2_035": ("mobilenetv2", 0.35),
    "mobilenetv2_050": ("mobilenetv2", 0.5),
    "mobilenetv2_075": ("mobilenetv2", 0.75),
    "mobilenetv2_100": ("mobilenetv2", 1),
    "mobilenetv2_140": ("mobilenetv2", 1.4),
    "mobilenetv3_small_050": ("mobilenetv3_small", 0.5),
    "mobilenetv3_small_075": ("mobilenetv3_small", 0.75),
    "mobilenetv3_small_100": ("mobilenetv3_small", 1),
    "efficientnet_b0": ("efficientnet_b0", 1),
    "convnext_atto": ("convnext_atto", 1),
    "convnext_femto": ("convnext_atto", 1.2),
    "convnext_pico": ("convnext_atto", 1.6),
}

# The arguments of timm's constructors, with the values that give the networks implemented here.
_SUPPORTED_MODEL_ARGS: dict[str, list[Any]] = {"global_pool": ["avg"], "output_stride": [32]}
_SUPPORTED_RESNET_ARGS: dict[str, list[Any]] = _SUPPORTED_MODEL_ARGS | {
    "act_layer": ["relu"],
    "avg_down": [False],
    "base_width": [64],
    "block_args": [{}],
    "block_reduce_first": [1],
    "cardinality": [1],
    "channels": [[64, 128, 256, 512]],
    "down_kernel_size": [1],
    "norm_layer": ["batchnorm", "batchnorm2d"],
    "replace_stem_pool": [False],
    "stem_type": [""],
    "stem_width": [64],
}
# These affect only initialization and regularization, or are checked through the weights' shapes.
_UNRESTRICTED_MODEL_ARGS = {
    "bn_momentum",
    "drop_block_rate",
    "drop_path_rate",
    "drop_rate",
    "head_init_scale",
    "in_chans",
    "layers",
    "ls_init_value",
    "num_classes",
    "zero_init_last",
}


class TimmConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """The top-level and `pretrained_cfg` fields that timm acts on, with timm's defaults."""

    architecture: str = "resnet18"  # a ResNet's depth is inferred from its weights
    model_args: dict[str, Any] = {}
    global_pool: Literal["avg"] = "avg"
    custom_load: Literal[False] = False
    hf_hub_filename: Literal["model.safetensors", "pytorch_model.bin"] = "model.safetensors"
    label_offset: Literal[0] = 0
    label_names: list[str] | dict[int, str] = []
    input_size: tuple[PositiveInt, _Side, _Side] = (3, 224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, ...] = (0.229, 0.224, 0.225)
    crop_mode: Literal["center"] = "center"
    crop_pct: float = Field(0.875, ge=0.1, le=1)
    interpolation: Interpolation = "bicubic"

    @model_validator(mode="before")
    @classmethod
    def _flatten_fields(cls, raw_config: Any) -> Any:
        """Flattens `pretrained_cfg`. Older files are already flat, and use `labels` for `label_names`."""
        if not isinstance(raw_config, dict) or not isinstance(raw_config.get("pretrained_cfg", {}), dict):
            raise ValueError("the file and its pretrained_cfg must be JSON objects")
        fields = {"label_names": raw_config.get("labels")} | raw_config | raw_config.get("pretrained_cfg", {})
        fields |= {key: raw_config[key] for key in ("architecture", "label_names") if raw_config.get(key)}
        return {key: value for key, value in fields.items() if value is not None}

    @field_validator("architecture")
    @classmethod
    def _check_architecture(cls, name: str) -> str:
        if name not in ARCHITECTURES:
            raise ValueError(f"architecture is {name!r:.80}, which is not one of {', '.join(ARCHITECTURES)}")
        return name

    @model_validator(mode="after")
    def _check_model_args(self) -> Self:
        supported_values = _SUPPORTED_RESNET_ARGS if self.is_resnet else _SUPPORTED_MODEL_ARGS
        for name, value in self.model_args.items():
            if name not in _UNRESTRICTED_MODEL_ARGS and value not in [None, *supported_values.get(name, [])]:
                raise ValueError(f"{name}={value!r} is not supported")
        return self

    @model_validator(mode="after")
    def _check_channel_count(self) -> Self:
        if not {len(self.mean), len(self.std)} <= {1, self.channel_count}:
            raise ValueError(f"mean and std need 1 value, or 1 for each of {self.channel_count} channels")
        return self

    @property
    def is_resnet(self) -> bool:
        return self.architecture.startswith("resnet")

    @property
    def channel_count(self) -> int:
        return self.model_args.get("in_chans") or self.input_size[0]

    def build_preprocessing(self) -> Preprocessing:
        mean, std = (
            tuple(255 * value for value in values) * (self.channel_count // len(values))
            for values in (self.mean, self.std)
        )
        height, width = (int(side / self.crop_pct) for side in self.input_size[1:])  # before timm's crop
        return Preprocessing(
            image_shape=(height, width, self.channel_count),
            mean=mean,
            std=std,
            crop_fraction=self.crop_pct,
            interpolation=self.interpolation,
        )

    def get_class_names(self, class_count: int) -> tuple[str, ...]:
        """Returns `label_names`, with the index for each class that it omits."""
        names = self.label_names
        names_by_index = names if isinstance(names, dict) else dict(enumerate(names))
        is_wrong_length = isinstance(names, list) and len(names) not in (0, class_count)
        if is_wrong_length or not names_by_index.keys() <= set(range(class_count)):
            raise InputError(
                f"The label_names in {CONFIG_FILE} do not match the {class_count} outputs of the classifier."
            )
        return tuple(names_by_index.get(index, str(index)) for index in range(class_count))


def read_timm_config(path: Path) -> TimmConfig:
    """Returns the config at `path`. Without one, the size and normalization are ImageNet's, with no crop."""
    if not path.exists():
        return TimmConfig(crop_pct=1)
    try:
        config = TimmConfig.model_validate(json.loads(path.read_bytes()))
        config.build_preprocessing()
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = first_error["msg"].removeprefix("Value error, ")
        if first_error["type"] != "value_error":
            reason = f"{first_error['loc'][0]} is {first_error['input']!r:.80}. {reason}"
    except (ValueError, TypeError, RecursionError) as error:
        reason = str(error)
    else:
        return config
    raise InputError(f"{path} does not describe a supported timm model: {reason}.")
