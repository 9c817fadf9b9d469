"""Checks that a checkpoint belongs to the run that is being resumed."""

from pathlib import Path

from ovp_jax.errors import InputError
from ovp_jax.training.checkpoints import Checkpoint
from ovp_jax.training.factories import check_definitions
from ovp_jax.training.task import Task

WORKDIR_HINT = "Choose another workdir."
DEFINITION_HINT = "Supply the code that it was trained with, or choose another workdir."


def check_same_run(path: Path, checkpoint: Checkpoint, task: Task) -> None:
    """Raises `InputError` unless `checkpoint` can be resumed as `task`."""
    stored, config = checkpoint.config, task.config
    # Paths may change, since the fingerprint covers their content. A constant schedule ignores `epochs`.
    mutable_keys = (
        {"data", "pretrained", "epochs"} if stored.schedule == "constant" else {"data", "pretrained"}
    )
    if checkpoint.spec.definition and task.spec.definition:  # the definitions are compared instead
        mutable_keys.add("model")
    changed_keys = [key for key, value in stored if key not in mutable_keys and getattr(config, key) != value]
    if "epochs" in changed_keys and set(changed_keys) <= {"epochs", "warmup_epochs"}:
        raise InputError(
            f"The run in {path} has a cosine schedule of {stored.epochs} epochs, which cannot change. "
            "To train its model further, start another run with pretrained set to it."
        )
    if changed_keys:
        differences = (f"{key} is {getattr(stored, key)}, not {getattr(config, key)}" for key in changed_keys)
        raise InputError(f"{path} contains a different run: its {', '.join(differences)}. {WORKDIR_HINT}")
    if checkpoint.fingerprint != task.fingerprint:
        source = ", or from other pretrained weights" if stored.pretrained or config.pretrained else ""
        raise InputError(
            f"The run in {path} was trained on other images or labels than {config.data} "
            f"now contains{source}. {WORKDIR_HINT}"
        )
    check_definitions(checkpoint.definitions, task.definitions, path, DEFINITION_HINT)
    if (epochs := len(checkpoint.history)) > config.epochs:
        raise InputError(
            f"The run in {path} has trained {epochs} epochs, more than epochs={config.epochs}. {WORKDIR_HINT}"
        )
