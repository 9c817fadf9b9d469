import itertools

import pytest

from ovp_jax.errors import InputError
from ovp_jax.experiments.plan import PLANS, expand_arms, get_trial_config, load_plan
from ovp_jax.experiments.reporting.paper import get_reported_accuracy
from ovp_jax.experiments.results import ArmResult, Run
from ovp_jax.experiments.study_directory import get_nondefault_settings

ARM_COUNTS = {
    "table1": 12,
    "table2": 12,
    "table3": 19,
    "table4": 18,
    "figure6": 6,
    "compare": 3,
    "methods": 12,
}


@pytest.mark.parametrize("name", PLANS)
def test_preset_expands_to_expected_arm_count(name):
    assert len({str(arm) for arm in expand_arms(load_plan(name), {})}) == ARM_COUNTS[name]


def test_group_names_reflect_overrides():
    arms = expand_arms(load_plan("table4"), {"data": "sample"})
    assert list(dict.fromkeys(arm.group for arm in arms)) == ["vgg11, sample", "resnet18, sample"]


def test_resnet50a_and_resnet50b_share_plain_runs():
    a, b = (arm for arm in expand_arms(load_plan("table2"), {}) if arm.name == "plain" and "50" in arm.group)
    assert (a.group, b.group) == ("resnet50, cifar10, stages C1", "resnet50, cifar10, stages C1,C2")
    assert a.config == b.config


def test_compare_tunes_every_arm_identically_without_test_set():
    plan = load_plan("compare")
    for arm in expand_arms(plan, {"lr": "0.01"}):
        assert set(arm.grid) == set(itertools.product((0.005, 0.01, 0.02), (0.00025, 0.001, 0.004)))
        trial = get_trial_config(plan, arm.config)
        assert (trial.validation, trial.test_limit, trial.seed) == (0.1, 1, 2**31)


@pytest.mark.parametrize(
    ("overrides", "expected_accuracies"), [({}, ["85.58", "87.42", "86.75"]), ({"epochs": 149}, [""] * 3)]
)
def test_reported_accuracy_requires_paper_settings(overrides, expected_accuracies):
    runs = [Run(seed=0, diverged_in=1)]
    arms = expand_arms(load_plan("table1"), overrides)[:3]
    assert [
        get_reported_accuracy(
            ArmResult(group="", name="", settings=get_nondefault_settings(arm.config), runs=runs)
        )
        for arm in arms
    ] == expected_accuracies


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 3\n[arms.a]", "Did you mean 'seeds'"),
        ("seeds = 3", "'arms' is missing"),
        ("[arms.a]\nmethd = 'none'", "Arm 'a': Unknown setting 'methd'"),
        ("[arms.a]\ntune = 'yes'", "true or false"),
        ("[arms.a]\nseed = 1", "paired by seed"),
        ("[arms.a]\nepochs = 1", "Cannot override epochs"),
        ("lr_times = [0]\n[arms.a]\ntune = true", "Invalid lr_times"),
        ("groups = [{ modl = 1 }]\n[arms.a]", "In groups: Unknown setting"),
        ('[arms." "]', "printable"),
    ],
)
def test_invalid_plan_raises_input_error(text, message, tmp_path):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        expand_arms(load_plan(tmp_path / "plan.toml"), {"epochs": 2})
