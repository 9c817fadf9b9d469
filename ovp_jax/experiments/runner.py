"""Runs a plan: the tuning, every arm on every seed, and then the report."""

import functools
import os
import time
from pathlib import Path
from typing import Any

from ovp_jax.config import Config
from ovp_jax.errors import InputError
from ovp_jax.experiments.jobs import Job, Study, TaskCache
from ovp_jax.experiments.layout import find_default_directory
from ovp_jax.experiments.plan import Arm, Plan, expand_arms, load_plan, load_shared_config
from ovp_jax.experiments.progress import Progress
from ovp_jax.experiments.reporting.report import REPORT_FILE, format_terminal_summary, redraw
from ovp_jax.experiments.results import RESULTS_FILE, Results, save_results
from ovp_jax.experiments.scheduler import Scheduler
from ovp_jax.experiments.study_directory import StudyDirectory
from ovp_jax.training.factories import split_factories
from ovp_jax.training.legacy import is_legacy_study

POLL_INTERVAL_SECONDS = 3
MAX_RUNS_PER_PROGRAM = 64


def run_study(
    config: str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None = None,
    *,
    shard: tuple[int, int] = (0, 1),
    runs_per_program: int = 1,
    quiet: bool = False,
    **overrides: Any,
) -> Results | None:
    """Runs or resumes a study, and writes its report.

    Args:
      config: the name of a study preset, or a TOML file.
      workdir: the study directory; by default one under `runs/` that is named after the settings.
      shard: `(index, count)` of this process, among several that share the directory.
      runs_per_program: the maximum number of runs that a device trains together, in one program.
      quiet: whether to suppress progress output.
      **overrides: plan keys, such as `seeds`, and settings that override those of every arm. As for
        `train`, `model` and `optimizer` may be factories.

    Returns:
      The results, or None if other processes have unfinished runs.

    Raises:
      InputError: if the plan, settings or data are invalid, or `workdir` contains a different study.
    """
    if not 1 <= runs_per_program <= MAX_RUNS_PER_PROGRAM:
        raise InputError(
            f"runs_per_program must be from 1 to {MAX_RUNS_PER_PROGRAM}, got {runs_per_program}."
        )
    overrides, factories = split_factories(overrides)
    plan = load_plan(config, **{key: overrides.pop(key) for key in Plan.model_fields if key in overrides})
    expand_arms(plan, overrides)  # rejects an invalid plan before any directory is read
    progress = Progress(quiet)
    source, shared = str(config), load_shared_config(plan, overrides)
    load_tasks = functools.cache(functools.partial(TaskCache, tuple(overrides), factories))

    def resolve_plan(directory: Path) -> tuple[Plan, list[Arm], TaskCache]:
        """Returns the plan, arms and tasks, as the release that started `directory` defined them."""
        is_legacy = is_legacy_study(directory)
        resolved_plan = _migrate_legacy_plan(plan) if is_legacy else plan
        return resolved_plan, expand_arms(resolved_plan, overrides), load_tasks(is_legacy)

    def resolve_configs(directory: Path) -> list[Config]:
        """Loads the data before anything is written or trained, so that invalid data is rejected early."""
        _, arms, tasks = resolve_plan(directory)
        return [run_config for arm in arms for run_config in tasks.resolve_configs(arm, plan)]

    path = find_default_directory(source, shared, resolve_configs) if workdir is None else Path(workdir)
    plan, arms, tasks = resolve_plan(path)
    study = Study(plan, arms, tasks, StudyDirectory(path, source, shared, resolve_configs(path)))
    scheduler = Scheduler(study.directory, progress, runs_per_program)
    devices = list(scheduler.trainers_by_device)
    worker_count = len(devices) * runs_per_program

    tuned_arms = [arm for arm in arms if arm.grid]
    independent_jobs = _deduplicate_jobs(
        [job for arm in tuned_arms for job in study.get_trial_jobs(arm, arm.grid)]
    )
    independent_jobs += _deduplicate_jobs(study.get_seed_jobs([arm for arm in arms if not arm.grid]))
    shard_jobs = study.filter_unfinished(independent_jobs[shard[0] :: shard[1]])
    deferred_groups = [arm.group for arm in tuned_arms for _ in range(study.count_remaining_seeds(arm))]
    progress.set_pending_runs(
        [job.arm.group for job in shard_jobs] + deferred_groups[shard[0] :: shard[1]], worker_count
    )
    progress.print_line(f"Directory     {path}")
    progress.print_line(f"Devices       {len(devices)} x {devices[0].device_kind}")
    run_count = len(independent_jobs) + len(tuned_arms) * plan.seeds
    extensions_text = ", plus grid extensions" if tuned_arms and plan.max_extensions else ""
    progress.print_line(
        f"Runs          {run_count} in total{extensions_text}; {progress.format_remaining_time()}"
    )
    with progress.bar:
        scheduler.run_jobs(shard_jobs)
        if _is_directory_shared(study, independent_jobs, shard):
            _finish_tuned_arms(study, scheduler, worker_count * shard[1])

    if (results := study.load_results()) is None:
        progress.print_line("Other processes have unfinished runs. The last to finish writes the report.")
        return None
    save_results(results, path / RESULTS_FILE)
    redraw(path)
    progress.print_line(f"Wrote {path / REPORT_FILE}")
    progress.print_line(format_terminal_summary(results))
    return results


def _migrate_legacy_plan(plan: Plan) -> Plan:
    """Returns `plan` with its meaning in release 0.3.1, which extended no grid and had another "auto"."""
    arms = {
        name: settings | {"method": "normed"} if settings.get("method") == "auto" else settings
        for name, settings in plan.arms.items()
    }
    max_extensions = plan.max_extensions if "max_extensions" in plan.model_fields_set else 0
    return plan.model_copy(update={"arms": arms, "max_extensions": max_extensions})


def _is_directory_shared(study: Study, jobs: list[Job], shard: tuple[int, int]) -> bool:
    """Returns False if the other shards have started none of their `jobs` here, as on separate disks."""
    index, count = shard
    other_jobs = [job for job_index, job in enumerate(jobs) if job_index % count != index]
    if len(other_jobs) in (0, len(jobs)):
        return True
    return any(study.directory.get_run_directory(job.task.config).exists() for job in other_jobs)


def _finish_tuned_arms(study: Study, scheduler: Scheduler, worker_count: int) -> None:
    """Trains the remaining trials and the tuned arms' seeds. Each run goes to the first shard to lock it."""
    arms = [arm for arm in study.arms if arm.grid]
    while True:
        # Seeds are listed last, so that an arm which finishes tuning between the two lists is in one of them.
        trial_jobs = [job for arm in arms for job in study.get_pending_trial_jobs(arm)]
        jobs = _deduplicate_jobs(trial_jobs + study.filter_unfinished(study.get_seed_jobs(arms)))
        scheduler.progress.set_pending_runs([job.arm.group for job in jobs], worker_count)
        scheduler.run_jobs(jobs)
        if not trial_jobs:
            return
        if len(study.filter_unfinished(jobs)) == len(jobs):  # other shards are training all of them
            time.sleep(POLL_INTERVAL_SECONDS)


def _deduplicate_jobs(jobs: list[Job]) -> list[Job]:
    return list({job.task.config: job for job in jobs}.values())
