"""A study's figures, as PNG bytes."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ovp_jax._utils.fonts import escape_missing_glyphs
from ovp_jax._utils.plots import encode_png
from ovp_jax.experiments.results import ArmResult, Results
from ovp_jax.experiments.statistics import Comparison


def plot_curves(results: Results) -> bytes:
    """Plots one row per group: the mean over finished seeds, with a band of one standard deviation."""
    groups = results.get_groups()
    figure = Figure(figsize=(11, min(3.4 * len(groups), 400)), layout="constrained")
    rows = figure.subplots(len(groups), 2, squeeze=False)
    for (accuracy_axes, loss_axes), (group, arms) in zip(rows, groups.items(), strict=True):
        for index, arm in enumerate(arms):
            if arm.finished_runs:
                _plot_mean_curve(accuracy_axes, arm, "accuracy", index)
                _plot_mean_curve(loss_axes, arm, "train_loss", index)
        accuracy_axes.set_title(_escape_label(group), loc="left")
        for axes, label in [(accuracy_axes, "test accuracy (%)"), (loss_axes, "training loss")]:
            axes.set(xlabel="epoch", ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
        if loss_axes.lines:
            loss_axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return encode_png(figure)


def plot_differences(comparisons: list[Comparison]) -> bytes:
    """Plots each paired difference and its confidence interval, with a filled marker if significant."""
    has_multiple_groups = len({comparison.arm.group for comparison in comparisons}) > 1
    figure = Figure(figsize=(9, min(1.4 + 0.32 * len(comparisons), 400)), layout="constrained")
    axes, labels = figure.subplots(), []
    for row, comparison in enumerate(comparisons):
        arm, baseline, score, *_ = comparison
        axes.plot([score.low, score.high], [row, row], color="C0")
        axes.plot(
            score.mean, row, "o", color="C0", markerfacecolor="C0" if comparison.is_significant else "white"
        )
        group = f"{arm.group}:  " if has_multiple_groups else ""
        seeds = f" ({score.pairs} of {len(arm.runs)} seeds)" if score.pairs < len(arm.runs) else ""
        labels.append(_escape_label(f"{group}{arm.name}  vs  {baseline.name}{seeds}"))
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(
        ylim=(len(labels) - 0.4, -0.6),
        xlabel="test accuracy difference (points), with 95% confidence interval",
    )
    axes.set_title("filled: statistically significant after Holm's correction", loc="right", fontsize=9)
    axes.grid(axis="x", alpha=0.3)
    return encode_png(figure)


def _plot_mean_curve(axes: Axes, arm: ArmResult, key: str, index: int) -> None:
    values = np.array([getattr(run, key) for run in arm.finished_runs])
    mean, standard_deviation = values.mean(0), values.std(0, ddof=min(1, len(values) - 1))
    epochs, color = 1 + np.arange(len(mean)), f"C{index}"
    # The color cycle repeats after ten arms.
    line_style = "--" if arm.settings.get("method") == "none" else ["-", ":"][index // 10 % 2]
    axes.plot(
        epochs,
        mean,
        line_style,
        color=color,
        marker="." if len(mean) < 30 else "",
        label=_escape_label(arm.name),
    )
    axes.fill_between(
        epochs, mean - standard_deviation, mean + standard_deviation, color=color, alpha=0.15, linewidth=0
    )


def _escape_label(text: str) -> str:
    # The space keeps a legend from hiding a label that starts with an underscore.
    return " " + escape_missing_glyphs(text)[:120].replace("$", r"\$")
