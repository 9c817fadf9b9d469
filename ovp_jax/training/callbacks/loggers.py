"""The callbacks that send a run's metrics to an experiment tracker."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flax import traverse_util
from jax.sharding import Mesh

from ovp_jax.errors import InputError, format_suggestion
from ovp_jax.training.callbacks.base import TrainingCallback
from ovp_jax.training.snapshot import History, Snapshot
from ovp_jax.training.task import Task

EVENT_FILE_SUFFIX = ".ovp"


class TensorBoardLogger(TrainingCallback):
    """Writes each epoch's metrics to `run_path/tensorboard`, with the epoch as the step.

    Each launch replaces the event file, starting with the checkpoint's history. The curves therefore include
    epochs trained without a logger, and exclude epochs that were logged but never saved.
    """

    def __init__(self, run_path: Path) -> None:
        self._directory = run_path.absolute() / "tensorboard"
        self._writer: Any = None

    def on_train_start(self, task: Task, mesh: Mesh, snapshot: Snapshot) -> None:
        # SummaryWriter writes in a background thread, which cannot report a full disk to the loop.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._directory.mkdir(exist_ok=True)
        for path in self._directory.glob(f"events.out.tfevents.*{EVENT_FILE_SUFFIX}"):
            path.unlink()
        self._writer = EventsWriter(str(self._directory / "events"), EVENT_FILE_SUFFIX)
        # This makes a running TensorBoard discard the points that it read from the previous file.
        self._write_event(step=0, session_log=SessionLog(status=SessionLog.START))
        self._write_epochs(snapshot.history)

    def on_epoch_end(self, snapshot: Snapshot) -> None:
        self._write_epochs(snapshot.history[-1:])

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write_epochs(self, history: History) -> None:
        from tensorboardX.summary import scalar

        for epoch_metrics in history:
            for name, value in traverse_util.flatten_dict(epoch_metrics, sep="/").items():
                if name != "epoch" and value is not None:
                    self._write_event(step=epoch_metrics["epoch"], summary=scalar(name, value))
        self._writer.flush()

    def _write_event(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), **fields))


LOGGERS: dict[str, Callable[[Path], TrainingCallback]] = {"tensorboard": TensorBoardLogger}


def create_loggers(name: str | None, run_path: Path) -> list[TrainingCallback]:
    """Creates the callback of an experiment tracker.

    Args:
      name: a key of `LOGGERS`, or None.
      run_path: the run directory.

    Returns:
      A list of that callback, which is empty if `name` is None.

    Raises:
      InputError: if `name` is unknown.
    """
    if name is None:
        return []
    if name not in LOGGERS:
        raise InputError(f"Invalid logger: {name!r}. {format_suggestion(str(name), LOGGERS)}")
    return [LOGGERS[name](run_path)]
