"""Orbax checkpoints: one directory for each saved epoch, of which the newest two are kept."""

import logging
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from ovp_jax._utils.files import check_format_version, compute_checksum
from ovp_jax._utils.tree_paths import format_path
from ovp_jax.config import Config
from ovp_jax.errors import InputError
from ovp_jax.models.definition import Definition
from ovp_jax.models.spec import ModelSpec
from ovp_jax.training.factories import Definitions
from ovp_jax.training.model_files import TrainingRecord

FORMAT_VERSION = 2  # version 1 has fewer settings, and loads without migration
MAX_CHECKPOINT_COUNT = 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """Everything needed to resume a run, in host memory, so that it can resume on any devices.

    Attributes:
      arrays: by path: "state/..." and, with a validation split, the best epoch's variables as "best/...".
        A fine-tuning run adds its training record, which it otherwise derives from the pretrained model.
      history: the metrics of each finished epoch.
      fingerprint: the digest of the dataset and of any pretrained model.
      definitions: identify a user-defined model and optimizer.
    """

    arrays: dict[str, np.ndarray]
    history: list[dict[str, Any]]
    config: Config
    spec: ModelSpec
    steps_per_epoch: int
    fingerprint: str
    definitions: Definitions = field(default_factory=dict)

    @property
    def training_record(self) -> TrainingRecord:
        return TrainingRecord.pop_from(dict(self.arrays))

    def restore_tree(self, name: str, template: Any) -> Any:
        """Returns the arrays stored under the prefix `name`, in the structure of `template`."""
        return jax.tree.map_with_path(lambda path, _: self.arrays[f"{name}/{format_path(path)}"], template)


def flatten_to_host(tree: Any) -> dict[str, np.ndarray]:
    """Returns the leaves by path as NumPy arrays. On a CPU they are views, which donation invalidates."""
    return {format_path(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Writes `checkpoint` atomically, and deletes all but the latest `MAX_CHECKPOINT_COUNT`."""
    metadata = {
        "history": checkpoint.history,
        "config": checkpoint.config.model_dump(mode="json"),
        "spec": checkpoint.spec.model_dump(mode="json"),
        "steps_per_epoch": checkpoint.steps_per_epoch,
        "fingerprint": checkpoint.fingerprint,
        "definitions": {key: definition.model_dump() for key, definition in checkpoint.definitions.items()},
    }
    header = {
        "format_version": FORMAT_VERSION,
        "notes": metadata,
        "checksum": compute_checksum(checkpoint.arrays, metadata),
    }
    path = directory.absolute() / str(len(checkpoint.history))
    temporary_directory = directory.absolute() / "unfinished"
    shutil.rmtree(temporary_directory, ignore_errors=True)
    try:
        tree = traverse_util.unflatten_dict(checkpoint.arrays, sep="/")
        _create_checkpointer().save(temporary_directory / "next", tree, custom_metadata=header)
        if path.exists():  # training repeats an epoch only if its checkpoint could not be read
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(path.with_suffix(".damaged"))
        (temporary_directory / "next").rename(path)
        saved_paths = [other for other in _list_checkpoints(directory) if int(other.name) <= int(path.name)]
        for old_path in saved_paths[MAX_CHECKPOINT_COUNT:]:
            old_path.rename(temporary_directory / old_path.name)  # makes the deletion atomic
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise OSError(
            f"Cannot write {path}; is the disk full? Earlier checkpoints are intact. "
            f"({_summarize_error(error)})"
        ) from error
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def load_latest_checkpoint(directory: Path) -> Checkpoint | None:
    """Returns the latest checkpoint that is not corrupt, or None if `directory` has no checkpoints."""
    paths = _list_checkpoints(directory)
    for path in paths:
        try:
            return _load_checkpoint(path)
        except InputError:
            raise
        except Exception as error:  # Orbax raises many exception types, including a bare Exception
            logger.warning("Checkpoint %s is corrupt (%s).", path, _summarize_error(error))
    if paths:
        raise InputError(f"No checkpoint in {directory} can be read. To start again, choose another workdir.")
    return None


def _load_checkpoint(path: Path) -> Checkpoint:
    checkpointer = _create_checkpointer()
    header: Any = checkpointer.metadata(path.absolute()).custom_metadata
    check_format_version(header["format_version"], FORMAT_VERSION, path)
    arrays = traverse_util.flatten_dict(checkpointer.restore(path.absolute()), sep="/")
    metadata = header["notes"]
    if header["checksum"] != compute_checksum(arrays, metadata):
        raise ValueError("checksum mismatch")
    records = {
        "config": Config(**metadata["config"]),
        "spec": ModelSpec(**metadata["spec"]),
        "definitions": {key: Definition(**fields) for key, fields in metadata.get("definitions", {}).items()},
    }
    return Checkpoint(arrays, **metadata | records)


def _list_checkpoints(directory: Path) -> list[Path]:
    """Returns the checkpoint paths, latest first."""
    return sorted(
        (path for path in directory.glob("*") if path.name.isdecimal()), key=lambda path: -int(path.name)
    )


def _create_checkpointer() -> ocp.Checkpointer:
    """Returns a single-process checkpointer. Orbax's v1 API would still wait for the other processes."""
    single_process = ocp.options.MultiprocessingOptions(jax.process_index(), {jax.process_index()})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=single_process, use_compression=False)
    return ocp.Checkpointer(handler, multiprocessing_options=single_process)


def _summarize_error(error: Exception) -> str:
    return str(error).partition("\n")[0][:160] or type(error).__name__
