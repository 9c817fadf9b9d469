"""A study's directory: its `study.json`, and one run directory per run, named after the settings."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from ovp_jax._utils.files import write_atomically
from ovp_jax.config import Config
from ovp_jax.errors import InputError
from ovp_jax.experiments import layout
from ovp_jax.experiments.layout import RUNS_DIRECTORY, STUDY_FILE
from ovp_jax.experiments.plan import abbreviate_setting, find_path_depth
from ovp_jax.experiments.results import Run
from ovp_jax.training.factories import check_definitions
from ovp_jax.training.loop import TrainingResult
from ovp_jax.training.model_files import MODEL_FILE
from ovp_jax.training.resume import DEFINITION_HINT, WORKDIR_HINT
from ovp_jax.training.run_directory import CHECKPOINTS_DIRECTORY, CURVES_FILE, LAYERS_FILE
from ovp_jax.training.task import Task

RESULT_FILE = "result.json"


def get_nondefault_settings(config: Config, path_depth: int = 1) -> dict[str, Any]:
    """Returns the model, the method, and every other setting except the seed that is not the default."""
    changed = {"model": config.model, "method": config.method} | config.model_dump(exclude_defaults=True)
    return {
        key: abbreviate_setting(key, value, path_depth) for key, value in changed.items() if key != "seed"
    }


class StudyDirectory:
    """Opens a study's directory, or raises `InputError` if it contains a different study.

    Args:
      path: the directory.
      source: the plan's preset name or file.
      shared: the settings of all arms. They may not change, whereas arms and seeds may.
      configs: the resolved settings of every run that the plan may train, for any one seed.
    """

    def __init__(self, path: Path, source: str, shared: Config, configs: Collection[Config]) -> None:
        self.path, self.path_depth = path, find_path_depth(configs)
        self._run_names: dict[Config, str] = {}
        settings = {"plan": Path(source).stem, "seed": shared.seed} | get_nondefault_settings(shared)
        location = layout.locate_source(source, path.resolve().parent)
        names = {file.name for file in path.glob("[!.]*")}
        if STUDY_FILE in names:
            self._check_same_study(settings, location, configs)
        elif names - {RUNS_DIRECTORY}:  # runs alone may have been copied together from several machines
            raise InputError(f"{path} is neither empty nor a study's directory. {WORKDIR_HINT}")
        path.mkdir(parents=True, exist_ok=True)
        write_atomically(path / STUDY_FILE, json.dumps(settings | {"source": location}, indent=1).encode())

    def get_run_directory(self, config: Config) -> Path:
        """Returns the directory for `config`, even if the data has moved. `load_result` checks the data."""
        unseeded = config.model_copy(update={"seed": 0})
        if unseeded not in self._run_names:
            self._run_names[unseeded] = layout.find_run_name(self.path, unseeded, self.path_depth)
        return self.path / RUNS_DIRECTORY / self._run_names[unseeded] / f"seed{config.seed}"

    def load_result(self, task: Task) -> Run | None:
        """Returns a finished run's result and deletes its checkpoints, or None if it is unfinished."""
        path = self.get_run_directory(task.config) / RESULT_FILE
        if not path.exists():
            return None
        try:
            run = Run.model_validate_json(path.read_bytes())
        except ValidationError:
            raise InputError(f"{path} is corrupt. Remove its directory to repeat that run.") from None
        if run.fingerprint != task.fingerprint:
            raise InputError(
                f"{path.parent} was trained on other data than {task.config.data} now contains. "
                + WORKDIR_HINT
            )
        check_definitions(run.definitions, task.definitions, path.parent, DEFINITION_HINT)
        shutil.rmtree(path.with_name(CHECKPOINTS_DIRECTORY), ignore_errors=True)
        return run

    def remove_unrecorded_outputs(self, task: Task) -> None:
        """Lets a run without a checkpoint restart if it was killed between its outputs and its result."""
        run_directory = self.get_run_directory(task.config)
        if not (run_directory / CHECKPOINTS_DIRECTORY).exists():
            for name in (MODEL_FILE, CURVES_FILE, LAYERS_FILE):
                (run_directory / name).unlink(missing_ok=True)

    def save_result(self, task: Task, result: TrainingResult, is_tuning: bool, device: str) -> Run:
        """Records a finished or diverged run, deletes its checkpoints, and returns the record."""
        run_directory, history = self.get_run_directory(task.config), result.history

        def get_column(key: str) -> list[float]:
            return [round(metrics[key], 4) for metrics in history]

        # The first epoch's times may include compilation.
        train_seconds, test_seconds = (
            float(np.median(get_column(key)[1:] or get_column(key) or 0))
            for key in ("train_seconds", "test_seconds")
        )
        run = Run(
            seed=task.config.seed,
            accuracy=get_column("validation_accuracy" if is_tuning else "test_accuracy"),
            train_loss=get_column("train_loss"),
            train_seconds=round(train_seconds * len(history), 2),
            test_seconds=test_seconds,
            diverged_in=result.diverged_in,
            device=device,
            fingerprint=task.fingerprint,
            definitions=dict(task.definitions),
            folder=run_directory.relative_to(self.path).as_posix(),
        )
        write_atomically(run_directory / RESULT_FILE, run.model_dump_json().encode())
        shutil.rmtree(run_directory / CHECKPOINTS_DIRECTORY, ignore_errors=True)
        return run

    def _check_same_study(self, settings: dict[str, Any], location: str, configs: Collection[Config]) -> None:
        stored = layout.read_study_record(self.path)
        stored_location = stored.pop("source", location)
        for key in stored | settings:
            old, new = (values.get(key, "the default") for values in (stored, settings))
            if old != new:
                raise InputError(
                    f"{self.path} contains a different study: its {key} is {old}, not {new}. {WORKDIR_HINT}"
                )
        if stored_location != location and not layout.includes_stored_runs(configs, self.path):
            raise InputError(
                f"{self.path} contains a different study: its plan is {stored_location}, with arms that "
                f"{location} lacks. {WORKDIR_HINT}"
            )
