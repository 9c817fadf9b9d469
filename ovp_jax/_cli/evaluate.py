"""Evaluate a trained model on the test split of a dataset."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovp_jax._cli.command import Parser
from ovp_jax._cli.data_loading import load_model_splits
from ovp_jax._cli.model_loading import load_classifier
from ovp_jax._utils import plots
from ovp_jax._utils.metrics import ClassificationMetrics
from ovp_jax._utils.outputs import check_output, write_output
from ovp_jax._utils.terminal import escape_control_characters, format_table
from ovp_jax.serving.evaluation import predict_labels

MAX_PLOTTED_CLASSES = 2000


def main(arguments: Sequence[str]) -> None:
    parser = Parser("evaluate", __doc__)
    parser.add_model_arguments(accepts_onnx=True)
    parser.add_argument(
        "--data", required=True, help="sample, a TFDS name, an image directory, a CSV or an .npz."
    )
    parser.add_argument(
        "--test-limit", type=int, metavar="N", help="Evaluate on the same subset as training's --test-limit."
    )
    parser.add_argument(
        "--whole",
        action="store_true",
        help="Include images that the model trained on, and all of a directory or CSV that names no splits.",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE.png", help="The confusion matrix; by default beside MODEL."
    )
    parser.add_force_argument()
    args = parser.parse_arguments(arguments)
    if args.output:
        check_output(args.output, ".png", args.force)
    model = load_classifier(args.path, args.model)
    directory = args.path if args.path.is_dir() else args.path.parent
    output = args.output or (directory if os.access(directory, os.W_OK) else Path()) / "confusion.png"
    split = load_model_splits(model, args.data, args.test_limit, test_only=True, whole=args.whole)["test"]
    labels, predicted, class_count = split.labels, predict_labels(model, split), len(model.class_names)
    _print_metrics(ClassificationMetrics.from_predictions(labels, predicted, class_count), model.class_names)
    if class_count <= MAX_PLOTTED_CLASSES:
        counts = np.bincount(labels * class_count + predicted, minlength=class_count**2).reshape(
            class_count, class_count
        )
        write_output(output, plots.plot_confusion_matrix(counts, model.class_names), force=args.force)
        print(escape_control_characters(f"Confusion matrix: {output}"))


def _print_metrics(metrics: ClassificationMetrics, class_names: Sequence[str]) -> None:
    columns = metrics.recall, metrics.precision, metrics.f1
    rows = [
        (class_names[label], f"{count:,}", *(f"{scores[label]:.2f}%" for scores in columns))
        for label, count in enumerate(metrics.image_counts)
        if count
    ]
    print(format_table([("class", "images", "recall", "precision", "F1"), *rows]))
    correct_count, image_count = metrics.correct_counts.sum(), metrics.image_counts.sum()
    print(f"\nTest accuracy: {metrics.accuracy:.2f}% ({correct_count:,} of {image_count:,} images)")
    recall, precision, f1 = map(metrics.compute_macro_average, columns)
    print(f"Balanced accuracy: {recall:.2f}% (the mean recall of the classes)")
    print(f"Mean precision: {precision:.2f}%")
    print(f"Mean F1: {f1:.2f}%")
