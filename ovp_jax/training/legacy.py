"""Detects the runs and studies that release 0.3.1 started, which keep their splits and their loss."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from ovp_jax.config import Config
from ovp_jax.errors import InputError
from ovp_jax.training import devices
from ovp_jax.training.run_discovery import find_candidate_runs, read_checkpoint_metadata
from ovp_jax.training.task import FINGERPRINT_PREFIX, SourceCache, Task, load_task, resolve_task


def load_run_task(
    config: Config,
    overridden: Collection[str],
    workdir: str | os.PathLike[str] | None,
    sources: SourceCache | None = None,
) -> Task:
    """Returns the task, on the legacy splits if it resumes a run of release 0.3.1."""
    # Only the primary process is guaranteed to see the run directory.
    is_legacy = devices.is_primary_process() and _resumes_legacy_run(config, overridden, workdir)
    return load_task(config, overridden, sources, bool(devices.broadcast_from_primary(np.int32(is_legacy))))


def is_legacy_study(directory: Path) -> bool:
    """Returns whether any run of the study in `directory` uses the legacy splits."""
    for run_directory in directory.glob("runs/*/seed*"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return is_legacy_fingerprint(
                json.loads((run_directory / "result.json").read_bytes())["fingerprint"]
            )
        for metadata in read_checkpoint_metadata(run_directory):
            return is_legacy_fingerprint(metadata["fingerprint"])
    return False


def is_legacy_fingerprint(fingerprint: object) -> bool:
    return not str(fingerprint).startswith(FINGERPRINT_PREFIX)


def _resumes_legacy_run(
    config: Config, overridden: Collection[str], workdir: str | os.PathLike[str] | None
) -> bool:
    candidates = {
        directory.name
        for directory, metadata in find_candidate_runs(config, workdir).items()
        if is_legacy_fingerprint(metadata["fingerprint"])
    }
    if workdir is not None or not candidates:
        return bool(candidates)
    # The default directory is named after the resolved settings, which depend on the size of the split.
    with suppress(InputError):
        return resolve_task(config, overridden, None, legacy=True).config.get_run_name() in candidates
    return False
