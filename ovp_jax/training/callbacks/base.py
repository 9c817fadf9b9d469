"""The callback interface of the training loop."""

from collections.abc import Sequence
from contextlib import ExitStack

from jax.sharding import Mesh

from ovp_jax.training.snapshot import Snapshot
from ovp_jax.training.task import Task


class TrainingCallback:
    """Receives the events of one call of `fit`. Each method does nothing unless it is overridden."""

    def on_train_start(self, task: Task, mesh: Mesh, snapshot: Snapshot) -> None:
        """Called before the first step.

        Args:
          task: the data and settings.
          mesh: the training devices.
          snapshot: the new or restored run.
        """

    def on_steps_end(self, epoch: int, image_count: int, images_per_second: float) -> None:
        """Called after each dispatch.

        Args:
          epoch: the current epoch, counted from 1.
          image_count: the number of images in the dispatch.
          images_per_second: the epoch's throughput so far.
        """

    def on_epoch_end(self, snapshot: Snapshot) -> None:
        """Called after each epoch has been evaluated.

        Args:
          snapshot: the run after that epoch.
        """

    def on_train_end(self, snapshot: Snapshot) -> None:
        """Called after the last epoch, even if an earlier launch trained it.

        Args:
          snapshot: the finished run.
        """

    def close(self) -> None:
        """Called last, also after divergence, an interrupt or an error."""


class CallbackList(TrainingCallback):
    """Passes each event to `callbacks`, in order."""

    def __init__(self, callbacks: Sequence[TrainingCallback]) -> None:
        self._callbacks = callbacks

    def on_train_start(self, task: Task, mesh: Mesh, snapshot: Snapshot) -> None:
        for callback in self._callbacks:
            callback.on_train_start(task, mesh, snapshot)

    def on_steps_end(self, epoch: int, image_count: int, images_per_second: float) -> None:
        for callback in self._callbacks:
            callback.on_steps_end(epoch, image_count, images_per_second)

    def on_epoch_end(self, snapshot: Snapshot) -> None:
        for callback in self._callbacks:
            callback.on_epoch_end(snapshot)

    def on_train_end(self, snapshot: Snapshot) -> None:
        for callback in self._callbacks:
            callback.on_train_end(snapshot)

    def close(self) -> None:
        with ExitStack() as stack:  # closes the others even if one raises
            for callback in reversed(self._callbacks):
                stack.callback(callback.close)
