"""Launches one run: loads its task, locks its directory and starts the training loop."""

import os
from pathlib import Path
from typing import Any

from ovp_jax.config import Config, load_config
from ovp_jax.errors import DivergedError
from ovp_jax.training import devices
from ovp_jax.training.callbacks import TerminalReporter, create_loggers, create_writers
from ovp_jax.training.compiled_trainer import CompiledTrainer
from ovp_jax.training.distributed import check_hosts_agree
from ovp_jax.training.execution import ExecutionPolicy
from ovp_jax.training.factories import split_factories
from ovp_jax.training.loop import fit
from ovp_jax.training.missing_source import load_task_with_fallback
from ovp_jax.training.run_directory import open_run
from ovp_jax.training.state import TrainState
from ovp_jax.training.task import SourceCache


def train(
    config: Config | str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None = None,
    *,
    quiet: bool = False,
    save_interval: float | None = None,
    logger: str | None = None,
    **overrides: Any,
) -> TrainState:
    """Trains or resumes a run.

    Args:
      config: a `Config`, the name of a preset, or a TOML file.
      workdir: the run directory; by default one under `runs/` that is named after the settings.
      quiet: whether to suppress progress output.
      save_interval: the minimum seconds between checkpoints; by default 60, or longer if saving is slow.
      logger: "tensorboard" to also write the metrics under `workdir/tensorboard`.
      **overrides: settings that override the config's, as in `train("vgg11_tqrd", epochs=3)`.
        `model` may be a class or function that returns a Linen or NNX module, and `optimizer` a function
        of the learning-rate schedule and the weight decay that returns an optax transformation.

    Returns:
      The state after the last epoch.

    Raises:
      InputError: if the settings, data or model are invalid, or `workdir` is locked or has a different run.
      DivergedError: if the loss or the state becomes non-finite.
      OSError: if a checkpoint cannot be written.
    """
    overrides, factories = split_factories(overrides)
    config = load_config(config, **overrides)
    task = load_task_with_fallback(config, overrides, workdir, SourceCache(factories))
    check_hosts_agree(task)
    config = task.config
    path = Path("runs", config.get_run_name()) if workdir is None else Path(workdir)
    trainer = CompiledTrainer(task, devices.create_data_mesh(config.batch_size))
    policy = ExecutionPolicy.from_mesh(trainer.mesh)
    if devices.is_primary_process():
        loggers, reporter = create_loggers(logger, path), TerminalReporter(config, path, quiet)
        with reporter.bar, open_run(path) as directory:
            checkpoint = directory.start_run(task)
            callbacks = create_writers(task, directory, policy, save_interval)
            result = fit(task, trainer, policy, [*callbacks, *loggers, reporter], checkpoint)
    else:
        result = fit(task, trainer, policy)
    if result.diverged_in:
        raise DivergedError(result.diverged_in)
    return result.state
