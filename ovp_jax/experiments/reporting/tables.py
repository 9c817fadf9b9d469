"""A study's tables, as rows of text for its report and of values for its CSV files."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ovp_jax.experiments.reporting.paper import get_reported_accuracy
from ovp_jax.experiments.results import ArmResult, Results, get_best_trial
from ovp_jax.experiments.statistics import Comparison, Difference, is_tuning_at_chance

Row = dict[str, Any]


def build_arm_table(results: Results, arms: list[ArmResult], common_settings: Collection[str]) -> list[Row]:
    """Returns one row per arm. The Settings column omits `common_settings`."""

    def compute_scores(arm: ArmResult) -> list[float]:
        return [run.compute_score(results.score_epochs) for run in arm.finished_runs]

    target = results.target or np.floor(np.mean(next(filter(None, map(compute_scores, arms)), [100])))
    return [
        {
            "Arm": arm.name,
            "Settings": format_settings(
                {key: value for key, value in arm.settings.items() if key not in common_settings}
            ),
            "Tuned": "yes" if arm.trials else "no",
            "Finished": f"{len(arm.finished_runs)} of {len(arm.runs)}",
            "Score": _format_mean_and_std(compute_scores(arm)) if results.score_epochs > 1 else "",
            "Final": _format_mean_and_std([run.accuracy[-1] for run in arm.finished_runs]),
            "Best": _format_mean_and_std([max(run.accuracy) for run in arm.finished_runs]),
            "Paper's best": get_reported_accuracy(arm),
            f"Epochs to {target:g}%": _format_epochs_to_target(target, arm),
            "Training, s": _format_median([run.train_seconds for run in arm.finished_runs], decimals=1),
            "Inference, s": _format_median([run.test_seconds for run in arm.finished_runs], decimals=3),
        }
        for arm in arms
    ]


def build_difference_table(comparisons: list[Comparison]) -> list[Row]:
    return [
        {
            "Arm": arm.name,
            "Baseline": baseline.name,
            "Seeds": f"{score.pairs} of {len(arm.runs)}",
            "Score (95% confidence interval)": _format_difference(score),
            "Corrected p": f"{p:.2g}",
            "Best (95% confidence interval)": _format_difference(best),
        }
        for arm, baseline, score, best, p, _ in comparisons
    ]


def build_tuning_table(arms: list[ArmResult]) -> list[Row]:
    return [
        {
            "Tuned arm": arm.name,
            "Learning rate": f"{trial.lr:g}",
            "Weight decay": f"{trial.weight_decay:g}",
            "Validation score": "diverged" if trial.score is None else f"{trial.score:.2f}",
            "Selected": _describe_choice(arm) if trial is get_best_trial(arm.trials) else "",
        }
        for arm in arms
        for trial in arm.trials
    ]


def build_run_rows(results: Results) -> list[Row]:
    return [
        {"group": arm.group, "arm": arm.name, "tuned": bool(arm.trials), "seed": run.seed}
        | {
            "score": _round_for_csv(run.compute_score(results.score_epochs)),
            "final": None if run.diverged_in else run.accuracy[-1],
            "best": None if run.diverged_in else max(run.accuracy),
        }
        | run.model_dump(include={"train_seconds", "test_seconds", "diverged_in", "folder"})
        for arm in results.arms
        for run in arm.runs
    ]


def build_difference_rows(comparisons: list[Comparison]) -> list[Row]:
    return [
        {"group": comparison.arm.group, "arm": comparison.arm.name, "baseline": comparison.baseline.name}
        | {key: _round_for_csv(value) for key, value in comparison.score._asdict().items()}
        | {"corrected_p": _round_for_csv(comparison.adjusted_p), "clear": comparison.is_significant}
        for comparison in comparisons
    ]


def format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in settings.items())


def _describe_choice(arm: ArmResult) -> str:
    best_score = get_best_trial(arm.trials).score
    if best_score is None or is_tuning_at_chance(arm.trials, arm.validation_chance):
        return "arbitrary"
    tie_count = sum(trial.score == best_score for trial in arm.trials)
    return "yes" if tie_count == 1 else f"first of {tie_count} tied"


def _format_epochs_to_target(target: float, arm: ArmResult) -> str:
    reached_masks = [np.array(run.accuracy) >= target for run in arm.finished_runs]
    epochs = [1 + np.argmax(mask) for mask in reached_masks if mask.any()]
    count_text = "" if len(epochs) == len(arm.runs) else f" ({len(epochs)} of {len(arm.runs)} seeds)"
    return f"{np.mean(epochs):.1f}{count_text}" if epochs else "never"


def _format_difference(difference: Difference) -> str:
    interval = "" if np.isnan(difference.low) else f" ({difference.low:+.2f} to {difference.high:+.2f})"
    return f"{difference.mean:+.2f}{interval}" if difference.pairs else "-"


def _format_mean_and_std(values: Sequence[float]) -> str:
    std_text = f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
    return f"{np.mean(values):.2f}{std_text}" if values else "-"


def _format_median(values: Sequence[float], decimals: int) -> str:
    return f"{np.median(values):,.{decimals}f}" if values else "-"


def _round_for_csv(value: float) -> float | None:
    if isinstance(value, int):
        return value
    return None if np.isnan(value) else float(f"{value:.6g}")
