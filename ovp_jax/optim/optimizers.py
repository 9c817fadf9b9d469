"""The optimizers that a config can name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from ovp_jax.optim.groups import label_parameters
from ovp_jax.optim.sgd import create_sgd_group, grouped_sgd

MUON_UPDATE_RMS = 0.2  # about AdamW's, so that the two share a learning rate (Liu et al., arXiv 2502.16982)


class OptimizerSettings(NamedTuple):
    """The arguments of every optimizer. The fields have the meaning of the `Config` fields of their names."""

    head_paths: tuple[str, ...]
    learning_rate: optax.Schedule
    bias_learning_rate: optax.Schedule
    weight_decay: float
    other_weight_decay: float | None
    bias_weight_decay: float
    momentum: float
    nesterov: bool
    decay_on: str


class Optimizer(NamedTuple):
    """An optimizer's constructor, and the settings that replace those of a config for another optimizer."""

    create: Callable[[OptimizerSettings], optax.GradientTransformation]
    defaults: dict[str, Any]


def _create_sgd(settings: OptimizerSettings) -> optax.GradientTransformation:
    options: dict[str, Any] = {name: getattr(settings, name) for name in ("momentum", "nesterov", "decay_on")}
    if settings.other_weight_decay is None:  # the two groups that released checkpoints store
        return grouped_sgd(
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            bias_learning_rate=settings.bias_learning_rate,
            bias_weight_decay=settings.bias_weight_decay,
            **options,
        )
    return _partition_by_label(settings, lambda *arguments: create_sgd_group(*arguments, **options))


def _create_adamw(settings: OptimizerSettings, **groups: Any) -> optax.GradientTransformation:
    def create_group(learning_rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
        return optax.adamw(
            learning_rate, settings.momentum, weight_decay=weight_decay, nesterov=settings.nesterov
        )

    return _partition_by_label(settings, create_group, **groups)


def _create_muon(settings: OptimizerSettings) -> optax.GradientTransformation:
    """Creates Muon for kernels and tall factors, as (fan-in, outputs) matrices, and AdamW for the rest."""

    def get_dimension_numbers(array: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        fan_in_axes = tuple(range(array.ndim - 1))
        return optax.contrib.MuonDimensionNumbers(fan_in_axes, array.ndim - 1) if fan_in_axes else None

    muon = optax.contrib.muon(
        settings.learning_rate,
        beta=settings.momentum,
        weight_decay=settings.weight_decay,
        consistent_rms=MUON_UPDATE_RMS,
        # By default optax sends every array that is not 2-D to Adam.
        muon_weight_dimension_numbers=lambda params: jax.tree.map(get_dimension_numbers, params),
    )
    return _create_adamw(settings, kernel=muon)


def _partition_by_label(
    settings: OptimizerSettings,
    create_group: Callable[[optax.Schedule, float], optax.GradientTransformation],
    **extra_groups: optax.GradientTransformation,
) -> optax.GradientTransformation:
    """Combines an optimizer for each label. Kernels and factors without an extra group share "weight"."""
    other_weight_decay = settings.other_weight_decay
    groups = {
        "weight": create_group(settings.learning_rate, settings.weight_decay),
        "other": create_group(
            settings.learning_rate,
            settings.weight_decay if other_weight_decay is None else other_weight_decay,
        ),
        "bias": create_group(settings.bias_learning_rate, settings.bias_weight_decay),
    }
    groups |= extra_groups

    def select_groups(params: Any) -> Any:
        labels = label_parameters(params, settings.head_paths)
        return jax.tree.map(lambda label: label if label in groups else "weight", labels)

    return optax.partition(groups, select_groups)


OPTIMIZERS = {
    "sgd": Optimizer(_create_sgd, {"lr": 0.05, "weight_decay": 0.001}),
    "adamw": Optimizer(_create_adamw, {"lr": 0.003, "weight_decay": 0.1}),
    "muon": Optimizer(_create_muon, {"lr": 0.01, "weight_decay": 0.1}),
}
