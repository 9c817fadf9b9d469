"""The typed configuration of a run. Its defaults are the paper's recipe, which the presets share."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ovp_jax._utils.settings import read_settings, validate_settings
from ovp_jax._utils.user_code import FACTORY_NAME, REFERENCE, resolve_reference
from ovp_jax.data.checks import MAX_IMAGE_SIZE, parse_image_size
from ovp_jax.data.loading import resolve_source_path
from ovp_jax.errors import InputError, format_suggestion
from ovp_jax.factors import METHODS, get_method, resolve_method_name
from ovp_jax.models import KERNEL_INITS, MODELS, STAGES, STEMS, has_stem_option
from ovp_jax.optim.optimizers import OPTIMIZERS
from ovp_jax.optim.sgd import WEIGHT_DECAY_TRANSFORMS

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "configs").glob("*.toml"))}
# The built-in choices of a setting, and the other settings that apply only to those choices.
BUILT_IN_SETTINGS: dict[str, tuple[Collection[str], tuple[str, ...]]] = {
    "model": (MODELS, ("width", "stem", "init", "stages")),
    "optimizer": (
        OPTIMIZERS,
        ("momentum", "nesterov", "bias_lr", "bias_weight_decay", "other_weight_decay", "decay_on"),
    ),
}


def _make_choice_validator(choices: Iterable[str]) -> AfterValidator:
    def check_choice(value: str) -> str:
        if value not in choices:
            raise ValueError(format_suggestion(value, choices))
        return value

    return AfterValidator(check_choice)


def _validate_model(name: str) -> str:
    if name not in MODELS and not REFERENCE.fullmatch(name) and not FACTORY_NAME.fullmatch(name):
        hint = "" if {".", ":"} & set(name) else f"{format_suggestion(name, MODELS)} "
        raise ValueError(f"{hint}A user-defined model is FILE.py:NAME or PACKAGE.MODULE:NAME.")
    return name


def _validate_optimizer(name: str) -> str:
    if name not in OPTIMIZERS and not FACTORY_NAME.fullmatch(name):
        raise ValueError(format_suggestion(name, OPTIMIZERS))
    return name


def _validate_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"It should be a regex: {error}.") from None
    return pattern


def _validate_method(name: str) -> str:
    if name.partition("-")[0] in METHODS:
        get_method(name)
    elif name not in ("none", "auto"):
        raise ValueError(format_suggestion(name, ("none", "auto", *METHODS)))
    return resolve_method_name(name)


def _parse_stages(value: Any) -> tuple[str, ...]:
    """Parses "all", "C1,C3", "C1-C3" or a list of such strings."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    stages: set[str] = set()
    for part in re.split(r"[,\s]+", text.strip().upper().replace("ALL", "C1-C5")):
        match = re.fullmatch(r"C([1-5])(?:-C([1-5]))?", part)
        if not match or not (span := STAGES[int(match[1]) - 1 : int(match[2] or match[1])]):
            raise ValueError("Expected stages from C1 to C5, such as C1,C3 or C1-C3 or all.")
        stages.update(span)
    return tuple(sorted(stages))


def _normalize_image_size(value: Any) -> int | str:
    """Returns the side of a square, and otherwise "HxW", so that each size has one run name."""
    height, width = parse_image_size(value)
    return height if height == width else f"{height}x{width}"


class Config(BaseModel):
    """The settings of a run. Every field is a TOML key and an option of the train command."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    data: str = "cifar10"
    """sample, a TFDS name, an image directory, a CSV of paths and labels, or an .npz file."""
    image_size: Annotated[int | str, BeforeValidator(_normalize_image_size)] | None = None
    """Scale each image to cover this size in pixels, and crop its center: N for a square, or HxW for a
    height and a width, such as 96x160."""
    max_image_size: int | None = Field(None, ge=1, le=MAX_IMAGE_SIZE)
    """Without image_size, resize to this if the images are larger or differ in size."""
    train_limit: int | None = Field(None, ge=2)
    """Train on a fixed random subset of this size."""
    test_limit: int | None = Field(None, ge=1)
    """Test on a fixed random subset of this size."""
    validation: float = Field(0.0, ge=0, lt=1)
    """Hold out this fraction of the training images, and save the epoch with the best accuracy on them."""

    model: Annotated[str, AfterValidator(_validate_model)] = "vgg11"
    """vgg11, vgg13, vgg16, vgg19, resnet9, resnet18, resnet34, resnet50, mobilenetv2, mobilenetv3_small,
    efficientnet_b0 or convnext_atto; or your own Linen or NNX classifier, as FILE.py:NAME or
    PACKAGE.MODULE:NAME."""
    width: float = Field(1.0, gt=0, le=8)
    """Width multiplier for the channel counts and the head."""
    stem: Annotated[str, _make_choice_validator((*STEMS, "auto"))] = "small"
    """The first layers of any model but a VGG: small, imagenet, or auto for imagenet above 64 pixels."""
    method: Annotated[str, AfterValidator(_validate_method)] = "tqrd"
    """Factorization method: auto (which is whitened), none, tqrd, rsvd, scaled_qr, normed, lu, doconv,
    expandnet, acnet, repvgg, orepa or spectral. Some take a size suffix, such as orepa-32."""
    stages: Annotated[tuple[str, ...], BeforeValidator(_parse_stages)] = STAGES
    """The stages to factorize, as in C1,C3 or C1-C3 or all."""
    layers: Annotated[str, AfterValidator(_validate_regex)] | None = None
    """Factorize only the convolutions whose path, such as C2_0/Conv_1/kernel, contains this regex."""
    dense_layers: Annotated[str, AfterValidator(_validate_regex)] | None = None
    """Also factorize the dense layers whose path contains this regex."""
    keep_step: bool = False
    """Factorize inside the optimizer, which keeps each layer's update norm equal to the plain network's."""
    factorize_after: int = Field(0, ge=0, le=10**6)
    """Train the plain network for this many epochs first."""
    refactorize_every: int | None = Field(None, ge=1, le=10**6)
    """Refactorize the kernels at this interval, in epochs."""
    collapse_after: int | None = Field(None, ge=1, le=10**6)
    """Collapse the factors after this epoch, and continue with the plain network."""
    log_layers: bool = False
    """Record each layer's effective learning rate and condition numbers every epoch, and plot them."""
    init: Annotated[str, _make_choice_validator(KERNEL_INITS)] = "uniform"
    """Kernel initializer: uniform (PyTorch's default), normal (He) or orthogonal."""
    pretrained: str | None = None
    """Fine-tune an ovp model, or a timm model by hub name or path. It sets model, width and stem."""
    pretrained_lr_scale: float = Field(0.1, ge=0)
    """With pretrained, the learning-rate multiplier of all layers except the head."""

    epochs: int = Field(150, ge=1, le=10**6)
    """Number of training epochs."""
    min_steps: int = Field(0, ge=0, le=10**9)
    """Multiply epochs by up to 10 to reach this many steps. Ignored with --epochs or --pretrained."""
    batch_size: int = Field(64, ge=2)
    """Global batch size, across all devices."""
    optimizer: Annotated[str, AfterValidator(_validate_optimizer)] = "sgd"
    """sgd, adamw or muon. Overriding it also resets the learning rates and weight decays that you omit."""
    lr: float = Field(0.002, gt=0)
    """The learning rate; with a schedule, its peak value."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """The momentum of SGD or Muon, or AdamW's beta1."""
    nesterov: bool = False
    """Use Nesterov momentum."""
    weight_decay: float = Field(0.001, ge=0)
    """Weight decay of kernels and factors, and by default of all other parameters except biases."""
    other_weight_decay: float | None = Field(None, ge=0)
    """Weight decay of normalization scales and the head; by default weight_decay."""
    decay_on: Annotated[str, _make_choice_validator(WEIGHT_DECAY_TRANSFORMS)] = "factors"
    """Target of weight decay: factors, or product for the collapsed kernel."""
    bias_lr: float | None = Field(None, ge=0)
    """The learning rate of biases; by default lr."""
    bias_weight_decay: float = Field(0.0, ge=0)
    """L2 weight decay of biases."""
    schedule: Annotated[str, _make_choice_validator(("constant", "cosine"))] = "constant"
    """Learning-rate schedule: constant, or cosine decay to zero."""
    warmup_epochs: float = Field(0.0, ge=0, le=10**6)
    """Increase the learning rate linearly from zero for this many epochs."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The probability mass of each label that is distributed over all classes."""
    logit_adjustment: float | None = Field(None, ge=0, le=10)
    """Add this multiple of the log class frequencies to the logits in the loss, so that rare classes are
    learned; 0 disables it. By default 1 if one class has at least twice the training images of another."""
    flip: bool = False
    """Flip each training image horizontally with probability 0.5."""
    crop: bool = False
    """Randomly translate each training image by up to an eighth of its side length."""
    resized_crop: float = Field(0.0, ge=0, lt=1)
    """Instead of crop, enlarge a random box of at least this fraction of each training image's area, such
    as 0.35; 0 disables it."""
    mixup: float = Field(0.0, ge=0, le=100)
    """Blend pairs of training images and labels in Beta(X, X) proportions, such as 0.2; 0 disables it."""
    cutmix: float = Field(0.0, ge=0, le=100)
    """Paste a box of another training image, with a Beta(X, X) fraction of the area, such as 1; 0 disables
    it. With mixup, each image gets one of the two."""
    average: float = Field(0.0, ge=0, lt=1)
    """Evaluate and save an exponential moving average of the collapsed weights, with this per-step decay,
    such as 0.999."""
    precision: Annotated[str, _make_choice_validator(("float32", "bfloat16"))] = "float32"
    """Compute dtype for training: float32 or bfloat16. Parameters stay float32."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Random seed for initialization, batch order, augmentation and dropout."""

    def is_factored(self, epoch: int) -> bool:
        """Checks whether an epoch trains factorized kernels.

        Args:
          epoch: the epoch, counted from 1.

        Returns:
          False for method "none", and for an epoch outside `factorize_after` and `collapse_after`.
        """
        return self.method != "none" and self.factorize_after < epoch <= (self.collapse_after or epoch)

    def to_toml(self) -> str:
        """Returns the settings as TOML, omitting those that are None."""
        return tomli_w.dumps(self.model_dump(exclude_none=True))

    def get_run_name(self) -> str:
        """Returns a name that hashes the non-default settings, so that adding settings does not change it."""
        changed = repr(sorted(self.model_dump(exclude_defaults=True).items()))
        match = REFERENCE.fullmatch(self.model) or FACTORY_NAME.fullmatch(self.model)
        model = match["name"] if match else self.model
        return f"{model}_{self.method}-{hashlib.sha256(changed.encode()).hexdigest()[:8]}"


def load_config(source: Config | str | os.PathLike[str], /, **overrides: Any) -> Config:
    """Loads and validates a config.

    >>> load_config("resnet50b_rsvd", epochs=3).stages
    ('C1', 'C2')

    Args:
      source: a `Config`, the name of a preset, or a TOML file.
      **overrides: settings that override those of `source`, as values or as strings to parse.

    Returns:
      The config, with the `data`, `model` and `pretrained` paths resolved. No model is imported.

    Raises:
      InputError: if `source` cannot be loaded, or a setting is unknown, invalid or conflicts with another.
    """
    settings = dict(source) if isinstance(source, Config) else read_settings(source, PRESETS)
    validate_settings(Config, settings, f"{source}: ")
    settings = _get_optimizer_defaults({}, settings.get("optimizer")) | settings
    if "epochs" in overrides:
        settings["min_steps"] = 0
    settings |= _get_optimizer_defaults(settings, overrides.get("optimizer"))
    config = validate_settings(Config, settings | overrides, "", strict=False)
    config = _reset_built_in_settings(config, settings, overrides)
    if config.schedule == "cosine" and config.warmup_epochs >= config.epochs:
        raise InputError(
            f"warmup_epochs={config.warmup_epochs:g} must be less than epochs={config.epochs}. Lower it."
        )
    if config.factorize_after >= (last_epoch := min(config.epochs, config.collapse_after or config.epochs)):
        raise InputError(
            f"factorize_after={config.factorize_after} must be less than {last_epoch}, the last factorized "
            "epoch that epochs and collapse_after allow. Lower it."
        )
    if config.keep_step and config.method != "none" and not get_method(config.method).steers:
        raise InputError(
            f"keep_step=True is incompatible with method={config.method!r}, which changes only the update "
            "norm. Set keep_step=False."
        )
    if config.decay_on == "product" and config.optimizer != "sgd":
        raise InputError(f"decay_on='product' requires optimizer='sgd', got {config.optimizer!r}.")
    if config.stem == "imagenet" and not has_stem_option(config.model) and not config.pretrained:
        raise InputError(f"stem='imagenet' does not apply to model={config.model!r}. Set stem='small'.")
    paths = {
        "data": resolve_source_path(config.data),
        "model": resolve_reference(config.model),
        "pretrained": config.pretrained and resolve_source_path(config.pretrained),
    }
    if re.search("[\ud800-\udfff]", "".join(filter(None, paths.values()))):
        raise InputError(
            "The data, model or pretrained path is not valid UTF-8, which config.toml needs. Rename it."
        )
    return config.model_copy(update=paths)


def _reset_built_in_settings(
    config: Config, settings: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Config:
    """Resets the `settings` of a built-in model or optimizer that a user-defined one replaces.

    Raises:
      InputError: if such a setting is given together with the user-defined model or optimizer.
    """
    for key, (choices, names) in BUILT_IN_SETTINGS.items():
        if getattr(config, key) in choices:
            continue
        defaults = {name: Config.model_fields[name].default for name in names}
        is_replaced = key not in settings or settings[key] in choices
        for name, default in defaults.items():
            if getattr(config, name) != default and (name in overrides or not is_replaced):
                raise InputError(
                    f"{name}={getattr(config, name)!r} applies only to a built-in {key}, not to "
                    f"{getattr(config, key)}. {'Use layers' if name == 'stages' else 'Set it in your code'}."
                )
        config = config.model_copy(update=defaults)
    return config


def _get_optimizer_defaults(settings: Mapping[str, Any], optimizer: Any) -> dict[str, Any]:
    """Returns the settings to replace if `optimizer` differs from the one that `settings` are tuned for."""
    if optimizer not in list(OPTIMIZERS) or optimizer == settings.get("optimizer", "sgd"):
        return {}
    return {"bias_lr": None, "other_weight_decay": None} | OPTIMIZERS[optimizer].defaults
