"""Decides when a run is saved: on a time interval, and when it stops or finishes."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from ovp_jax.training.callbacks.base import CallbackList, TrainingCallback
from ovp_jax.training.snapshot import Snapshot, copy_arrays

DEFAULT_INTERVAL_SECONDS = 60
MAX_SAVE_TIME_FRACTION = 0.02


class IntervalSaver(CallbackList):
    """Passes an epoch to `writers` if the interval has elapsed, and otherwise keeps a copy on the device.

    `close` passes on that copy, so an interrupted or diverged run loses no finished epoch.

    Args:
      writers: the callbacks that save an epoch in `on_epoch_end`, which runs in a separate thread.
      interval_seconds: the minimum time between saves. None means one minute, or longer if saving would
        otherwise take more than 2% of the time.
      asynchronous: whether training continues during a save.
      saves_last_epoch: whether to pass on the last epoch of a finished run, if the interval has not elapsed.
    """

    def __init__(
        self,
        writers: Sequence[TrainingCallback],
        interval_seconds: float | None,
        *,
        asynchronous: bool,
        saves_last_epoch: bool = True,
    ) -> None:
        super().__init__(writers)
        self._interval_seconds, self._asynchronous = interval_seconds, asynchronous
        self._saves_last_epoch = saves_last_epoch
        # Signal handlers raise only in the main thread, so an interrupt cannot abort a save in the executor.
        self._executor = ThreadPoolExecutor(1)
        self._future: Future[None] | None = None
        self._unsaved: Snapshot | None = None
        self._schedule_next_save(save_seconds=0)

    def on_epoch_end(self, snapshot: Snapshot) -> None:
        if self._future and self._future.done():
            self._future.result()
            self._future = None
        is_due = not self._future and time.monotonic() >= self._next_save_time
        if self._asynchronous or not is_due:
            snapshot = replace(snapshot, state=copy_arrays(snapshot.state))
        self._unsaved = None if is_due else snapshot
        if is_due:
            self._future = self._executor.submit(self._save_and_schedule, snapshot)
            if not self._asynchronous:
                self._future.result()

    def on_train_end(self, snapshot: Snapshot) -> None:
        if not self._saves_last_epoch:
            self._unsaved = None
        self._finish_saving()
        super().on_train_end(snapshot)

    def close(self) -> None:
        self._finish_saving()
        super().close()

    def _finish_saving(self) -> None:
        """Waits for a save in progress, then saves the latest epoch if it is unsaved."""
        with self._executor:  # leaving it waits for both saves, also after an interrupt
            futures = [self._future] if self._future else []
            if self._unsaved:
                futures.append(self._executor.submit(self._save_and_schedule, self._unsaved))
            self._future = self._unsaved = None
            for future in futures:
                future.result()

    def _save_and_schedule(self, snapshot: Snapshot) -> None:
        start_time = time.monotonic()
        super().on_epoch_end(snapshot)
        self._schedule_next_save(time.monotonic() - start_time)

    def _schedule_next_save(self, save_seconds: float) -> None:
        interval = self._interval_seconds
        if interval is None:
            interval = max(DEFAULT_INTERVAL_SECONDS, save_seconds / MAX_SAVE_TIME_FRACTION)
        self._next_save_time = time.monotonic() + interval
