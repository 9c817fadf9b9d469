"""Classify images."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ovp_jax._cli.command import Parser
from ovp_jax._cli.model_loading import load_classifier
from ovp_jax._utils.outputs import check_output, write_output
from ovp_jax._utils.tables import encode_csv
from ovp_jax._utils.terminal import escape_control_characters, format_table
from ovp_jax.data import find_images
from ovp_jax.data.batches import read_model_inputs
from ovp_jax.errors import InputError
from ovp_jax.serving.classifier import Classifier

Row = tuple[str, str, str]
HEADER = ("path", "label", "probability")


def main(arguments: Sequence[str]) -> None:
    parser = Parser("predict", __doc__)
    parser.add_model_arguments(accepts_onnx=True)
    parser.add_argument(
        "images",
        nargs="+",
        metavar="IMAGE_OR_DIRECTORY",
        help="Image files, or directories to search recursively.",
    )
    parser.add_argument(
        "--top-k", type=int, default=1, metavar="K", help="Report each image's K most probable classes."
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE.csv", help="Write a CSV instead of printing a table."
    )
    parser.add_force_argument()
    args = parser.parse_arguments(arguments)
    if args.top_k < 1:
        parser.error(f"--top-k must be at least 1, got {args.top_k}")
    if args.output:
        check_output(args.output, ".csv", args.force)
    rows, read_error = _classify_files(
        load_classifier(args.path, args.model), find_images(args.images), args.top_k
    )
    if read_error and not rows:
        raise read_error
    if args.output:
        write_output(args.output, encode_csv([HEADER, *rows]), force=args.force, is_partial=bool(read_error))
        print(escape_control_characters(f"Wrote {args.output}: {len({path for path, *_ in rows}):,} images."))
    else:
        print(format_table([HEADER, *rows]))
    if read_error:
        raise read_error


def _classify_files(
    model: Classifier, paths: Sequence[Path], top_k: int
) -> tuple[list[Row], InputError | None]:
    """Returns the rows of the readable files, and an error that lists the unreadable ones, if any."""
    rows, batch, read_error = list[Row](), [], None
    try:
        for named_image in read_model_inputs(paths, model.image_shape, resize=model.resizing):
            batch.append(named_image)
            if len(batch) == model.batch_size:
                rows.extend(_classify_batch(model, batch, top_k))
                batch.clear()
    except InputError as error:
        read_error = error
    if batch:
        rows.extend(_classify_batch(model, batch, top_k))
    return rows, read_error


def _classify_batch(model: Classifier, batch: list[tuple[np.ndarray, str]], top_k: int) -> Iterator[Row]:
    logits = model(np.stack([image for image, _ in batch]))
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    for (_, path), probabilities in zip(
        batch, exponentials / exponentials.sum(axis=1, keepdims=True), strict=True
    ):
        for label in np.argsort(-probabilities, kind="stable")[:top_k]:
            yield path, model.class_names[label], f"{probabilities[label]:.6f}"
