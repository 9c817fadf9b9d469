"""Trains several runs in one program: each run's thread calls `fit`, and their steps are vectorized."""

import copy
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from ovp_jax.ops import COMPILER_OPTIONS
from ovp_jax.training.compiled_trainer import CompiledTrainer


class RunBatch:
    """Collects one `train_steps` call from each active run, and dispatches them together.

    Args:
      trainer: the compiled functions that the runs share.
      run_count: the number of threads, each of which must enter `register_run` exactly once.
    """

    def __init__(self, trainer: CompiledTrainer, run_count: int) -> None:
        self._trainer, self._run_count, self._active_count = trainer, run_count, run_count
        self._lock = threading.Lock()
        self._pending_calls: list[tuple[tuple, Future]] = []

    @contextmanager
    def register_run(self) -> Iterator[CompiledTrainer]:
        """Yields the calling thread's trainer. After the context exits, no other run waits for this one."""
        trainer = self._trainer
        if self._run_count > 1:
            trainer = copy.copy(trainer)
            trainer.train_steps = self._train_steps  # type: ignore[assignment]
        try:
            yield trainer
        finally:
            with self._lock:
                self._active_count -= 1
                self._dispatch_if_complete()

    def _train_steps(self, *arguments: Any) -> Any:
        future: Future = Future()
        with self._lock:
            self._pending_calls.append((arguments, future))
            self._dispatch_if_complete()
        return future.result()

    def _dispatch_if_complete(self) -> None:
        if len(self._pending_calls) < self._active_count:
            return
        # Runs that resumed in different epochs may differ in whether their kernels are factorized.
        calls_by_structure = defaultdict(list)
        for arguments, future in self._pending_calls:
            calls_by_structure[jax.tree.structure(arguments)].append((arguments, future))
        self._pending_calls = []
        for calls in calls_by_structure.values():
            argument_tuples, futures = zip(*calls, strict=True)
            padding = argument_tuples[:1] * (self._run_count - len(calls))  # avoids a recompilation
            try:
                results = _call_vectorized(self._trainer.train_steps, argument_tuples + padding)
            except Exception as error:
                for future in futures:
                    future.set_exception(error)
            else:
                for future, result in zip(futures, results, strict=False):
                    future.set_result(result)


@functools.partial(jax.jit, static_argnums=0, compiler_options=COMPILER_OPTIONS)
def _call_vectorized(jitted_function: Callable[..., Any], argument_tuples: tuple[tuple, ...]) -> list[Any]:
    stacked_arguments = jax.tree.map(lambda *arrays: jnp.stack(arrays), *argument_tuples)
    # Only the outermost `jit` may have compiler options.
    results = jax.vmap(jitted_function.__wrapped__)(*stacked_arguments)  # type: ignore[attr-defined]
    return [jax.tree.map(lambda array, i=index: array[i], results) for index in range(len(argument_tuples))]
