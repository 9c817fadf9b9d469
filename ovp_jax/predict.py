"""Classify pictures."""

import csv
import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ovp_jax.command import Parser, check_output, run
from ovp_jax.data import find_images, read_batch
from ovp_jax.files import write_whole
from ovp_jax.serving import Model, load_model
from ovp_jax.terminal import printable, table

CHUNK = 1024  # files decoded at a time


def main(arguments: Sequence[str]) -> None:
    parser = Parser("predict", __doc__)
    parser.add_model()
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument(
        "--top-k", type=int, default=1, metavar="K", help="Give each picture's K likeliest classes."
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE.csv", help="Write a CSV instead of printing a table."
    )
    args = parser.parse(arguments)
    if args.top_k < 1:
        parser.error("--top-k must be 1 or more")
    if args.output:
        check_output(args.output, ".csv")
    paths = find_images(args.images)
    rows = [("path", "label", "probability"), *classify(load_model(args.model), paths, args.top_k)]
    if args.output:
        write_whole(args.output, _csv(rows))
        print(printable(f"Wrote {args.output}: {len(paths):,} images."))
    else:
        print(table(rows))


def classify(model: Model, paths: Sequence[Path], top_k: int) -> Iterator[tuple[str, str, str]]:
    preparation = model.spec.preparation
    for start in range(0, len(paths), CHUNK):
        chunk = paths[start : start + CHUNK]
        logits = model(read_batch(chunk, preparation.image_shape, resize=preparation.side is not None))
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        for path, probabilities in zip(chunk, odds / odds.sum(axis=1, keepdims=True), strict=True):
            for label in np.argsort(-probabilities, kind="stable")[:top_k]:
                yield str(path), model.class_names[label], f"{probabilities[label]:.6f}"


def _csv(rows: Sequence[Sequence[str]]) -> bytes:
    text = io.StringIO()
    # A spreadsheet would run a cell that starts like a formula.
    csv.writer(text).writerows(
        [f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell for cell in row] for row in rows
    )
    return text.getvalue().encode(errors="backslashreplace")


if __name__ == "__main__":
    run(main, sys.argv[1:])
