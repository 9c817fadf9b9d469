"""Saving on a time interval."""

import json
import signal
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import pytest

from ovp_jax import load_model
from ovp_jax.errors import InputError
from ovp_jax.training import restore, train
from ovp_jax.training.callbacks import TerminalReporter, TrainingCallback, interval
from ovp_jax.training.snapshot import Snapshot

increment_donated = jax.jit(lambda array: array + 1, donate_argnums=0)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(interval, "time", clock)
    return clock


def create_saver(save, interval_seconds, asynchronous):
    writer = TrainingCallback()
    writer.on_epoch_end = lambda snapshot: save(snapshot.state, snapshot.history)
    return interval.IntervalSaver([writer], interval_seconds, asynchronous=asynchronous)


def read_logged_epochs(directory):
    return [json.loads(line)["epoch"] for line in (directory / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("interval_seconds", "save_seconds", "expected_epochs"),
    [(None, 0.5, [3, 6, 9, 10]), (None, 2, [3, 8, 10]), (40, 2, [2, 4, 6, 8, 10]), (0, 2, [*range(1, 11)])],
)
def test_saver_follows_interval(interval_seconds, save_seconds, expected_epochs, clock):
    saved = []

    def save(array, history):
        clock.seconds += save_seconds
        saved.append((int(array), len(history)))

    array = jnp.zeros(())
    with closing(create_saver(save, interval_seconds, asynchronous=False)) as saver:
        for epoch in range(1, 11):
            array = increment_donated(array)
            clock.seconds += 20
            saver.on_epoch_end(Snapshot(array, [{}] * epoch))
        increment_donated(array)
    assert saved == [(epoch, epoch) for epoch in expected_epochs]


def test_asynchronous_save_does_not_block_training():
    saved, is_training_finished = [], threading.Event()

    def save(array, history):
        assert is_training_finished.wait(timeout=60)
        saved.append(int(array))

    array = jnp.zeros(())
    with closing(create_saver(save, 0, asynchronous=True)) as saver:
        for _ in range(3):
            array = increment_donated(array)
            saver.on_epoch_end(Snapshot(array, []))
        is_training_finished.set()
    assert saved == [1, 3]


def test_asynchronous_save_error_is_raised():
    def save(array, history):
        raise OSError("The disk is full.")

    with pytest.raises(OSError, match="full"), closing(create_saver(save, 0, asynchronous=True)) as saver:
        saver.on_epoch_end(Snapshot(jnp.zeros(()), []))


@pytest.mark.parametrize("interval_seconds", [0, 60], ids=["on_epoch_end", "close"])
def test_interrupt_does_not_abort_save(interval_seconds):
    saved, is_interrupted = [], threading.Event()

    def raise_interrupt(*_):
        is_interrupted.set()
        raise KeyboardInterrupt

    def save(array, history):
        time.sleep(0.2)  # lets the main thread start waiting
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert is_interrupted.wait(timeout=60)
        saved.append(int(array))

    previous_handler = signal.signal(signal.SIGUSR1, raise_interrupt)
    saver = create_saver(save, interval_seconds, asynchronous=False)
    with pytest.raises(KeyboardInterrupt), closing(saver):
        saver.on_epoch_end(Snapshot(jnp.ones(()), []))
    signal.signal(signal.SIGUSR1, previous_handler)
    assert saved == [1]


def test_interrupt_saves_last_finished_epoch(trained_run, tiny_run_settings, tmp_path, monkeypatch, clock):
    def interrupt_third_epoch(report, epoch, *_):
        if epoch == 3:
            assert read_logged_epochs(tmp_path) == [1, 2]
            assert not (tmp_path / "checkpoints").exists()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TerminalReporter, "on_steps_end", interrupt_third_epoch)
        train("vgg11_tqrd", tmp_path, quiet=True, **tiny_run_settings)
    state = restore(tmp_path)
    assert state.step == 8
    chex.assert_trees_all_close(load_model(tmp_path).variables, state.collapsed_variables(), atol=1e-6)

    state = train("vgg11_tqrd", tmp_path, quiet=True, **tiny_run_settings)
    assert read_logged_epochs(tmp_path) == [1, 2, 3]
    if jax.default_backend() == "cpu":
        chex.assert_trees_all_equal(jax.tree.leaves(state), jax.tree.leaves(trained_run[1]))


def test_run_killed_before_first_save_restarts(trained_run, tiny_run_settings, tmp_path):
    (tmp_path / "config.toml").write_bytes((trained_run[0] / "config.toml").read_bytes())
    (tmp_path / "metrics.jsonl").write_text('{"epoch": 1}\n{"epo')
    with pytest.raises(InputError, match=r"has metrics\.jsonl but no checkpoint"):
        train("vgg11_tqrd", tmp_path, quiet=True, **tiny_run_settings | {"seed": 1})
    train("vgg11_tqrd", tmp_path, quiet=True, **tiny_run_settings)
    assert read_logged_epochs(tmp_path) == [1, 2, 3]
