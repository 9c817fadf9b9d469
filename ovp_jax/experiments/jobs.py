"""Expands a plan into training jobs, and collects their results from the study directory."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from ovp_jax.config import Config, load_config
from ovp_jax.experiments.plan import Arm, Plan, get_trial_config
from ovp_jax.experiments.results import ArmResult, ChanceLevel, Results, Trial, get_best_trial
from ovp_jax.experiments.study_directory import StudyDirectory, get_nondefault_settings
from ovp_jax.experiments.tuning import Point, get_reachable_points, search_grid
from ovp_jax.training.compiled_trainer import RUNTIME_HYPERPARAMETERS
from ovp_jax.training.factories import Factories
from ovp_jax.training.task import SourceCache, Task, load_task


class Job(NamedTuple):
    arm: Arm
    task: Task
    is_tuning: bool = False

    def __str__(self) -> str:
        config = self.task.config
        trial = f"trial with lr {config.lr:g}, weight_decay {config.weight_decay:g}"
        return f"{self.arm}, {trial if self.is_tuning else f'seed {config.seed}'}"


class TaskCache:
    """Loads each dataset once, and one task for all configs that differ only in lr and weight_decay."""

    def __init__(self, overridden: Collection[str], factories: Factories, legacy: bool = False) -> None:
        load = functools.partial(
            load_task, overridden=overridden, sources=SourceCache(factories), legacy=legacy
        )
        self._load = functools.cache(load)

    def get_tasks(self, config: Config, seed_count: int) -> list[Task]:
        load_config(config, seed=config.seed + seed_count - 1)  # validates the largest seed
        task = self._load(config.model_copy(update=dict.fromkeys(RUNTIME_HYPERPARAMETERS, 1)))
        hyperparameters = config.model_dump(include=set(RUNTIME_HYPERPARAMETERS))
        return [
            replace(
                task, config=task.config.model_copy(update=hyperparameters | {"seed": config.seed + index})
            )
            for index in range(seed_count)
        ]

    def resolve_configs(self, arm: Arm, plan: Plan) -> list[Config]:
        """Returns the settings of every run that `arm` may train, whichever grid point tuning chooses."""
        config = self.get_tasks(arm.config, plan.seeds)[0].config
        if not arm.grid:
            return [config]
        trial_config = self.get_tasks(get_trial_config(plan, arm.config), plan.tuning_seeds)[0].config
        points = get_reachable_points(arm.grid, plan.max_extensions)
        return [
            base.model_copy(update=point._asdict()) for base in (config, trial_config) for point in points
        ]


@dataclass(frozen=True)
class Study:
    plan: Plan
    arms: list[Arm]
    tasks: TaskCache
    directory: StudyDirectory

    def get_trial_jobs(self, arm: Arm, points: Iterable[Point]) -> list[Job]:
        config = get_trial_config(self.plan, arm.config)
        return [
            Job(arm, task, is_tuning=True)
            for point in points
            for task in self.tasks.get_tasks(
                config.model_copy(update=point._asdict()), self.plan.tuning_seeds
            )
        ]

    def get_pending_trial_jobs(self, arm: Arm) -> list[Job]:
        """Returns the unfinished trials of the arm's current round of tuning."""
        points = [point for point, trial in self.load_trials(arm).items() if not trial]
        return self.filter_unfinished(self.get_trial_jobs(arm, points))

    def get_seed_jobs(self, arms: list[Arm]) -> list[Job]:
        """Returns the jobs in seed order, so that pairs finish together. Arms still being tuned have none."""
        jobs_by_arm = [
            [Job(arm, task) for task in self.tasks.get_tasks(config, self.plan.seeds)]
            for arm in arms
            if (config := self.select_config(arm))
        ]
        return [job for jobs in zip(*jobs_by_arm, strict=True) for job in jobs]

    def filter_unfinished(self, jobs: list[Job]) -> list[Job]:
        return [job for job in jobs if not self.directory.load_result(job.task)]

    def count_remaining_seeds(self, arm: Arm) -> int:
        if not self.select_config(arm):
            return self.plan.seeds
        return len(self.filter_unfinished(self.get_seed_jobs([arm])))

    def load_trials(self, arm: Arm) -> dict[Point, Trial | None]:
        """Returns the result of each grid point so far, which is None if it is unfinished."""
        if not arm.grid:
            return {}
        load_trial = functools.partial(self._load_trial, arm)
        return search_grid(arm.grid, load_trial, self.plan.max_extensions, self._get_validation_chance(arm))

    def select_config(self, arm: Arm) -> Config | None:
        """Returns the arm's config with the best trial's hyperparameters, or None until tuning finishes."""
        if not arm.grid:
            return arm.config
        trials = self.load_trials(arm).values()
        if not all(trials):
            return None
        best_trial = get_best_trial(list(filter(None, trials)))
        return arm.config.model_copy(update=best_trial.model_dump(include=set(Point._fields)))

    @functools.cached_property
    def score_epochs(self) -> int:
        """The plan's `score_epochs`, limited to the second half of the shortest run."""
        min_epochs = min(self.tasks.get_tasks(arm.config, 1)[0].config.epochs for arm in self.arms)
        return min(self.plan.score_epochs, (min_epochs + 1) // 2)

    def load_results(self) -> Results | None:
        """Returns the study's results, or None if any run is unfinished."""
        arms = []
        for arm in self.arms:
            jobs = self.get_seed_jobs([arm])
            if self.count_remaining_seeds(arm):
                return None
            runs = [self.directory.load_result(job.task) for job in jobs]
            task = jobs[0].task
            record = {
                "settings": get_nondefault_settings(task.config, self.directory.path_depth),
                "runs": runs,
                "trials": list(self.load_trials(arm).values()),
                "test_chance": ChanceLevel.from_labels(task.test.labels),
                "validation_chance": self._get_validation_chance(arm),
            }
            arms.append(ArmResult.model_validate(record | {"group": arm.group, "name": arm.name}))
        plan_fields = self.plan.model_dump(include={"title", "target"})
        return Results(
            arms=arms, software=f"jax {version('jax')}", score_epochs=self.score_epochs, **plan_fields
        )

    def _load_trial(self, arm: Arm, point: Point) -> Trial | None:
        jobs = self.get_trial_jobs(arm, [point])
        runs = [run for job in jobs if (run := self.directory.load_result(job.task))]
        if len(runs) < len(jobs):
            return None
        score = round(float(np.mean([run.compute_score(self.score_epochs) for run in runs])), 4)
        return Trial(**point._asdict(), score=None if np.isnan(score) else score)

    def _get_validation_chance(self, arm: Arm) -> ChanceLevel | None:
        jobs = self.get_trial_jobs(arm, arm.grid[:1])
        validation = jobs[0].task.validation if jobs else None
        return ChanceLevel.from_labels(validation.labels) if validation else None
