"""Terminal output of a training run."""

import time
from collections import Counter
from pathlib import Path

import jax
from jax.sharding import Mesh
from rich import progress

from ovp_jax._utils.terminal import create_console, escape_control_characters
from ovp_jax.config import Config
from ovp_jax.data.checks import format_list
from ovp_jax.factors.selection import assign_methods
from ovp_jax.training.callbacks.base import TrainingCallback
from ovp_jax.training.kernel_selection import make_kernel_filter
from ovp_jax.training.model_files import MODEL_FILE
from ovp_jax.training.snapshot import EpochMetrics, Snapshot, get_best_epoch, select_saved_epoch
from ovp_jax.training.task import Task

MAX_LISTED_CLASSES = 100


class TerminalReporter(TrainingCallback):
    def __init__(self, config: Config, workdir: Path, quiet: bool) -> None:
        self.config, self.workdir, self.console = config, workdir, create_console(quiet=quiet)
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(bar_width=24),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[images_per_second]:,.0f} images/s"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
            disable=not self.console.is_terminal,
        )
        self._task_id = self.bar.add_task("compiling", images_per_second=0)
        self._last_print_time = time.monotonic()

    def on_train_start(self, task: Task, mesh: Mesh, snapshot: Snapshot) -> None:
        params, epochs_done = snapshot.state.params, len(snapshot.history)
        config, parameter_count = self.config, sum(leaf.size for leaf in jax.tree.leaves(params))
        validation_text = f"{len(task.validation):,} validation, " if task.validation else ""
        unused_text = (
            f" of {jax.device_count()}, the largest count that divides the batch size"
            if mesh.size < jax.device_count()
            else ""
        )
        self._print_line(f"Directory   {self.workdir}")
        self._print_line(f"Devices     {mesh.size} x {mesh.devices.flat[0].device_kind}{unused_text}")
        self._print_line(
            f"Model       {config.model}, method {config.method}, {parameter_count:,} parameters"
        )
        self._print_line(
            f"Data        {config.data}: {len(task.train):,} training, "
            f"{validation_text}{len(task.test):,} test images"
        )
        names = task.spec.class_names
        classes = [f"{name} ({count:,})" for name, count in zip(names, task.class_counts, strict=True)]
        self._print_line(
            f"Classes     {len(names):,} (training images): {format_list(classes, MAX_LISTED_CLASSES)}"
        )
        if config.logit_adjustment:
            self._print_line(
                f"Loss        logit adjustment {config.logit_adjustment:g} for imbalanced classes; "
                "--logit-adjustment 0 disables it"
            )
        if config.method != "none":
            where = make_kernel_filter(config, task.adapter, include_unsupported=True)
            selections = assign_methods(params, config.method, where, config.dense_layers).values()
            selected_count = sum(
                bool(selection.method or selection.is_unsupported) for selection in selections
            )
            for reason, count in Counter(
                selection.reason for selection in selections if selection.is_unsupported
            ).items():
                self._print_line(f"Skipped     {count} of {selected_count} layers: {reason}")
        if epochs_done:
            self._print_line(f"Resuming after epoch {epochs_done} of {config.epochs}")
        images_per_epoch = task.steps_per_epoch * config.batch_size
        self.bar.reset(
            self._task_id,
            total=config.epochs * images_per_epoch,
            completed=epochs_done * images_per_epoch,
            images_per_second=0,
        )

    def on_steps_end(self, epoch: int, image_count: int, images_per_second: float) -> None:
        description = f"epoch {epoch}/{self.config.epochs}"
        self.bar.update(
            self._task_id, advance=image_count, description=description, images_per_second=images_per_second
        )
        if self.bar.disable and time.monotonic() - self._last_print_time > 60:  # not a terminal
            remaining_minutes = (self.bar.tasks[0].time_remaining or 0) / 60
            self._print_line(
                f"{description}  {images_per_second:,.0f} images/s  {remaining_minutes:,.0f} min left"
            )

    def on_epoch_end(self, snapshot: Snapshot) -> None:
        epoch_metrics = snapshot.history[-1]
        validation_text = (
            f"  validation {_format_accuracy(epoch_metrics, 'validation')}"
            if "validation_accuracy" in epoch_metrics
            else ""
        )
        self._print_line(
            f"epoch {epoch_metrics['epoch']}/{self.config.epochs}  "
            f"loss {epoch_metrics['train_loss']:.4f}{validation_text}  "
            f"test {_format_accuracy(epoch_metrics, 'test')}  "
            f"{epoch_metrics['images_per_second']:,.0f} images/s"
        )

    def on_train_end(self, snapshot: Snapshot) -> None:
        history = snapshot.history
        final, best = history[-1], get_best_epoch(history, "test_accuracy")
        self._print_line(
            f"Test accuracy: final {final['test_accuracy']:.2f}%, "
            f"best {best['test_accuracy']:.2f}% (epoch {best['epoch']})"
        )
        if "test_balanced_accuracy" in final:  # absent from the epochs of release 0.3.1
            self._print_line(
                f"Balanced test accuracy (mean recall): final {final['test_balanced_accuracy']:.2f}%"
            )
        saved_description = "the final epoch"
        if "validation_accuracy" in final:
            saved_metrics = select_saved_epoch(history, self.config)
            saved_description = (
                f"epoch {saved_metrics['epoch']}, the best on validation "
                f"(test {_format_accuracy(saved_metrics, 'test')})"
            )
        self._print_line(f"Saved {self.workdir / MODEL_FILE}: {saved_description}")

    def _print_line(self, text: str) -> None:
        self._last_print_time = time.monotonic()
        self.console.print(escape_control_characters(text))


def _format_accuracy(epoch_metrics: EpochMetrics, split: str) -> str:
    """Returns the accuracy on `split`, followed by the balanced accuracy if that differs."""
    accuracy = epoch_metrics[f"{split}_accuracy"]
    text, balanced_text = (
        f"{value:.2f}%" for value in (accuracy, epoch_metrics.get(f"{split}_balanced_accuracy", accuracy))
    )
    return text if text == balanced_text else f"{text}, balanced {balanced_text}"
