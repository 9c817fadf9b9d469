"""Joins the processes of a multi-host run, and checks that they train the same task."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.experimental import multihost_utils

from ovp_jax.errors import InputError
from ovp_jax.training.task import Task


def initialize_distributed() -> None:
    """Joins the cluster that the environment describes, and keeps the process's SIGTERM handler."""
    jax.config.update("jax_enable_preemption_service", False)  # it would replace that handler
    try:
        # Signal handlers run only in the main thread, so the wait for other hosts must not block it.
        ThreadPoolExecutor(1).submit(jax.distributed.initialize).result()
    except ValueError as error:
        raise InputError(
            f"--distributed needs the environment of Slurm, Open MPI or a cloud TPU: {error}"
        ) from error


def check_hosts_agree(task: Task) -> None:
    """Raises `InputError` in every process if any has other data or settings than process 0."""
    if jax.process_count() == 1:
        return
    # Paths may differ between hosts, since the fingerprint covers their content.
    values = task.config.model_dump(exclude={"data", "pretrained"}) | {"model": task.spec.model}
    values["the model or optimizer definition"] = task.definitions
    values["images, labels or pretrained weights"] = task.fingerprint
    digests = np.array([list(hashlib.sha256(repr(value).encode()).digest()) for value in values.values()])
    gathered = multihost_utils.process_allgather(digests.astype(np.uint8))
    for process_index, value_index in np.argwhere((gathered != gathered[0]).any(axis=-1)):
        raise InputError(
            f"Process {process_index} and process 0 differ in {list(values)[value_index]}. "
            "Every host of a distributed run needs the same data and settings."
        )
