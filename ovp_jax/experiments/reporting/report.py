"""Generates a study's report, CSV files and figures from its results file alone."""

import os
from collections.abc import Iterator
from pathlib import Path

from ovp_jax._utils.outputs import write_output
from ovp_jax._utils.tables import encode_csv, escape_markdown, format_markdown_table
from ovp_jax.errors import InputError
from ovp_jax.experiments.layout import STUDY_FILE
from ovp_jax.experiments.reporting import tables
from ovp_jax.experiments.reporting.comparison_text import format_comparison
from ovp_jax.experiments.reporting.summary import format_summary_table, summarize_arms
from ovp_jax.experiments.results import RESULTS_FILE, ArmResult, Results, get_best_trial, load_results
from ovp_jax.experiments.statistics import Comparison, compare_arms, is_group_at_chance, is_tuning_at_chance
from ovp_jax.experiments.tuning import find_best_edges

REPORT_FILE = "report.md"
LEGEND = """\
A run's score is its test accuracy {when}. Differences are paired by seed, and ± is the standard
deviation over seeds. "Statistically significant" means p < 0.05 in a two-sided t-test, after Holm's
correction for all comparisons in this report. The best epoch is selected on the test set, as in the paper,
so its accuracy is biased upward for every arm. Times are computed from the median epoch, excluding the
first, which includes compilation. Inference is one pass over the test set."""


def redraw(path: str | os.PathLike[str]) -> list[Comparison]:
    """Writes the report, CSV files and figures next to a study's results file.

    Args:
      path: a study directory, or its `results.json`.

    Returns:
      The comparisons in the report.

    Raises:
      InputError: if the study is unfinished, or its results file is missing or corrupt.
    """
    # Imported lazily, since Matplotlib adds half a second to startup.
    from ovp_jax.experiments.reporting import figures

    path = _find_results(Path(path))
    results = load_results(path)
    comparisons = compare_arms(results)
    files = {
        REPORT_FILE: ("\n\n".join(filter(None, _generate_paragraphs(results, comparisons))) + "\n").encode(),
        "runs.csv": _encode_rows(tables.build_run_rows(results)),
        "differences.csv": _encode_rows(tables.build_difference_rows(comparisons)),
        "curves.png": figures.plot_curves(results),
        "differences.png": figures.plot_differences(comparisons),
    }
    for name, content in files.items():
        write_output(path.with_name(name), content)
    return comparisons


def format_terminal_summary(results: Results) -> str:
    """Returns each group's name, warnings and summary table."""
    comparisons, lines = compare_arms(results), []
    for group, arms in results.get_groups().items():
        summaries = list(summarize_arms(arms, comparisons, results.score_epochs))
        warnings = _generate_warnings(arms, results.score_epochs)
        lines += ["", group, *warnings, format_summary_table(summaries, "accuracy")]
    return "\n".join(lines)


def _find_results(path: Path) -> Path:
    results_path = path / RESULTS_FILE if path.is_dir() else path
    if results_path.is_file():
        return results_path
    if (path / STUDY_FILE).exists():
        raise InputError(
            f"The study in {path} is unfinished, so it has no {RESULTS_FILE}. "
            "Repeat its command to resume it."
        )
    raise InputError(f"{path} is not a study directory or a study's {RESULTS_FILE}.")


def _generate_paragraphs(results: Results, comparisons: list[Comparison]) -> Iterator[str]:
    arms, score_epochs = results.arms, results.score_epochs
    common_settings = dict(
        item for item in arms[0].settings.items() if all(item in arm.settings.items() for arm in arms)
    )
    devices = " and ".join(sorted({run.device for arm in arms for run in arm.runs}))
    seeds = ", ".join(str(run.seed) for run in arms[0].runs)
    yield f"# {escape_markdown(results.title)}"
    yield escape_markdown(
        f"The paper's recipe, with {tables.format_settings(common_settings) or 'no change'}."
    )
    yield escape_markdown(f"Seeds: {seeds}. Device: {devices}; {results.software}.")
    yield LEGEND.format(
        when=f"over the last {score_epochs} epochs" if score_epochs > 1 else "after the last epoch"
    )
    if comparisons:
        yield "![Paired differences](differences.png)"
    for group, group_arms in results.get_groups().items():
        group_comparisons = [comparison for comparison in comparisons if comparison.arm.group == group]
        yield f"## {escape_markdown(group)}"
        yield "\n".join(
            f"- {escape_markdown(format_comparison(comparison))}" for comparison in group_comparisons
        )
        yield format_markdown_table(tables.build_arm_table(results, group_arms, common_settings))
        yield format_markdown_table(tables.build_difference_table(group_comparisons))
        yield format_markdown_table(tables.build_tuning_table(group_arms))
        yield escape_markdown(" ".join(_generate_warnings(group_arms, score_epochs)))
    yield "## Curves"
    yield "![Curves, with bands of one standard deviation](curves.png)"


def _generate_warnings(arms: list[ArmResult], score_epochs: int) -> Iterator[str]:
    if is_group_at_chance(arms, score_epochs):
        levels = {f"{arm.test_chance.accuracy:.2f}%": None for arm in arms if arm.test_chance}
        yield (
            "Nothing was learned: no arm is significantly more accurate than always predicting the most "
            f"frequent class ({', '.join(levels)}). Check the labels, or use more epochs or more test images."
        )
    tuned_arms = [arm for arm in arms if arm.trials]
    if not tuned_arms:
        yield "No arm was tuned, so another learning rate or weight decay might give the same difference."
    for arm in tuned_arms:
        if get_best_trial(arm.trials).score is None:
            yield f"Every trial of {arm.name} diverged, so the first was selected."
            continue
        if is_tuning_at_chance(arm.trials, arm.validation_chance):
            yield f"No trial of {arm.name} is significantly above chance level, so the choice is arbitrary."
            continue
        for key, _ in find_best_edges(arm.trials, arm.validation_chance):
            yield f"The {key} of {arm.name} is at the edge of the grid, so a wider grid might do better."


def _encode_rows(rows: list[tables.Row]) -> bytes:
    return encode_csv([*map(list, rows[:1]), *(list(row.values()) for row in rows)])
