"""The training loop: start or resume, then train and evaluate each epoch. Callbacks do all I/O."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ovp_jax.training.batches import Batches
from ovp_jax.training.callbacks import CallbackList, TrainingCallback
from ovp_jax.training.checkpoints import Checkpoint
from ovp_jax.training.compiled_trainer import CompiledTrainer, get_hyperparameters
from ovp_jax.training.devices import get_local_replica, is_primary_process
from ovp_jax.training.epoch import EpochEvaluator, train_epoch
from ovp_jax.training.execution import ExecutionPolicy
from ovp_jax.training.initialization import create_or_restore_snapshot
from ovp_jax.training.snapshot import History
from ovp_jax.training.state import TrainState, needs_reparameterization
from ovp_jax.training.task import Task


class TrainingResult(NamedTuple):
    """The outcome of `fit`.

    Attributes:
      state: the last state, which is unusable if training diverged.
      history: the metrics of each finished epoch.
      diverged_in: the epoch in which the loss or the state became non-finite, or None.
    """

    state: TrainState
    history: History
    diverged_in: int | None = None


def fit(
    task: Task,
    trainer: CompiledTrainer,
    policy: ExecutionPolicy,
    callbacks: Sequence[TrainingCallback] = (),
    checkpoint: Checkpoint | None = None,
) -> TrainingResult:
    """Trains until the last epoch, or until training diverges.

    Args:
      task: the data and settings.
      trainer: the compiled functions for `task`.
      policy: how to use the trainer's devices.
      callbacks: called in order at each event.
      checkpoint: the checkpoint to resume from, if any. Only the primary process needs it.

    Returns:
      The final state, the history and any epoch that diverged. Only the primary process has accuracies.
    """
    config, mesh = task.config, trainer.mesh
    batches = Batches(task.train, config.batch_size, config.seed, mesh, policy)
    evaluator = EpochEvaluator(task, mesh, policy) if is_primary_process() else None
    init_key, step_key = np.asarray(jax.random.split(jax.random.PRNGKey(config.seed)))
    snapshot = create_or_restore_snapshot(task, trainer, init_key, checkpoint)
    state, first_epoch = snapshot.state, len(snapshot.history) + 1
    snapshot = replace(snapshot, state=get_local_replica(state))

    def run_steps(state: TrainState, images: Array, labels: Array) -> tuple[TrainState, Array]:
        return trainer.train_steps(state, step_key, get_hyperparameters(config), images, labels)

    with closing(CallbackList(callbacks)) as callback:
        callback.on_train_start(task, mesh, snapshot)
        for epoch in range(first_epoch, config.epochs + 1):
            if epoch == first_epoch + 1:  # the first evaluation allocated inside the step's freed buffer
                policy.release_free_memory()
            if needs_reparameterization(config, epoch):
                state = trainer.reparameterize(config.is_factored(epoch), state, init_key)
            state, metrics = train_epoch(
                run_steps, state, batches.iterate_epoch(epoch), policy, partial(callback.on_steps_end, epoch)
            )
            if metrics is None:
                return TrainingResult(get_local_replica(state), snapshot.history, diverged_in=epoch)
            metrics |= {"epoch": epoch, "devices": mesh.size}
            snapshot = replace(snapshot, state=get_local_replica(state), history=[*snapshot.history, metrics])
            if evaluator:
                snapshot = evaluator.evaluate_epoch(snapshot)
            callback.on_epoch_end(snapshot)
        callback.on_train_end(snapshot)
    return TrainingResult(snapshot.state, snapshot.history)
