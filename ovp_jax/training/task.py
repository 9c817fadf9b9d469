"""Resolves a config into a task: the dataset splits and a matching model specification."""

import functools
import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from jaxtyping import Int

from ovp_jax._utils.user_code import FACTORY_NAME, Factory, import_factory, wrap_factory
from ovp_jax.config import Config
from ovp_jax.data import Split, load_dataset
from ovp_jax.data.checks import parse_image_size
from ovp_jax.data.dataset import FINGERPRINT_LENGTH
from ovp_jax.data.images import Size, get_resizing
from ovp_jax.errors import InputError
from ovp_jax.models import MODELS, has_stem_option
from ovp_jax.models.adapters import ModelAdapter
from ovp_jax.models.preprocessing import MIN_SIDE, Preprocessing
from ovp_jax.models.spec import ModelSpec
from ovp_jax.training.factories import Definitions, Factories, get_optimizer_factory, trace_definitions
from ovp_jax.training.kernel_selection import check_kernel_selection
from ovp_jax.training.losses import DEFAULT_LOGIT_ADJUSTMENT, is_imbalanced
from ovp_jax.training.model_files import Model, TrainingRecord, load_pretrained
from ovp_jax.training.optimizer import OptimizerFactory

ARCHITECTURE_SETTINGS = {"model", "width", "stem"}
FINGERPRINT_PREFIX = "v2-"  # absent from the fingerprint of a task on the splits of release 0.3.1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """The data and model of a run. `config` has the settings as resolved against them."""

    config: Config
    train: Split
    validation: Split | None
    test: Split
    spec: ModelSpec
    pretrained: Model | None
    fingerprint: str
    training_record: TrainingRecord | None = None
    optimizer: OptimizerFactory | None = None
    definitions: Definitions = field(default_factory=dict)

    @property
    def adapter(self) -> ModelAdapter:
        return self.spec.create_adapter()

    @property
    def class_counts(self) -> Int[np.ndarray, "classes"]:
        """The number of training images in each class."""
        return np.bincount(self.train.labels, minlength=len(self.spec.class_names))

    @property
    def steps_per_epoch(self) -> int:
        return len(self.train) // self.config.batch_size


class SourceCache:
    """Loads each dataset, model factory and pretrained model once, however many tasks use it.

    Attributes:
      factories: the model and optimizer factories that the caller passed as Python objects.
    """

    def __init__(self, factories: Factories | None = None) -> None:
        self.factories = factories or Factories()
        self.load_dataset = functools.cache(load_dataset)
        self.load_pretrained: Callable[[str, Factory | None], Model] = functools.cache(load_pretrained)
        self.load_model_factory = functools.cache(self._load_model_factory)

    def _load_model_factory(self, model: str) -> Factory | None:
        """Returns the factory for the setting `model`, or None for a built-in model."""
        if model in MODELS:
            return None
        if not FACTORY_NAME.fullmatch(model):
            return wrap_factory(import_factory(model))
        if self.factories.model is None:
            raise InputError(f"model={model!r} was a Python object. Pass it as model, or as FILE.py:NAME.")
        return wrap_factory(self.factories.model)


def load_task(
    config: Config, overridden: Collection[str] = (), sources: SourceCache | None = None, legacy: bool = False
) -> Task:
    """Loads the data and any pretrained model, and resolves `config` against them.

    Args:
      config: the run's settings. A pretrained model replaces its architecture.
      overridden: the settings that the user set explicitly, which must not conflict with that architecture.
      sources: a cache to share with other tasks.
      legacy: whether to use the splits, the loss and the fingerprint of release 0.3.1.

    Returns:
      The task, with its training record and the definitions of any user-defined code.

    Raises:
      InputError: if the data or a model cannot be loaded, or conflicts with `config`.
    """
    sources = sources or SourceCache()
    optimizer = get_optimizer_factory(config, sources.factories.optimizer)
    task = resolve_task(config, overridden, sources, legacy)
    if task.spec.factory or config.layers or config.dense_layers:
        check_kernel_selection(task.config, task.adapter)
    definitions = trace_definitions(task.config, task.spec, optimizer)
    inherited = task.pretrained.training_record if task.pretrained else None
    splits = [task.train, task.validation] if task.validation else [task.train]
    record = _build_training_record(splits, inherited, legacy)
    # Without its weights, the model comes from this run's checkpoint, whose record has all these images.
    if inherited and task.validation and task.pretrained and task.pretrained.variables:
        _warn_if_recorded(task.validation, inherited, config)
    test = _exclude_recorded_images(task.test, record, config).subset(config.test_limit)
    return replace(task, test=test, training_record=record, optimizer=optimizer, definitions=definitions)


def resolve_task(
    config: Config, overridden: Collection[str], sources: SourceCache | None, legacy: bool
) -> Task:
    """Returns the task of `load_task` with the entire test split and no training record."""
    sources = sources or SourceCache()
    factory = sources.load_model_factory(config.model)
    pretrained = sources.load_pretrained(config.pretrained, factory) if config.pretrained else None
    architecture_settings = set() if factory else ARCHITECTURE_SETTINGS
    for key in architecture_settings.intersection(overridden):
        if pretrained and getattr(config, key) not in (
            pretrained_value := getattr(pretrained.spec, key),
            "auto",
        ):
            raise InputError(
                f"{key}={getattr(config, key)!r} conflicts with {config.pretrained}, "
                f"which has {key}={pretrained_value!r}. Omit {key}."
            )
    image_size = _select_image_size(config, pretrained, legacy)
    data = sources.load_dataset(config.data, image_size, config.max_image_size, legacy=legacy)
    train, validation = data.train.subset(config.train_limit), data.validation
    if config.validation and validation is None:
        train, validation = train.hold_out(config.validation, legacy=legacy)
    spec = (
        _adapt_pretrained_spec(pretrained.spec, train, data.class_names, legacy)
        if pretrained
        else _create_spec(config, train, data.class_names)
    )
    if factory:
        spec = spec.replace_factory(factory)

    batch_size = min(config.batch_size, len(train))
    epochs_needed = -(-config.min_steps // (len(train) // batch_size))
    epoch_multiplier = 1 if pretrained else min(max(1, epochs_needed / config.epochs), 10)
    resolved = spec.model_dump(include=architecture_settings) | {
        "batch_size": batch_size,
        "epochs": round(config.epochs * epoch_multiplier),
        "warmup_epochs": config.warmup_epochs * epoch_multiplier,
        "factorize_after": int(config.factorize_after * epoch_multiplier),
        "collapse_after": config.collapse_after and round(config.collapse_after * epoch_multiplier),
        "min_steps": 0,
    }
    # The entire split decides, since a subset of balanced data is imbalanced only by chance.
    if config.logit_adjustment is None and not legacy and is_imbalanced(data.train.labels):
        resolved["logit_adjustment"] = DEFAULT_LOGIT_ADJUSTMENT
    elif config.logit_adjustment == 0 and legacy:  # release 0.3.1 stored the same loss without the setting
        resolved["logit_adjustment"] = None
    fingerprint = data.fingerprint() + (pretrained.compute_fingerprint() if pretrained else "")
    fingerprint = fingerprint if legacy else FINGERPRINT_PREFIX + fingerprint
    config = config.model_copy(update=resolved)
    return Task(config, train, validation, data.test, spec, pretrained, fingerprint)


def get_pretrained_fingerprint(task_fingerprint: str) -> str:
    """Returns the part of a task's fingerprint that identifies its pretrained model."""
    return task_fingerprint.removeprefix(FINGERPRINT_PREFIX)[FINGERPRINT_LENGTH:]


def _select_image_size(config: Config, pretrained: Model | None, legacy: bool) -> Size | None:
    """Returns how to resize the data. A run of release 0.3.1 has no crop and bicubic interpolation."""
    size = parse_image_size(config.image_size) if isinstance(config.image_size, str) else config.image_size
    if not pretrained:
        return size
    if legacy:
        return size or pretrained.spec.preparation.square_size
    resizing = pretrained.spec.preparation.resizing
    height, width, *_ = get_resizing(size) if size else resizing
    return resizing._replace(height=height, width=width)


def _build_training_record(
    splits: list[Split], inherited: TrainingRecord | None, legacy: bool
) -> TrainingRecord:
    digests = [split.get_digests().ravel() for split in splits] + ([inherited.digests] if inherited else [])
    return TrainingRecord(np.unique(np.concatenate(digests)), not inherited or inherited.is_complete, legacy)


def _warn_if_recorded(validation: Split, record: TrainingRecord, config: Config) -> None:
    if count := validation.match_digests(record.digests).sum():
        logger.warning(
            "%s was trained or validated on %s of the %s validation images, which biases their accuracy.",
            config.pretrained,
            f"{count:,}",
            f"{len(validation):,}",
        )


def _exclude_recorded_images(test: Split, record: TrainingRecord, config: Config) -> Split:
    """Returns `test` without the images that the pretrained model trained on. A legacy split is kept."""
    if not record.is_complete:
        logger.warning(
            "The record of the training images of %s is missing or incomplete, "
            "so the test accuracy may include some of them.",
            config.pretrained,
        )
    is_recorded = test.match_digests(record.digests)
    if not is_recorded.any():
        return test
    count = f"{is_recorded.sum():,} of the {len(test):,} test images"
    if record.has_legacy_split:
        logger.warning(
            "This run keeps its splits from release 0.3.1, in which %s are also used for training. "
            "The evaluate command excludes them.",
            count,
        )
        return test
    overlap = f"{config.pretrained} was trained or validated on {count} of {config.data}"
    if is_recorded.all():
        raise InputError(f"{overlap}. Use a test split with different images.")
    logger.warning("%s; removed them from the test split.", overlap)
    return test.select(~is_recorded)


def _create_spec(config: Config, train: Split, class_names: tuple[str, ...]) -> ModelSpec:
    stem = config.stem
    if stem == "auto":
        stem = "imagenet" if has_stem_option(config.model) and min(train.image_shape[:2]) > 64 else "small"
    mean, std = compute_channel_statistics(train)
    min_size = MIN_SIDE if config.model in MODELS else 1
    preparation = Preprocessing(image_shape=train.image_shape, mean=mean, std=std, min_size=min_size)
    name = config.model if FACTORY_NAME.fullmatch(config.model) else Path(config.model).name
    return ModelSpec(
        model=name, width=config.width, stem=stem, class_names=class_names, preparation=preparation
    )


def _adapt_pretrained_spec(
    source: ModelSpec, train: Split, class_names: tuple[str, ...], legacy: bool
) -> ModelSpec:
    if train.image_shape[-1] > len(source.preparation.mean):
        raise InputError(
            f"The pretrained model expects {len(source.preparation.mean)} input channel, but the images have "
            f"shape {train.image_shape}. Choose another pretrained model."
        )
    preparation = source.preparation.model_copy(update={"image_shape": train.image_shape})
    if legacy:
        preparation = Preprocessing(image_shape=train.image_shape, mean=preparation.mean, std=preparation.std)
    return source.model_copy(update={"class_names": class_names, "preparation": preparation})


def compute_channel_statistics(split: Split) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns each channel's mean and standard deviation (at least 1), computed from exact sums."""
    sums = np.zeros((2, *split.image_shape), np.uint64)
    chunk_size = min(1024, max(1, 2**22 // math.prod(split.image_shape)))
    for start in range(0, len(split), chunk_size):
        images = split.take(np.arange(start, min(start + chunk_size, len(split))))
        sums[0] += images.sum(axis=0, dtype=np.uint32)
        sums[1] += np.square(images, dtype=np.uint16).sum(axis=0, dtype=np.uint32)
    mean, mean_square = sums.mean(axis=(1, 2)) / len(split)
    return tuple(mean.tolist()), tuple(np.sqrt(np.maximum(mean_square - mean**2, 1)).tolist())
