"""The two phases of an epoch, training and evaluation. Both return metrics and write nothing."""

import time
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ovp_jax.data import Split
from ovp_jax.training.devices import get_local_replica
from ovp_jax.training.evaluation import Evaluator
from ovp_jax.training.execution import ExecutionPolicy
from ovp_jax.training.layer_log import compute_layer_metrics
from ovp_jax.training.snapshot import EpochMetrics, Snapshot, copy_arrays, select_saved_epoch
from ovp_jax.training.state import TrainState
from ovp_jax.training.steps import is_tree_finite
from ovp_jax.training.task import Task


def train_epoch(
    run_steps: Callable[[TrainState, Array, Array], tuple[TrainState, Array]],
    state: TrainState,
    stacks: Iterable[tuple[Array, Array]],
    policy: ExecutionPolicy,
    report_progress: Callable[[int, float], None],
) -> tuple[TrainState, EpochMetrics | None]:
    """Trains on each stack of batches, and stops early at a non-finite loss.

    Args:
      run_steps: returns the state after a stack of images and labels, and the loss of each step.
      state: the state, which is donated.
      stacks: the images and labels of each dispatch.
      policy: how to dispatch.
      report_progress: receives each finished dispatch's image count, and the images per second so far.

    Returns:
      The new state and the training metrics, which are None if a loss or the state is non-finite.
    """
    start_time, losses, image_count = time.perf_counter(), list[float](), 0
    queued: deque[tuple[Array, int]] = deque()

    def collect_finite_losses(max_queued: int) -> bool:
        nonlocal image_count
        while len(queued) > max_queued:
            device_losses, stack_image_count = queued.popleft()
            stack_losses = np.asarray(get_local_replica(device_losses))
            if not np.isfinite(stack_losses).all():
                return False
            losses.extend(stack_losses.tolist())
            image_count += stack_image_count
            report_progress(stack_image_count, image_count / (time.perf_counter() - start_time))
        return True

    for images, labels in stacks:
        with policy.monitor_dispatch():
            state, device_losses = run_steps(state, images, labels)
            queued.append((device_losses, labels.size))
            if not collect_finite_losses(policy.max_queued_dispatches):
                return state, None
    is_finite = collect_finite_losses(max_queued=0)
    seconds = time.perf_counter() - start_time
    if not (is_finite and is_tree_finite(get_local_replica(state))):
        return state, None
    return state, {
        "train_loss": float(np.mean(losses)),
        "train_seconds": seconds,
        "images_per_second": image_count / seconds,
    }


class EpochEvaluator:
    """Evaluates a task's test and validation splits on this process's first device in `mesh`."""

    def __init__(self, task: Task, mesh: Mesh, policy: ExecutionPolicy) -> None:
        def create_evaluator(split: Split) -> Evaluator:
            device, keep_on_device = mesh.local_devices[0], policy.keeps_on_device(split)
            return Evaluator(task.adapter, task.spec.preparation, split, device, keep_on_device)

        self._task, self._test = task, create_evaluator(task.test)
        self._validation = task.validation and create_evaluator(task.validation)

    def evaluate_epoch(self, snapshot: Snapshot) -> Snapshot:
        """Returns `snapshot` with its last epoch's accuracies, and with its best variables updated."""
        state, best_variables = snapshot.state, snapshot.best_variables
        variables, start_time = state.collapsed_variables(), time.perf_counter()
        test = self._test.compute_metrics(variables)
        metrics = snapshot.history[-1] | {
            "test_accuracy": test.accuracy,
            "test_balanced_accuracy": test.balanced_accuracy,
            "test_seconds": time.perf_counter() - start_time,
        }
        history = [*snapshot.history[:-1], metrics]
        if self._task.config.log_layers:
            metrics["layers"] = compute_layer_metrics(self._task, state, len(history))
        if self._validation:
            validation = self._validation.compute_metrics(variables)
            metrics |= {f"validation_{name}": value for name, value in validation._asdict().items()}
            if select_saved_epoch(history, self._task.config) is metrics:
                best_variables = copy_arrays(variables)
        return Snapshot(state, history, best_variables)
