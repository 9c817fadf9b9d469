"""Tests that runs which share one program have the results that they have alone."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from ovp_jax.errors import InputError
from ovp_jax.experiments import run_batching, run_study
from ovp_jax.experiments.run_batching import RunBatch

PLAN = """
seeds = 1
[arms]
diverging = { lr = 1e30 }
slow = { lr = 0.001 }
fast = { lr = 0.05, weight_decay = 0.1 }
"""


def run_in_batch(function, arguments_by_run):
    """Returns a future for each run, which calls `function` on each of its arguments in turn."""
    batch = RunBatch(SimpleNamespace(train_steps=jax.jit(function)), len(arguments_by_run))

    def run_member(arguments):
        with batch.register_run() as trainer:
            return [jax.tree.map(float, trainer.train_steps(argument)) for argument in arguments]

    with ThreadPoolExecutor(len(arguments_by_run)) as pool:
        return [pool.submit(run_member, arguments) for arguments in arguments_by_run]


def test_runs_of_different_lengths_and_structures_get_their_own_results():
    traced_structures = []

    def double_leaves(tree):
        traced_structures.append(jax.tree.structure(tree))
        return jax.tree.map(lambda x: 2 * x, tree)

    futures = run_in_batch(double_leaves, [[1.0, 2.0, 3.0], [], [4.0], [{"a": 5.0}, 6.0]])
    assert [future.result() for future in futures] == [[2, 4, 6], [], [8], [{"a": 10}, 12]]
    assert len(traced_structures) == 2


def test_dispatch_error_reaches_every_run():
    futures = run_in_batch(lambda x: x.missing_attribute, [[1.0], [2.0]])
    assert [type(future.exception()) for future in futures] == [AttributeError] * 2


def test_batched_study_matches_sequential_study(shallow_run_settings, tmp_path, monkeypatch):
    devices, batch_sizes, call_vectorized = jax.local_devices()[:1], set(), run_batching._call_vectorized
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    monkeypatch.setattr(
        run_batching,
        "_call_vectorized",
        lambda function, arguments: batch_sizes.add(len(arguments)) or call_vectorized(function, arguments),
    )
    (plan_path := tmp_path / "plan.toml").write_text(PLAN)
    settings = {key: value for key, value in shallow_run_settings.items() if key != "lr"} | {"epochs": 2}
    sequential, batched = (
        run_study(plan_path, tmp_path / str(size), runs_per_program=size, quiet=True, **settings).arms
        for size in (1, 4)
    )
    assert batch_sizes == {3}
    assert [arm.runs[0].diverged_in for arm in batched] == [1, None, None]
    for actual, expected in zip(batched[1:], sequential[1:], strict=True):
        np.testing.assert_allclose(actual.runs[0].train_loss, expected.runs[0].train_loss, atol=1e-3)


def test_invalid_runs_per_program_is_rejected():
    with pytest.raises(InputError, match="runs_per_program must be from 1 to 64, got 0"):
        run_study("compare", runs_per_program=0)
