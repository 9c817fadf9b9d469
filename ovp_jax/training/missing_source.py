"""Resumes a fine-tuning run whose pretrained model was deleted, or can no longer be downloaded."""

import copy
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax

from ovp_jax._utils.user_code import Factory
from ovp_jax.config import Config
from ovp_jax.errors import InputError
from ovp_jax.training.checkpoints import Checkpoint, load_latest_checkpoint
from ovp_jax.training.legacy import is_legacy_fingerprint, load_run_task
from ovp_jax.training.model_files import Model
from ovp_jax.training.run_directory import CHECKPOINTS_DIRECTORY
from ovp_jax.training.run_discovery import find_candidate_runs
from ovp_jax.training.task import SourceCache, Task, get_pretrained_fingerprint, load_task, resolve_task


@dataclass(frozen=True, eq=False, repr=False)
class _WeightlessModel(Model):
    """What a checkpoint retains of its pretrained model. Only a new run needs the weights."""

    fingerprint: str = ""

    def compute_fingerprint(self) -> str:
        return self.fingerprint


def load_task_with_fallback(
    config: Config, overridden: Collection[str], workdir: str | os.PathLike[str] | None, sources: SourceCache
) -> Task:
    """Returns the task of `load_run_task`. The run's checkpoint replaces an unavailable pretrained model.

    Raises:
      InputError: as `load_task` does, unless the cause is the pretrained model of a run that can resume.
    """
    if config.pretrained and jax.process_count() == 1:  # other hosts may not see the run directory
        factory = sources.load_model_factory(config.model)
        try:
            sources.load_pretrained(config.pretrained, factory)
        except InputError:
            if task := _load_stored_task(config, overridden, workdir, sources):
                return task
            raise
    return load_run_task(config, overridden, workdir, sources)


def _load_stored_task(
    config: Config, overridden: Collection[str], workdir: str | os.PathLike[str] | None, sources: SourceCache
) -> Task | None:
    """Returns the task of the stored run that `config` resumes, or None if there is none."""
    for directory, checkpoint in _find_checkpoints(config, workdir):
        stored_config = config.model_copy(update={"pretrained": checkpoint.config.pretrained})
        stored_sources = copy.copy(sources)
        stored_sources.load_pretrained = partial(_create_weightless_model, checkpoint)
        arguments = stored_config, overridden, stored_sources, is_legacy_fingerprint(checkpoint.fingerprint)
        if workdir is not None or resolve_task(*arguments).config.get_run_name() == directory.name:
            return load_task(*arguments)
    return None


def _create_weightless_model(checkpoint: Checkpoint, source: str, factory: Factory | None) -> Model:
    spec, fingerprint = checkpoint.spec.attach_factory(factory, source), checkpoint.fingerprint
    return _WeightlessModel(spec, {}, checkpoint.training_record, get_pretrained_fingerprint(fingerprint))


def _find_checkpoints(
    config: Config, workdir: str | os.PathLike[str] | None
) -> Iterator[tuple[Path, Checkpoint]]:
    """Yields the candidates for the run directory that were fine-tuned from `config.pretrained`."""
    source = str(config.pretrained)
    # A path is stored as an absolute path, but `load_config` resolves only one that exists.
    names = source, os.path.realpath(os.path.expanduser(source))  # noqa: PTH111
    for directory, metadata in find_candidate_runs(config, workdir).items():
        if metadata["config"].get("pretrained") in names and (
            checkpoint := load_latest_checkpoint(directory / CHECKPOINTS_DIRECTORY)
        ):
            yield directory, checkpoint
