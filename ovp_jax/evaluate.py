"""Score a trained model on the test images of a data set."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovp_jax import plots
from ovp_jax.command import Parser, check_output, run
from ovp_jax.data import load_test_split
from ovp_jax.files import write_whole
from ovp_jax.serving import load_model
from ovp_jax.serving.scoring import model_labels, predictions
from ovp_jax.terminal import printable, table

MAX_PICTURED_CLASSES = 2000


def main(arguments: Sequence[str]) -> None:
    parser = Parser("evaluate", __doc__)
    parser.add_model()
    parser.add_argument(
        "--data", required=True, help="sample, a TFDS name, an image folder, a CSV or an .npz."
    )
    parser.add_argument(
        "--test-limit", type=int, metavar="N", help="The subset that training's --test-limit takes."
    )
    parser.add_argument(
        "--whole", action="store_true", help="Score all of a folder or CSV that names no splits."
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE.png", help="The confusion matrix; by default beside MODEL."
    )
    args = parser.parse(arguments)
    model = load_model(args.model)
    folder = args.model if args.model.is_dir() else args.model.parent
    output = args.output or (folder if os.access(folder, os.W_OK) else Path()) / "confusion.png"
    check_output(output, ".png", b"ovp_jax")
    preparation = model.spec.preparation
    split, class_names = load_test_split(
        args.data, preparation.side, whole=args.whole, channels=preparation.image_shape[-1]
    )
    split = split.subset(args.test_limit)
    labels, predicted = model_labels(model, split, class_names), predictions(model, split)

    classes = len(model.class_names)
    totals, correct = (
        np.bincount(labels, minlength=classes),
        np.bincount(labels[labels == predicted], minlength=classes),
    )
    rows = [
        (model.class_names[c], f"{totals[c]:,}", f"{100 * correct[c] / totals[c]:.2f}%")
        for c in np.flatnonzero(totals)
    ]
    print(table([("class", "images", "accuracy"), *rows]))
    right = correct.sum()
    print(f"\nTest accuracy: {100 * right / len(split):.2f}% ({right:,} of {len(split):,} images)")
    if classes <= MAX_PICTURED_CLASSES:
        counts = np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes)
        write_whole(output, plots.confusion(counts, model.class_names))
        print(printable(f"Confusion matrix: {output}"))


if __name__ == "__main__":
    run(main, sys.argv[1:])
