"""Plots of training and evaluation results, as PNG bytes."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from ovp_jax._utils.fonts import escape_missing_glyphs, find_font_families

MAX_LABEL_LENGTH = 30


def plot_curves(history: list[dict[str, Any]]) -> bytes:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    epochs = [metrics["epoch"] for metrics in history]
    for axes, key, label, style in [
        (loss_axes, "train_loss", "train", "C2.-"),
        (loss_axes, "validation_loss", "validation", "C1.-"),
        (accuracy_axes, "test_accuracy", "test", "C0.-"),
        (accuracy_axes, "test_balanced_accuracy", "test, balanced", "C0.--"),
        (accuracy_axes, "validation_accuracy", "validation", "C1.-"),
        (accuracy_axes, "validation_balanced_accuracy", "validation, balanced", "C1.--"),
    ]:
        if key in history[-1]:  # the epochs that release 0.3.1 trained have fewer metrics
            axes.plot(epochs, np.array([metrics.get(key) for metrics in history], float), style, label=label)
    for axes, label in [(loss_axes, "loss"), (accuracy_axes, "accuracy (%)")]:
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return encode_png(figure)


def plot_layers(history: list[dict[str, Any]]) -> bytes:
    """Plots each layer's effective learning rate and largest condition number, colored by layer order."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    learning_rate_axes, condition_axes = figure.subplots(1, 2)
    names, epochs = sorted(history[0]["layers"]), [metrics["epoch"] for metrics in history]
    for index, name in enumerate(names):
        layer_history = [metrics["layers"][name] for metrics in history]
        style = {"marker": ".", "color": colormaps["viridis"](0.9 * index / max(1, len(names) - 1))}
        learning_rate_axes.plot(
            epochs, [layer_metrics["effective_lr"] for layer_metrics in layer_history], label=name, **style
        )
        condition_axes.plot(
            epochs,
            [max(layer_metrics["conditions"].values(), default=np.nan) for layer_metrics in layer_history],
            **style,
        )
    # The minimum condition number, and the only line on these axes for a plain run.
    condition_axes.axhline(1, color="grey", linewidth=1)
    for axes, label in [
        (learning_rate_axes, "effective learning rate"),
        (condition_axes, "maximum condition number of a factor"),
    ]:
        axes.set(xlabel="epoch", ylabel=label, yscale="log", xlim=learning_rate_axes.get_xlim())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize=7, ncols=-(-len(names) // 27))
    return encode_png(figure)


def plot_confusion_matrix(counts: np.ndarray, class_names: Sequence[str]) -> bytes:
    """Plots `counts` with one row per true class, colored by the percentage of that row."""
    side_inches = min(4 + len(counts) / 4, 18)
    figure = Figure(figsize=(side_inches + 1, side_inches), layout="constrained")
    axes = figure.subplots()
    percentages = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    figure.colorbar(
        axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100), label="% of the true class", shrink=0.7
    )
    axes.set(xlabel="predicted", ylabel="true")
    if len(counts) <= 100:
        names = _format_class_labels(class_names)
        axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    if len(counts) <= 25:
        for row, column in np.argwhere(counts):
            color = "white" if percentages[row, column] > 50 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=7, color=color)
    return encode_png(figure)


def _format_class_labels(class_names: Sequence[str]) -> list[str]:
    """Returns distinct tick labels: shortened names, prefixed with the class index if any two are equal."""
    labels = [escape_missing_glyphs(name)[:MAX_LABEL_LENGTH] for name in class_names]
    if len(set(labels)) < len(labels):
        return [f"{index}: {label}" for index, label in enumerate(labels)]
    return labels


def encode_png(figure: Figure) -> bytes:
    for text in figure.findobj(Text):
        text.set_fontfamily(find_font_families(text.get_text()))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120, metadata={"Software": "ovp_jax"})
    return buffer.getvalue()
