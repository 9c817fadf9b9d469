"""Creates the state that a run starts from, or restores it from a checkpoint, in every process."""

import jax
import numpy as np

from ovp_jax.training import devices
from ovp_jax.training.checkpoints import Checkpoint
from ovp_jax.training.compiled_trainer import CompiledTrainer
from ovp_jax.training.fine_tuning import reset_classifier
from ovp_jax.training.snapshot import Snapshot
from ovp_jax.training.state import TrainState
from ovp_jax.training.task import Task


def create_or_restore_snapshot(
    task: Task, trainer: CompiledTrainer, key: np.ndarray, checkpoint: Checkpoint | None
) -> Snapshot:
    """Returns the snapshot to train from, with its state replicated over the trainer's mesh.

    Only the primary process has a `checkpoint`. The others receive its state, and a history of empty metrics.
    """
    epochs_done = int(devices.broadcast_from_primary(np.int32(len(checkpoint.history) if checkpoint else 0)))
    if not epochs_done:
        if task.pretrained:
            variables = reset_classifier(task.pretrained, task.spec, key)
        else:
            variables = trainer.initialize_variables(key)
        return Snapshot(trainer.create_state(key, variables), [])
    template = trainer.get_state_shapes(key, epochs_done)
    history, best_variables = checkpoint.history if checkpoint else [{}] * epochs_done, None
    if checkpoint:
        state = checkpoint.restore_tree("state", template)
    else:
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), template)
    if checkpoint and task.validation:
        best_variables = checkpoint.restore_tree(
            "best", jax.eval_shape(TrainState.collapsed_variables, template)
        )
    state = devices.replicate_tree(devices.broadcast_from_primary(state), trainer.mesh)
    return Snapshot(state, history, best_variables)
