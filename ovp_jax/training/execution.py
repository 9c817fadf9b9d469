"""The execution policy, which holds every difference between training on a CPU and on an accelerator."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from jax.sharding import Mesh

from ovp_jax.data import Split
from ovp_jax.process import heap_trimmer


@dataclass(frozen=True)
class ExecutionPolicy:
    """How the training loop uses its devices. It changes speed and memory, and results only by rounding.

    Attributes:
      max_dispatch_bytes: the size limit of the images of one dispatch, which runs at least one step.
      max_resident_bytes: the size limit of a split that is kept on the device. A larger one is streamed.
      max_queued_dispatches: the number of unfinished dispatches while the host prepares the next one.
      saves_asynchronously: whether training continues during a save.
      trims_heap: whether to return fragmented host memory to the OS.
      initialization_compiler_options: XLA's options for the programs that create a run's initial state.
    """

    max_dispatch_bytes: int
    max_resident_bytes: int
    max_queued_dispatches: int
    saves_asynchronously: bool
    trims_heap: bool
    initialization_compiler_options: dict[str, int]

    @staticmethod
    def from_mesh(mesh: Mesh) -> "ExecutionPolicy":
        """Returns the policy for the platform of the devices in `mesh`."""
        return CPU_POLICY if mesh.devices.flat[0].platform == "cpu" else ACCELERATOR_POLICY

    def count_steps_per_dispatch(self, split: Split, batch_size: int) -> int:
        return max(1, self.max_dispatch_bytes // (batch_size * math.prod(split.image_shape)))

    def keeps_on_device(self, split: Split) -> bool:
        return len(split) * math.prod(split.image_shape) <= self.max_resident_bytes

    def monitor_dispatch(self) -> AbstractContextManager[None]:
        """Returns the context of one dispatch, which trims the heap if the dispatch fragmented it."""
        return heap_trimmer.monitor_step() if self.trims_heap else nullcontext()

    def release_free_memory(self) -> None:
        if self.trims_heap:
            heap_trimmer.release_free_memory()


CPU_POLICY = ExecutionPolicy(
    max_dispatch_bytes=0,  # XLA's CPU convolution is many times slower inside a loop
    max_resident_bytes=0,  # the images are in host memory already
    max_queued_dispatches=0,  # a queued dispatch would double the temporary memory
    saves_asynchronously=False,  # a background save would take a core from training and copy the state
    trims_heap=True,
    # These programs run once, so LLVM's full optimization would take longer than it saves.
    initialization_compiler_options={"xla_backend_optimization_level": 1},
)
ACCELERATOR_POLICY = ExecutionPolicy(
    max_dispatch_bytes=2**28,  # a CIFAR epoch is one dispatch
    max_resident_bytes=2**31,
    max_queued_dispatches=1,
    saves_asynchronously=True,
    trims_heap=False,
    initialization_compiler_options={},
)
