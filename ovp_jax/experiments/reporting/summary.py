"""The summary table that ends the study command, and that `compare_scores` prints."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from ovp_jax._utils.terminal import format_table
from ovp_jax.experiments.results import ArmResult, get_best_trial
from ovp_jax.experiments.statistics import ALPHA, Comparison


class ArmSummary(NamedTuple):
    """An arm's scores, and their paired difference from a baseline's. An undefined statistic is NaN.

    Attributes:
      name: the arm's name.
      seed_count: the number of runs, including those that diverged.
      diverged_count: the number of runs that have no score.
      mean: the mean score.
      std: the sample standard deviation of the scores.
      hyperparameters: the values that a study's tuning selected.
      baseline: the name of the arm that it is compared with, or None if it is the baseline.
      difference: the mean of its score minus the baseline's, over the seeds that both finished.
      confidence_interval: the 95% confidence interval of `difference`, from Student's t distribution.
      p_value: the two-sided p-value of the paired t-test.
      adjusted_p_value: `p_value` after Holm's correction for all the comparisons.
      is_significant: whether `adjusted_p_value` < 0.05 and the higher-scoring arm never diverged. In a study,
        some arm must also be above chance level.
    """

    name: str
    seed_count: int
    diverged_count: int
    mean: float
    std: float
    hyperparameters: Mapping[str, float]
    baseline: str | None = None
    difference: float = math.nan
    confidence_interval: tuple[float, float] = (math.nan, math.nan)
    p_value: float = math.nan
    adjusted_p_value: float = math.nan
    is_significant: bool = False


def summarize_arms(
    arms: Sequence[ArmResult], comparisons: Sequence[Comparison], score_epochs: int
) -> Iterator[ArmSummary]:
    """Yields a summary for each comparison of each arm, or one for an arm that is only a baseline."""
    for arm in arms:
        scores = [run.compute_score(score_epochs) for run in arm.finished_runs]
        summary = ArmSummary(
            name=arm.name,
            seed_count=len(arm.runs),
            diverged_count=len(arm.runs) - len(scores),
            mean=fmean(scores) if scores else math.nan,
            std=stdev(scores) if len(scores) > 1 else math.nan,
            hyperparameters=get_best_trial(arm.trials).model_dump(exclude={"score"}) if arm.trials else {},
        )
        arm_comparisons = [comparison for comparison in comparisons if comparison.arm is arm]
        yield from [_add_comparison(summary, comparison) for comparison in arm_comparisons] or [summary]


def format_summary_table(summaries: Collection[ArmSummary], score_name: str = "score") -> str:
    """Returns one aligned row per summary, omitting empty columns."""
    # Two decimals suit percentages. Fractions and losses need more.
    decimals = 2 if any(abs(summary.mean) >= 10 for summary in summaries) else 4
    rows = [_format_row(summary, score_name, decimals) for summary in summaries]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return format_table([columns, *([row[name] for name in columns] for row in rows)])


def _add_comparison(summary: ArmSummary, comparison: Comparison) -> ArmSummary:
    _, mean, low, high, p_value = map(float, comparison.score)
    is_tested = not math.isnan(low)
    return summary._replace(
        baseline=comparison.baseline.name,
        difference=mean,
        confidence_interval=(low, high),
        p_value=p_value if is_tested else math.nan,
        adjusted_p_value=float(comparison.adjusted_p) if is_tested else math.nan,
        is_significant=comparison.is_significant,
    )


def _format_row(summary: ArmSummary, score_name: str, decimals: int) -> dict[str, str]:
    def format_values(template: str, *values: float) -> str:
        return "" if any(map(math.isnan, values)) else template.format(*values, decimals=decimals)

    return {
        "arm": summary.name,
        **{
            key: f"{summary.hyperparameters[key]:g}" if summary.hyperparameters else ""
            for key in ("lr", "weight_decay")
        },
        "seeds": str(summary.seed_count),
        "diverged": str(summary.diverged_count or ""),
        f"mean {score_name}": format_values("{:.{decimals}f}", summary.mean)
        + format_values(" ± {:.{decimals}f}", summary.std),
        "baseline": summary.baseline or "",
        "difference": format_values("{:+.{decimals}f}", summary.difference),
        "95% CI": format_values("{:+.{decimals}f} to {:+.{decimals}f}", *summary.confidence_interval),
        "adjusted p": format_values("{:.2g}", summary.adjusted_p_value),
        "significant": _describe_significance(summary),
    }


def _describe_significance(summary: ArmSummary) -> str:
    if summary.baseline is None:
        return ""
    if math.isnan(summary.p_value):
        return "not testable"
    if summary.is_significant:
        return "yes"
    return "inconclusive" if summary.adjusted_p_value < ALPHA else "no"
