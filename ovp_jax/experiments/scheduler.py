"""Trains a study's runs, one program at a time on each local device."""

import queue
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ovp_jax.errors import InUseError
from ovp_jax.experiments.jobs import Job
from ovp_jax.experiments.progress import Progress, RunProgress
from ovp_jax.experiments.run_batching import RunBatch
from ovp_jax.experiments.study_directory import StudyDirectory
from ovp_jax.training.callbacks import (
    CheckpointWriter,
    IntervalSaver,
    MetricsWriter,
    ModelFileWriter,
    PlotWriter,
    TrainingCallback,
)
from ovp_jax.training.compiled_trainer import CompiledTrainer
from ovp_jax.training.execution import ExecutionPolicy
from ovp_jax.training.loop import fit
from ovp_jax.training.run_directory import RunDirectory, open_run
from ovp_jax.training.task import Task


class Scheduler:
    def __init__(self, directory: StudyDirectory, progress: Progress, runs_per_program: int = 1) -> None:
        self.directory, self.progress, self.runs_per_program = directory, progress, runs_per_program
        self.trainers_by_device: dict[Any, dict[Hashable, CompiledTrainer]] = {
            device: {} for device in jax.local_devices()
        }

    def run_jobs(self, jobs: Iterable[Job]) -> None:
        """Trains `jobs`, skipping those that have finished or are locked by another process."""
        batch_queue: queue.SimpleQueue[list[Job]] = queue.SimpleQueue()
        for batch in _batch_jobs(jobs, self.runs_per_program):
            batch_queue.put(batch)

        def run_worker(device: Any) -> None:
            with suppress(queue.Empty):
                while not self.progress.stop_event.is_set():
                    self._run_batch(batch_queue.get_nowait(), device)

        self._map_in_threads(run_worker, list(self.trainers_by_device))

    def _run_batch(self, jobs: list[Job], device: Any) -> None:
        batch = RunBatch(self._get_trainer(jobs[0].task, device), len(jobs))

        def run_member(job: Job) -> None:
            with batch.register_run() as trainer, jax.default_device(device), suppress(InUseError):
                self._run_job(job, trainer, device)

        self._map_in_threads(run_member, jobs)

    def _map_in_threads(self, function: Callable[[Any], None], arguments: Sequence[Any]) -> None:
        """Calls `function` concurrently on each argument. The first exception stops the study."""
        with ThreadPoolExecutor(len(arguments)) as pool:
            try:
                futures = [pool.submit(function, argument) for argument in arguments]
                if wait(futures, return_when=FIRST_EXCEPTION).not_done:
                    self.progress.stop_event.set()
            except BaseException:
                self.progress.stop_event.set()
                raise
        # The threads that were stopped raise KeyboardInterrupt, which must not hide the cause.
        for future in sorted(futures, key=lambda future: isinstance(future.exception(), KeyboardInterrupt)):
            future.result()

    def _run_job(self, job: Job, trainer: CompiledTrainer, device: Any) -> None:
        task = job.task
        with (
            RunProgress(self.progress, job.arm.group, str(job)) as run_progress,
            open_run(self.directory.get_run_directory(task.config)) as run_directory,
        ):
            if self.directory.load_result(task):
                return
            policy = ExecutionPolicy.from_mesh(trainer.mesh)
            self.directory.remove_unrecorded_outputs(task)
            checkpoint = run_directory.start_run(task)
            callbacks = _create_writers(job, run_directory, policy)
            result = fit(task, trainer, policy, [*callbacks, run_progress], checkpoint)
            run = self.directory.save_result(task, result, job.is_tuning, device.device_kind)
        if run.diverged_in:
            outcome = f"diverged in epoch {run.diverged_in}"
        else:
            outcome = f"{run.accuracy[-1]:.2f}% on {'validation' if job.is_tuning else 'test'}"
        self.progress.print_line(f"{job}: {outcome}  [{self.progress.format_remaining_time()}]")

    def _get_trainer(self, task: Task, device: Any) -> CompiledTrainer:
        trainers, key = self.trainers_by_device[device], CompiledTrainer.get_cache_key(task)
        if key not in trainers:
            trainers[key] = CompiledTrainer(task, Mesh(np.array([device]), "data"))
        return trainers[key]


def _batch_jobs(jobs: Iterable[Job], max_size: int) -> list[list[Job]]:
    """Groups the jobs that share a trainer into batches, which are ordered by their first job."""
    batches: list[list[Job]] = []
    open_batches: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        batch = open_batches[key := CompiledTrainer.get_cache_key(job.task)]
        if not batch:
            batches.append(batch)
        batch.append(job)
        # Vectorized, the conditional decomposition of `keep_step` would run in every step.
        if len(batch) == max_size or job.task.config.keep_step:
            del open_batches[key]
    return batches


def _create_writers(job: Job, directory: RunDirectory, policy: ExecutionPolicy) -> list[TrainingCallback]:
    """Returns the callbacks that write a job's files. A tuning trial needs no model file and no plots."""
    writers: list[TrainingCallback] = [CheckpointWriter(job.task, directory)]
    if not job.is_tuning:
        writers.append(ModelFileWriter(job.task, directory))
    # A finished run's checkpoints are deleted, so its last epoch needs none.
    saver = IntervalSaver(writers, None, asynchronous=policy.saves_asynchronously, saves_last_epoch=False)
    return [saver, MetricsWriter(directory), *([] if job.is_tuning else [PlotWriter(directory)])]
