"""Paired comparisons between arms, and their statistical significance."""

import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import stats

from ovp_jax.experiments.results import ArmResult, ChanceLevel, Results, Trial

ALPHA = 0.05


class Difference(NamedTuple):
    """The mean of paired differences, its 95% confidence interval (Student's t) and two-sided p-value."""

    pairs: int
    mean: float = np.nan
    low: float = np.nan
    high: float = np.nan
    p: float = 1.0


class Comparison(NamedTuple):
    arm: ArmResult
    baseline: ArmResult
    score: Difference
    best: Difference
    adjusted_p: float
    at_chance: bool = False  # whether every arm of the group is at chance level

    @property
    def is_significant(self) -> bool:
        """Whether `adjusted_p` < ALPHA, the leading arm never diverged, and the group is above chance."""
        leading_arm = self.arm if self.score.mean > 0 else self.baseline
        return (
            bool(self.adjusted_p < ALPHA)
            and len(leading_arm.finished_runs) == len(leading_arm.runs)
            and not self.at_chance
        )


def is_at_chance(score: float, chance: ChanceLevel | None, test_count: int) -> bool:
    """Returns whether `score` fails a one-sided binomial test against `chance`, at ALPHA / `test_count`."""
    if chance is None:
        return False
    critical_count = stats.binom.isf(ALPHA / test_count, chance.image_count, chance.accuracy / 100)
    # Where the split is too small for any score to be significant, a perfect score still counts as learning.
    return round(score * chance.image_count / 100) <= min(critical_count, chance.image_count - 1)


def is_group_at_chance(arms: list[ArmResult], score_epochs: int) -> bool:
    """Returns whether some of `arms` finished, and none has a mean score significantly above chance level."""
    finished_arms = [arm for arm in arms if arm.finished_runs]
    return bool(finished_arms) and all(
        is_at_chance(
            fmean(run.compute_score(score_epochs) for run in arm.finished_runs),
            arm.test_chance,
            len(finished_arms),
        )
        for arm in finished_arms
    )


def is_tuning_at_chance(trials: Sequence[Trial], chance: ChanceLevel | None) -> bool:
    """Returns whether some of `trials` finished, and none is significantly above chance level."""
    scores = [trial.score for trial in trials if trial.score is not None]
    return bool(scores) and is_at_chance(max(scores), chance, len(scores))


def compute_paired_difference(differences: np.ndarray) -> Difference:
    """Runs a one-sample t-test on `differences`, ignoring the NaNs of diverged runs."""
    valid_differences = differences[~np.isnan(differences)]
    # Zero variance indicates too few test images, not certainty.
    if len(valid_differences) < 2 or np.ptp(valid_differences) < 1e-9:
        return Difference(len(valid_differences), *valid_differences[:1])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        test = stats.ttest_1samp(valid_differences, 0)
    low, high = test.confidence_interval(1 - ALPHA)
    return Difference(len(valid_differences), valid_differences.mean(), low, high, test.pvalue)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Returns Holm-adjusted p-values, which control the family-wise error rate."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def compare_arms(results: Results) -> list[Comparison]:
    """Compares each arm with its group's baselines: the plain arms or, if there are none, the first arm."""
    pairs = []
    for arms in results.get_groups().values():
        baselines = [arm for arm in arms if arm.settings.get("method") == "none"] or arms[:1]
        others = [arm for arm in arms if arm not in baselines]
        pairs += [(arm, baselines[0]) for arm in baselines[1:]]
        distinct = baselines[:1] + [arm for arm in baselines if arm.runs != baselines[0].runs]
        pairs += [(arm, baseline) for baseline in distinct for arm in others]
    differences = [_compute_differences(*pair, results.score_epochs) for pair in pairs]
    adjusted = apply_holm_correction(np.array([score.p for score, _ in differences]))
    at_chance = {
        group: is_group_at_chance(arms, results.score_epochs) for group, arms in results.get_groups().items()
    }
    return [
        Comparison(*pair, *pair_differences, p, at_chance[pair[0].group])
        for pair, pair_differences, p in zip(pairs, differences, adjusted, strict=True)
    ]


def _compute_differences(arm: ArmResult, baseline: ArmResult, epochs: int) -> tuple[Difference, Difference]:
    """Returns the paired differences in score and in best-epoch accuracy."""
    baseline_runs = {run.seed: run for run in baseline.finished_runs}
    runs = [(run, baseline_runs[run.seed]) for run in arm.finished_runs if run.seed in baseline_runs]
    return (
        compute_paired_difference(
            np.array([run.compute_score(epochs) - other.compute_score(epochs) for run, other in runs])
        ),
        compute_paired_difference(np.array([max(run.accuracy) - max(other.accuracy) for run, other in runs])),
    )
