"""A study's paired statistics, for scores from any training code."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from ovp_jax.errors import InputError, format_suggestion
from ovp_jax.experiments.reporting.summary import ArmSummary, format_summary_table, summarize_arms
from ovp_jax.experiments.results import ArmResult, Results, Run
from ovp_jax.experiments.statistics import compare_arms


class ScoreComparison(dict[str, ArmSummary]):
    """Summaries keyed by arm name, with the baseline first. `str` formats them as a table."""

    def __str__(self) -> str:
        return format_summary_table(self.values())


def compare_scores(scores: Mapping[str, ArrayLike], *, baseline: str | None = None) -> ScoreComparison:
    """Compares each arm with a baseline in a paired t-test, with Holm's correction for all the arms.

    >>> print(compare_scores({"plain": [70.1, 70.6, 69.8], "auto": [71.2, 71.5, 70.9]}))
    arm    seeds  mean score    baseline  difference  95% CI          adjusted p  significant
    plain  3      70.17 ± 0.40
    auto   3      71.20 ± 0.30  plain     +1.03       +0.75 to +1.32  0.0041      yes

    Args:
      scores: each arm's name and its score on each seed, with the seeds in the same order in every arm.
        Higher is better. NaN marks a run that diverged, whose seed is excluded from that arm's comparison.
      baseline: the name of the arm to compare the others with; by default the first.

    Returns:
      A dict from arm name to `ArmSummary`, which prints as a table.

    Raises:
      InputError: if there are fewer than two arms, their scores are not equally long sequences of finite
        numbers or NaN, or `baseline` is not an arm.
    """
    if not isinstance(scores, Mapping) or len(scores) < 2:
        raise InputError(
            "scores must be a dict of at least two arms, as in {'plain': [70, 71], 'auto': [72, 72]}."
        )
    arms = [_create_arm(name, values) for name, values in scores.items()]
    seed_counts = {arm.name: len(arm.runs) for arm in arms}
    if len(set(seed_counts.values())) > 1:
        raise InputError(f"scores are paired by seed, so every arm needs the same number, got {seed_counts}.")
    if baseline is not None and baseline not in list(seed_counts):
        raise InputError(
            f"baseline={baseline!r} is not in scores. {format_suggestion(str(baseline), scores)}"
        )
    results = Results(title="", score_epochs=1, arms=sorted(arms, key=lambda arm: arm.name != baseline))
    summaries = summarize_arms(results.arms, compare_arms(results), results.score_epochs)
    return ScoreComparison((summary.name, summary) for summary in summaries)


def _create_arm(name: str, values: ArrayLike) -> ArmResult:
    """Returns an arm with one run of one epoch for each score."""
    if not isinstance(name, str):
        raise InputError(f"The keys of scores must be strings, got {name!r}.")
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"scores[{name!r}] must be a sequence of numbers, one for each seed.") from None
    if array.ndim != 1 or not array.size:
        raise InputError(f"scores[{name!r}] must have one number for each seed, got shape {array.shape}.")
    if np.isinf(array).any():
        raise InputError(f"scores[{name!r}] contains an infinity. Use NaN for a run that diverged.")
    runs = [
        Run(seed=seed, diverged_in=1) if np.isnan(score) else Run(seed=seed, accuracy=[score], train_loss=[0])
        for seed, score in enumerate(array)
    ]
    return ArmResult(group="", name=name, settings={}, runs=runs)
