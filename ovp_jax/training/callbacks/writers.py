"""The callbacks that write the files of a run directory."""

from dataclasses import dataclass

from ovp_jax.training.callbacks.base import TrainingCallback
from ovp_jax.training.callbacks.interval import IntervalSaver
from ovp_jax.training.checkpoints import Checkpoint, flatten_to_host
from ovp_jax.training.execution import ExecutionPolicy
from ovp_jax.training.model_files import write_model_file
from ovp_jax.training.run_directory import RunDirectory
from ovp_jax.training.snapshot import Snapshot
from ovp_jax.training.task import Task


@dataclass
class CheckpointWriter(TrainingCallback):
    task: Task
    directory: RunDirectory

    def on_epoch_end(self, snapshot: Snapshot) -> None:
        task, arrays = self.task, flatten_to_host({"state": snapshot.state, "best": snapshot.best_variables})
        if task.pretrained and task.training_record:
            arrays |= task.training_record.to_arrays()
        self.directory.save_checkpoint(
            Checkpoint(
                arrays,
                snapshot.history,
                task.config,
                task.spec,
                task.steps_per_epoch,
                task.fingerprint,
                task.definitions,
            )
        )


@dataclass
class ModelFileWriter(TrainingCallback):
    """Writes the collapsed model of the best epoch on the validation split, or else of the latest epoch."""

    task: Task
    directory: RunDirectory
    written_epoch: int = 0

    def on_epoch_end(self, snapshot: Snapshot) -> None:
        variables = snapshot.best_variables or snapshot.state.collapsed_variables()
        write_model_file(self.directory.path, self.task.spec, variables, self.task.training_record)
        self.written_epoch = len(snapshot.history)

    def on_train_end(self, snapshot: Snapshot) -> None:
        if self.written_epoch != len(snapshot.history):  # as after SIGKILL following the last checkpoint
            self.on_epoch_end(snapshot)


@dataclass
class MetricsWriter(TrainingCallback):
    directory: RunDirectory

    def on_epoch_end(self, snapshot: Snapshot) -> None:
        self.directory.append_metrics(snapshot.history[-1])


@dataclass
class PlotWriter(TrainingCallback):
    directory: RunDirectory

    def on_train_end(self, snapshot: Snapshot) -> None:
        self.directory.save_plots(snapshot.history)


def create_writers(
    task: Task, directory: RunDirectory, policy: ExecutionPolicy, save_interval: float | None = None
) -> list[TrainingCallback]:
    """Creates the callbacks that write the checkpoints, model file, metrics and plots of a run.

    Args:
      task: the data and settings.
      directory: the locked run directory.
      policy: determines whether saves are asynchronous.
      save_interval: the minimum seconds between saves, as for `IntervalSaver`.

    Returns:
      The callbacks, in the order in which to call them.
    """
    writers = [CheckpointWriter(task, directory), ModelFileWriter(task, directory)]
    saver = IntervalSaver(writers, save_interval, asynchronous=policy.saves_asynchronously)
    return [saver, MetricsWriter(directory), PlotWriter(directory)]
