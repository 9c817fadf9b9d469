"""The tuning search, on score functions with a known maximum. Nothing is trained."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, get_native_id
from types import SimpleNamespace

import jax
import pytest

from ovp_jax._utils import files
from ovp_jax.experiments import run_study, runner, scheduler
from ovp_jax.experiments.reporting import figures
from ovp_jax.experiments.results import ChanceLevel, Trial, get_best_trial
from ovp_jax.experiments.tuning import build_grid, find_best_edges, get_reachable_points, search_grid
from ovp_jax.optim.optimizers import OPTIMIZERS

CHANCE = ChanceLevel(accuracy=10, image_count=1000)
GRID = build_grid([0.5, 1, 2], [0.25, 1, 4])


def create_score_function(best_lr, best_weight_decay):
    return lambda lr, weight_decay: (
        99 - abs(math.log(lr / best_lr)) - abs(math.log(weight_decay / best_weight_decay))
    )


def run_search(score, grid=GRID, max_extensions=4):
    trials = search_grid(
        grid, lambda point: Trial(**point._asdict(), score=score(*point)), max_extensions, CHANCE
    )
    assert set(trials) <= set(get_reachable_points(grid, max_extensions))
    return list(trials.values())


@pytest.mark.parametrize(
    ("peak", "trial_count"), [((1, 1), 9), ((8, 1), 6 * 3), ((1, 1 / 16), 3 * 5), ((0.25, 4), 5 * 4)]
)
def test_search_extends_until_peak_is_inside(peak, trial_count):
    trials = run_search(create_score_function(*peak))
    best = get_best_trial(trials)
    assert (best.lr, best.weight_decay, len(trials)) == (*peak, trial_count)
    assert not find_best_edges(trials, CHANCE)


@pytest.mark.parametrize(("max_extensions", "expected_lr"), [(0, 2), (2, 8)])
def test_max_extensions_limits_search(max_extensions, expected_lr):
    trials = run_search(create_score_function(1000, 1), max_extensions=max_extensions)
    assert get_best_trial(trials).lr == expected_lr
    assert find_best_edges(trials, CHANCE) == [("lr", 1)]


@pytest.mark.parametrize(
    ("score", "grid"),
    [
        pytest.param(lambda lr, _: 50 + min(lr, 1), GRID, id="tie with an inner point"),
        pytest.param(lambda lr, _: 9 + lr, GRID, id="chance level"),
        pytest.param(lambda lr, _: None if lr > 1 else 50 + lr, GRID, id="diverged neighbour"),
        pytest.param(lambda _, weight_decay: 50 - weight_decay, build_grid([1], [0, 1]), id="zero is best"),
        pytest.param(lambda lr, _: 50 - abs(lr - 1), build_grid([0.5, 1, 2], [0, 0]), id="no weight decay"),
    ],
)
def test_search_does_not_extend(score, grid):
    assert len(run_search(score, grid)) == len(grid)


def test_search_extends_above_zero_and_one_value():
    trials = run_search(lambda _, weight_decay: 50 - abs(weight_decay - 4), build_grid([1], [0, 1]))
    assert [trial.weight_decay for trial in trials] == [0, 1, 4, 16]


def test_search_lowers_learning_rate_after_every_trial_diverged():
    trials = run_search(
        lambda lr, weight_decay: None if lr > 0.2 else create_score_function(0.125, 1)(lr, weight_decay)
    )
    assert get_best_trial(trials).lr == 0.125
    assert min(trial.lr for trial in trials) == 0.0625


def test_search_waits_for_unfinished_trial():
    def load_trial(point):
        return None if point == GRID[0] else Trial(**point._asdict(), score=50 + point.lr)

    assert list(search_grid(GRID, load_trial, 4, CHANCE)) == GRID


@pytest.fixture
def trained_configs(monkeypatch):
    """Replaces training with a score that peaks at a learning rate of 0.08, and lists the configs."""
    configs = []

    def fit(task, *_):
        configs.append(task.config)
        time.sleep(0.05)
        accuracy = create_score_function(0.08, 1)(task.config.lr, 1)
        metrics = dict.fromkeys(("train_loss", "train_seconds", "test_seconds"), 1.0)
        metrics |= dict.fromkeys(("test_accuracy", "validation_accuracy"), accuracy)
        return SimpleNamespace(history=[metrics], diverged_in=None)

    monkeypatch.setattr(scheduler, "fit", fit)
    monkeypatch.setattr(runner, "POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(jax, "local_devices", lambda devices=jax.local_devices()[:1]: devices)  # noqa: B008
    for name in ("plot_curves", "plot_differences"):
        monkeypatch.setattr(figures, name, lambda _: b"figure")
    return configs


def test_shards_share_extensions_and_seeds(trained_configs, tiny_run_settings, tmp_path, monkeypatch):
    plan = tmp_path / "plan.toml"
    plan.write_text("seeds = 4\nlr_times = [0.5, 1, 2]\nweight_decay_times = [1]\narms.a = { tune = true }")
    barrier, run_jobs, schedulers = Barrier(4, timeout=60), scheduler.Scheduler.run_jobs, set()
    shards_with_seeds = set()

    def record_jobs(self, jobs):
        if self not in schedulers:
            schedulers.add(self)
            barrier.wait()
        shards_with_seeds.update(self for job in jobs if not job.is_tuning)
        run_jobs(self, jobs)

    def run_shard(index, count=4):
        options = {"data": tiny_run_settings["data"], "lr": 0.02, "validation": 0.3}
        return run_study(plan, tmp_path / "study", shard=(index, count), quiet=True, **options)

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        # Threads simulate processes, whose temporary files are named after the process id.
        patch.setattr(files, "os", SimpleNamespace(**vars(os) | {"getpid": get_native_id}))
        patch.setattr(scheduler.Scheduler, "run_jobs", record_jobs)
        results = next(filter(None, list(pool.map(run_shard, range(4)))))
    assert [trial.lr for trial in results.arms[0].trials] == [0.01, 0.02, 0.04, 0.08, 0.16]
    assert results.arms[0].settings["lr"] == 0.08
    assert len(shards_with_seeds) > 1
    assert run_shard(0, 1) == results
    assert len(trained_configs) == len(set(trained_configs)) == 5 + 4


def test_study_of_release_0_3_1_keeps_its_grid(trained_configs, tiny_run_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "is_legacy_study", lambda _: True)
    plan = tmp_path / "plan.toml"
    plan.write_text("seeds = 1\nlr_times = [0.5, 1]\nweight_decay_times = [1]\narms.a = { tune = true }")
    for options, trial_count in [({}, 2), ({"max_extensions": 1}, 3)]:
        results = run_study(plan, tmp_path / "study", quiet=True, data=tiny_run_settings["data"], **options)
        assert len(results.arms[0].trials) == trial_count


def test_groups_tune_each_optimizer_around_its_own_settings(
    trained_configs, tiny_run_settings, tmp_path, capsys
):
    (tmp_path / "plan.toml").write_text("""
        seeds = 2
        lr_times = [0.5, 1]
        weight_decay_times = [1]
        max_extensions = 0
        groups = [{ optimizer = "sgd", lr = 0.02 }, { optimizer = "adamw" }]
        arms.plain = { method = "none", tune = true }
        arms."[red]tqrd" = { weight_decay = 0.3, tune = true }
    """)
    results = run_study(
        tmp_path / "plan.toml", tmp_path / "study", data=tiny_run_settings["data"], validation=0.3
    )
    adamw = OPTIMIZERS["adamw"].defaults
    assert [(arm.trials[1].lr, arm.trials[1].weight_decay) for arm in results.arms] == [
        (0.02, 0.001),
        (0.02, 0.3),
        (adamw["lr"], adamw["weight_decay"]),
        (adamw["lr"], 0.3),
    ]
    report = (tmp_path / "study/report.md").read_text()
    assert report.count("tqrd has the same mean score as plain") == 2
    assert report.count("The lr of plain is at the edge of the grid") == 2
    header, _, last_row = capsys.readouterr().out.splitlines()[-3:]
    assert header.split()[:3] == ["arm", "lr", "weight_decay"]
    score = f"{create_score_function(0.08, 1)(adamw['lr'], 1):.2f}"
    assert last_row.split()[:9] == [
        "[red]tqrd",
        f"{adamw['lr']:g}",
        "0.3",
        "2",
        score,
        "±",
        "0.00",
        "plain",
        "+0.00",
    ]
