"""The optimizer and learning-rate schedule that a config specifies."""

from collections.abc import Callable
from typing import Any

import optax

from ovp_jax.config import Config
from ovp_jax.models.adapters import ModelAdapter
from ovp_jax.optim import factorize_optimizer
from ovp_jax.optim.optimizers import OPTIMIZERS, OptimizerSettings
from ovp_jax.training.fine_tuning import scale_backbone_updates
from ovp_jax.training.kernel_selection import make_kernel_filter
from ovp_jax.training.update_limits import limit_updates

OptimizerFactory = Callable[[optax.Schedule, Any], optax.GradientTransformation]


def make_optimizer(
    config: Config, steps_per_epoch: int, adapter: ModelAdapter, factory: OptimizerFactory | None = None
) -> optax.GradientTransformation:
    """Creates a run's optimizer.

    Args:
      config: the run's settings.
      steps_per_epoch: converts the epoch counts of `config` to steps.
      adapter: the model, which identifies its head and its convolutions.
      factory: replaces `config.optimizer`. It is called with the schedule and the weight decay.

    Returns:
      An optax transformation.
    """
    schedule = make_schedule(config, config.lr, steps_per_epoch)
    if factory:
        optimizer = factory(schedule, config.weight_decay)
    else:
        bias_lr = config.lr if config.bias_lr is None else config.bias_lr
        settings = OptimizerSettings(
            adapter.head_paths,
            schedule,
            make_schedule(config, bias_lr, steps_per_epoch),
            **{name: value for name, value in config if name in OptimizerSettings._fields},
        )
        optimizer = OPTIMIZERS[config.optimizer].create(settings)
    if config.pretrained:
        scaling = scale_backbone_updates(config.pretrained_lr_scale, adapter.classifier_paths)
        optimizer = optax.chain(optimizer, scaling)
        if limits := adapter.fine_tuning_limits:
            optimizer = optax.chain(
                optimizer, limit_updates(limits, config.optimizer, adapter.classifier_paths)
            )
    if config.keep_step and config.method != "none":
        epochs = {
            "start": config.factorize_after,
            "every": config.refactorize_every,
            "stop": config.collapse_after,
        }
        steps: dict[str, Any] = {name: count and count * steps_per_epoch for name, count in epochs.items()}
        optimizer = factorize_optimizer(
            optimizer,
            config.method,
            where=make_kernel_filter(config, adapter),
            dense=config.dense_layers,
            **steps,
        )
    return optimizer


def make_schedule(config: Config, peak_learning_rate: float, steps_per_epoch: int) -> optax.Schedule:
    warmup_steps, total_steps = int(config.warmup_epochs * steps_per_epoch), config.epochs * steps_per_epoch
    is_cosine = config.schedule == "cosine"
    schedule = (
        optax.cosine_decay_schedule(peak_learning_rate, total_steps - warmup_steps)
        if is_cosine
        else optax.constant_schedule(peak_learning_rate)
    )
    return (
        optax.join_schedules(
            [optax.linear_schedule(0, peak_learning_rate, warmup_steps), schedule], [warmup_steps]
        )
        if warmup_steps
        else schedule
    )
