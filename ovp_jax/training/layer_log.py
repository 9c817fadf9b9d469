"""Per-layer metrics of factorized convolutions: condition numbers and effective learning rates."""

from typing import Any

from ovp_jax.factors.summary import summarize
from ovp_jax.optim import factors_of
from ovp_jax.training.fine_tuning import get_learning_rate_scale
from ovp_jax.training.optimizer import make_schedule
from ovp_jax.training.state import TrainState
from ovp_jax.training.task import Task


def compute_layer_metrics(task: Task, state: TrainState, epoch: int) -> dict[str, dict[str, Any]]:
    """Returns each layer's condition numbers after `epoch`, and its effective learning rate at mid-epoch."""
    config, steps_per_epoch = task.config, task.steps_per_epoch
    learning_rate = float(
        make_schedule(config, config.lr, steps_per_epoch)(
            (epoch - 1) * steps_per_epoch + steps_per_epoch // 2
        )
    )
    if config.pretrained and (limits := task.adapter.fine_tuning_limits):
        learning_rate *= limits.get_learning_rate_scale(config.optimizer)
    optimizer_summary = summarize(factors_of(state.opt_state)) if config.is_factored(epoch) else {}
    layer_metrics = {}
    for path, layer in summarize(state.params).items():
        if len(layer.shape) == 4:
            scale = (
                get_learning_rate_scale(config.pretrained_lr_scale, layer.method) if config.pretrained else 1
            )
            layer_metrics[path.removesuffix("/kernel")] = {
                "conditions": dict(optimizer_summary.get(path, layer).conditions),
                "effective_lr": learning_rate * scale * layer.step_multiplier,
                "step_multiplier": layer.step_multiplier,
            }
    return layer_metrics
