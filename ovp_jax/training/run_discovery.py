"""Finds the stored runs that a config may resume, before it is resolved against the data."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ovp_jax.config import Config
from ovp_jax.training.run_directory import CHECKPOINTS_DIRECTORY

_UNRESOLVED_SETTINGS = ("data", "method", "seed", "lr")  # `load_task` never changes these


def find_candidate_runs(config: Config, workdir: str | os.PathLike[str] | None) -> dict[Path, dict[str, Any]]:
    """Returns the checkpoint metadata of `workdir` or, without one, of each similar run under `runs/`."""
    if workdir is not None:
        return {Path(workdir): metadata for metadata in read_checkpoint_metadata(Path(workdir))}
    return {
        directory: metadata
        for directory in sorted(Path("runs").glob("*"))
        for metadata in read_checkpoint_metadata(directory)
        if all(metadata["config"].get(key) == getattr(config, key) for key in _UNRESOLVED_SETTINGS)
    }


def read_checkpoint_metadata(run_directory: Path) -> Iterator[dict[str, Any]]:
    """Yields the fingerprint and config of each readable checkpoint, without loading its arrays."""
    for path in (run_directory / CHECKPOINTS_DIRECTORY).glob("*/_CHECKPOINT_METADATA"):
        if path.parent.name.isdecimal():
            with suppress(OSError, ValueError, KeyError, TypeError):
                metadata = json.loads(path.read_bytes())["custom_metadata"]["notes"]
                yield {"fingerprint": metadata["fingerprint"], "config": dict(metadata["config"])}
