"""Plots the differences of the committed `auto` studies in one figure, docs/results/auto.png."""

from pathlib import Path

from ovp_jax.experiments.reporting.figures import plot_differences
from ovp_jax.experiments.results import RESULTS_FILE, Results, load_results
from ovp_jax.experiments.statistics import compare_arms

RESULTS_DIRECTORY = Path(__file__).parents[1] / "docs/results"
LABELS_BY_STUDY = {
    "auto": "VGG11, SGD",
    "auto-muon": "VGG11, Muon",
    "auto-depthwise": "MobileNetV1, SGD",
    "auto-resnet9": "ResNet9, SGD",
    "auto-resnet18": "ResNet18, SGD",
}


def write_figure() -> None:
    arms = [
        arm.model_copy(update={"group": label})
        for study, label in LABELS_BY_STUDY.items()
        for arm in load_results(RESULTS_DIRECTORY / "studies" / study / RESULTS_FILE).arms
    ]
    comparisons = compare_arms(Results(title="", score_epochs=1, arms=arms))
    (RESULTS_DIRECTORY / "auto.png").write_bytes(plot_differences(comparisons))


if __name__ == "__main__":
    write_figure()
