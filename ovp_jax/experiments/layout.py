"""The names of a study's directory and of the run directories in it."""

import hashlib
import json
import os
import tomllib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ovp_jax.config import Config
from ovp_jax.errors import InputError
from ovp_jax.experiments.plan import PATH_SETTINGS, PLANS, abbreviate_setting, find_path_depth, load_plan
from ovp_jax.experiments.results import RESULTS_FILE, load_results
from ovp_jax.training.run_directory import CONFIG_FILE

STUDY_FILE, RUNS_DIRECTORY = "study.json", "runs"


def find_default_directory(
    source: str, shared: Config, resolve_configs: Callable[[Path], Collection[Config]]
) -> Path:
    """Returns a directory under `runs/` that is named after the plan, its location and `shared`.

    Release 0.3.1 omitted the location. Such a directory is used if it contains this plan's runs.

    Args:
      source: the plan's preset name or file.
      shared: the settings of all arms.
      resolve_configs: returns the settings of every run that the plan may train in a given directory.

    Returns:
      The study directory, which may not exist yet.
    """
    location = locate_source(source, Path("runs"))
    unsuffixed = Path("runs", f"{Path(source).stem}-{shared.get_run_name().rpartition('-')[2]}")
    directory = Path(f"{unsuffixed}-{hashlib.sha256(os.fsencode(location)).hexdigest()[:6]}")
    if directory.exists() or not (unsuffixed / STUDY_FILE).exists():
        return directory
    if stored_location := read_study_record(unsuffixed).get("source"):
        return unsuffixed if stored_location == location else directory
    if source in PLANS and _may_contain_preset(unsuffixed, source):
        return unsuffixed
    return unsuffixed if includes_stored_runs(resolve_configs(unsuffixed), unsuffixed) else directory


def locate_source(source: str, start: Path) -> str:
    """Returns a preset's name, or the plan file's path relative to `start`, which survives moving both."""
    return source if source in PLANS else os.path.relpath(Path(source).resolve(), start.resolve())


def find_run_name(directory: Path, config: Config, path_depth: int) -> str:
    """Returns the name for `config` in a study. Stored runs keep their name when `path_depth` changes."""
    paths = {key: getattr(config, key) for key in PATH_SETTINGS}

    def format_name(depth: int) -> str:
        shortened = {key: abbreviate_setting(key, path, depth) for key, path in paths.items()}
        return config.model_copy(update=shortened | {"seed": 0}).get_run_name()

    for depth in range(1, 1 + max(len(Path(path or "").parts) for path in paths.values())):
        for file in (directory / RUNS_DIRECTORY / format_name(depth)).glob(f"seed*/{CONFIG_FILE}"):
            with suppress(ValueError):  # a corrupt config.toml identifies no run
                stored = tomllib.loads(file.read_text("utf-8"))
                if all(stored.get(key) == path for key, path in paths.items()):
                    return format_name(depth)
    return format_name(path_depth)


def includes_stored_runs(configs: Collection[Config], directory: Path) -> bool:
    """Returns whether `configs` has every run of the study's report or, without a report, of its `runs/`."""
    if (directory / RESULTS_FILE).exists():
        arms = load_results(directory / RESULTS_FILE).arms
        stored_names = {Path(run.folder).parent.name for arm in arms for run in arm.runs}
    else:
        stored_names = {path.name for path in (directory / RUNS_DIRECTORY).glob("[!.]*")}
    path_depth = find_path_depth(configs)
    return stored_names <= {find_run_name(directory, config, path_depth) for config in configs}


def _may_contain_preset(directory: Path, preset: str) -> bool:
    """Returns False if the report in `directory` has another title. A preset's arms vary between releases."""
    path = directory / RESULTS_FILE
    return not path.exists() or load_results(path).title == load_plan(preset).title


def read_study_record(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / STUDY_FILE).read_bytes()))
    except (ValueError, TypeError):
        raise InputError(
            f"{directory / STUDY_FILE} is corrupt. To resume, move its {RUNS_DIRECTORY}/ to an empty workdir."
        ) from None
