"""The directory of one run: its config, checkpoints, metrics, plots and model."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import jax
import tomli_w

from ovp_jax._utils.files import remove_temporary_files, write_atomically
from ovp_jax._utils.outputs import move_to_backup, write_output
from ovp_jax._utils.settings import read_settings, validate_settings
from ovp_jax._utils.user_code import Factory
from ovp_jax.config import Config, load_config
from ovp_jax.errors import InputError, InUseError
from ovp_jax.training import checkpoints
from ovp_jax.training.checkpoints import Checkpoint
from ovp_jax.training.factories import check_definitions, get_optimizer_factory, trace_definitions
from ovp_jax.training.losses import DEFAULT_LOGIT_ADJUSTMENT
from ovp_jax.training.model_files import MODEL_FILE
from ovp_jax.training.optimizer import OptimizerFactory
from ovp_jax.training.resume import WORKDIR_HINT, check_same_run
from ovp_jax.training.state import TrainState, create_initial_state
from ovp_jax.training.task import Task

CONFIG_FILE, METRICS_FILE, CHECKPOINTS_DIRECTORY = "config.toml", "metrics.jsonl", "checkpoints"
CURVES_FILE, LAYERS_FILE = "curves.png", "layers.png"
# Every release writes these keys, and a user-written config is unlikely to have them all.
_GENERATED_CONFIG_KEYS = {"min_steps", "pretrained_lr_scale", "bias_weight_decay"}


class RunDirectory:
    """A directory locked by `open_run`. Its other files are derived from the latest checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def start_run(self, task: Task) -> Checkpoint | None:
        """Prepares the directory, and returns the checkpoint to resume from, if any.

        Raises:
          InputError: if the directory contains a different run, which is left unmodified.
        """
        config = task.config
        checkpoint = checkpoints.load_latest_checkpoint(self.path / CHECKPOINTS_DIRECTORY)
        if checkpoint:
            check_same_run(self.path, checkpoint, task)
            write_atomically(
                self.path / METRICS_FILE, "".join(map(_format_metrics, checkpoint.history)).encode()
            )
        else:
            self._check_no_results(config)
            (self.path / METRICS_FILE).unlink(missing_ok=True)
        self._write_config(config, checkpoint)
        for name in (CONFIG_FILE, METRICS_FILE, CURVES_FILE, LAYERS_FILE, MODEL_FILE):
            remove_temporary_files(self.path / name)
        return checkpoint

    def append_metrics(self, epoch_metrics: dict[str, Any]) -> None:
        with (self.path / METRICS_FILE).open("a") as file:
            file.write(_format_metrics(epoch_metrics))

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoints.save_checkpoint(self.path / CHECKPOINTS_DIRECTORY, checkpoint)

    def save_plots(self, history: list[dict[str, Any]]) -> None:
        # Imported lazily, since Matplotlib adds half a second to startup.
        from ovp_jax._utils.plots import plot_curves, plot_layers

        write_output(self.path / CURVES_FILE, plot_curves(history), owner="train")
        if "layers" in history[-1]:
            write_output(self.path / LAYERS_FILE, plot_layers(history), owner="train")

    def _check_no_results(self, config: Config) -> None:
        """Raises `InputError` if results exist, except the metrics of this run if it was killed unsaved."""
        stored = self.path / CONFIG_FILE
        is_same_run = stored.exists() and stored.read_bytes() == config.to_toml().encode()
        for name in (
            (MODEL_FILE, CURVES_FILE, LAYERS_FILE)
            if is_same_run
            else (MODEL_FILE, METRICS_FILE, CURVES_FILE, LAYERS_FILE)
        ):
            if (self.path / name).exists():
                raise InputError(f"{self.path} has {name} but no checkpoint to resume from. {WORKDIR_HINT}")

    def _write_config(self, config: Config, checkpoint: Checkpoint | None) -> None:
        path, text = self.path / CONFIG_FILE, config.to_toml()
        if path.exists() and not _is_generated_config(path):
            user_config = load_config(path)
            if user_config.logit_adjustment is None and config.logit_adjustment == DEFAULT_LOGIT_ADJUSTMENT:
                user_config = user_config.model_copy(update={"logit_adjustment": DEFAULT_LOGIT_ADJUSTMENT})
            if user_config == config:
                return
            raise InputError(
                f"{path} is a user-written config, which this run would overwrite. {WORKDIR_HINT}"
            )
        # A generated config whose values were edited has the same format, so compare the values.
        if path.exists() and validate_settings(Config, read_settings(path, presets={}), f"{path}: ") not in (
            config,
            checkpoint and checkpoint.config,
        ):
            move_to_backup(path)
        write_atomically(path, text.encode())


def _format_metrics(epoch_metrics: dict[str, Any]) -> str:
    return json.dumps({"epoch": epoch_metrics["epoch"]} | dict(sorted(epoch_metrics.items()))) + "\n"


def _is_generated_config(path: Path) -> bool:
    settings = read_settings(path, presets={})
    return settings.keys() >= _GENERATED_CONFIG_KEYS and tomli_w.dumps(settings).encode() == path.read_bytes()


@contextmanager
def open_run(path: Path) -> Iterator[RunDirectory]:
    """Locks the run directory `path`, or raises `InUseError` if another process holds the lock."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InUseError(
            f"{path} is in use by another process. Wait for it, or choose another workdir."
        ) from None
    with lock:
        yield RunDirectory(path)


def restore(
    path: str | os.PathLike[str],
    *,
    model: Factory | str | None = None,
    optimizer: OptimizerFactory | None = None,
) -> TrainState:
    """Loads a run's latest checkpoint. The dataset is not needed, and no code that it names is imported.

    Args:
      path: the run directory.
      model: for a user-defined model, its class or function, or a reference such as FILE.py:NAME.
      optimizer: the optimizer factory, if the run was trained with one.

    Returns:
      The state after the last saved epoch.

    Raises:
      InputError: if `path` has no readable checkpoint, or if the run needs `model` or `optimizer` and that
        is missing or has another definition.
    """
    checkpoint = checkpoints.load_latest_checkpoint(Path(path) / CHECKPOINTS_DIRECTORY)
    if checkpoint is None:
        raise InputError(f"{path} has no checkpoint. Pass a run directory with at least one finished epoch.")
    config, spec = checkpoint.config, checkpoint.spec.attach_factory(model, path)
    optimizer = get_optimizer_factory(config, None if optimizer == config.optimizer else optimizer)
    definitions = trace_definitions(config, spec, optimizer)
    check_definitions(checkpoint.definitions, definitions, path, "Supply the code that it was trained with.")
    adapter, epoch = spec.create_adapter(config.precision, config.init), len(checkpoint.history)
    template = jax.eval_shape(
        lambda key: create_initial_state(
            config, adapter, checkpoint.steps_per_epoch, key, None, epoch, optimizer
        ),
        jax.random.key(0),
    )
    return jax.device_put(checkpoint.restore_tree("state", template))
