"""Terminal output of a study: one line per run, and the estimated remaining time."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean, median

from jax.sharding import Mesh
from rich import progress

from ovp_jax._utils.terminal import create_console, escape_control_characters
from ovp_jax.training.callbacks import TrainingCallback
from ovp_jax.training.snapshot import Snapshot
from ovp_jax.training.task import Task


class Progress:
    """A study's progress. A run's duration is estimated from the other runs of its group."""

    def __init__(self, quiet: bool) -> None:
        self.console, self.stop_event = create_console(quiet=quiet), threading.Event()
        columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn(bar_width=16))
        self.bar = progress.Progress(
            *columns,
            console=self.console,
            transient=True,
            refresh_per_second=2,
            disable=not self.console.is_terminal,
        )
        self.seconds_by_group: dict[str, list[float]] = defaultdict(list)
        self.pending_counts: Counter[str] = Counter()
        self.active_runs: set[RunProgress] = set()
        self.worker_count, self.last_print_time = 1, time.monotonic()

    def set_pending_runs(self, groups: Iterable[str], worker_count: int) -> None:
        self.pending_counts, self.worker_count = Counter(groups), worker_count

    def format_remaining_time(self) -> str:
        active_runs = list(self.active_runs)
        durations = {
            run.group: [run.estimated_seconds] for run in active_runs if run.estimated_seconds
        } | dict(self.seconds_by_group)
        run_count = self.pending_counts.total() + len(active_runs)
        if not durations or not run_count:
            return f"{run_count} to run"
        means = {group: fmean(seconds) for group, seconds in durations.items()}
        default_seconds = fmean(means.values())
        seconds = sum(
            runs * means.get(group, default_seconds) for group, runs in list(self.pending_counts.items())
        )
        seconds += sum(
            (1 - run.completed_fraction) * (run.estimated_seconds or default_seconds) for run in active_runs
        )
        return f"{run_count} to run, about {math.ceil(seconds / 60 / self.worker_count):,} min left"

    def print_line(self, text: str) -> None:
        self.last_print_time = time.monotonic()
        self.console.print(escape_control_characters(text))


class RunProgress(TrainingCallback):
    """Reports one run to the study's progress while its context is active."""

    def __init__(self, study: Progress, group: str, label: str) -> None:
        self.study, self.group, self.label = study, group, label
        self.completed_fraction, self.estimated_seconds, self._total_image_count = 0.0, 0.0, 1

    def __enter__(self) -> "RunProgress":
        self._task_id = self.study.bar.add_task(escape_control_characters(self.label), total=1)
        self.study.pending_counts[self.group] = max(0, self.study.pending_counts[self.group] - 1)
        self.study.active_runs.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.study.active_runs.discard(self)
        self.study.bar.remove_task(self._task_id)

    def on_train_start(self, task: Task, mesh: Mesh, snapshot: Snapshot) -> None:
        self._total_image_count = task.config.epochs * task.steps_per_epoch * task.config.batch_size
        self.completed_fraction = len(snapshot.history) / task.config.epochs

    def on_steps_end(self, epoch: int, image_count: int, images_per_second: float) -> None:
        if self.study.stop_event.is_set():
            raise KeyboardInterrupt  # a signal reaches only the main thread
        self.completed_fraction += image_count / self._total_image_count
        self.estimated_seconds = self._total_image_count / images_per_second
        # Without a terminal there is no progress bar, so print the status every five minutes.
        if not self.study.bar.disable or time.monotonic() - self.study.last_print_time > 300:
            status = escape_control_characters(
                f"{self.study.format_remaining_time()}; {self.label}, epoch {epoch}"
            )
            self.study.bar.update(self._task_id, completed=self.completed_fraction, description=status)
            if self.study.bar.disable:
                self.study.print_line(status)

    def on_train_end(self, snapshot: Snapshot) -> None:
        history = snapshot.history
        epoch_seconds = median([metrics["train_seconds"] + metrics["test_seconds"] for metrics in history])
        self.study.seconds_by_group[self.group].append(epoch_seconds * len(history))
