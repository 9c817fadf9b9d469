"""The export command's `--precision int8`: its options, and its comparison with the float32 export."""

import argparse
import logging
from typing import TYPE_CHECKING

from ovp_jax._cli.command import Parser
from ovp_jax._cli.data_loading import load_model_splits
from ovp_jax._utils.metrics import ClassificationMetrics
from ovp_jax._utils.outputs import write_output
from ovp_jax._utils.terminal import escape_control_characters, format_table
from ovp_jax.data import Split
from ovp_jax.errors import InputError
from ovp_jax.serving import Model
from ovp_jax.serving.evaluation import predict_labels
from ovp_jax.serving.exporting import convert_errors, serialize_model

if TYPE_CHECKING:
    from ovp_jax.serving.quantization import QuantizedModel

DEFAULT_MAX_NOISE = 0.5  # percent; the expected loss of accuracy, in points, is about half of the noise
MAX_EXPECTED_LOSS = 1.5  # points of accuracy

logger = logging.getLogger(__name__)


def add_int8_arguments(parser: Parser) -> None:
    group = parser.add_argument_group("quantization")
    group.add_argument(
        "--precision", choices=["float32", "int8"], default="float32", help="int8 needs ONNX and --data."
    )
    group.add_argument(
        "--data", help="Calibrate on this dataset's training split, and evaluate on its test split."
    )
    group.add_argument("--test-limit", type=int, metavar="N", help="Evaluate on at most N test images.")
    group.add_argument(
        "--max-noise",
        type=float,
        metavar="PERCENT",
        help="Keep sensitive layers in float32 until the logits' mean squared error is at most this share of "
        f"their variance; by default {DEFAULT_MAX_NOISE:g}. With inf, every layer is quantized.",
    )


def check_int8_arguments(args: argparse.Namespace, format: str) -> None:
    """Raises InputError if the options of `add_int8_arguments` conflict with each other or with `format`."""
    if args.precision != "int8":
        for name in ("data", "test_limit", "max_noise"):
            if getattr(args, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} applies only with --precision int8.")
    elif format != "onnx":
        raise InputError(f"--precision int8 needs --format onnx, but the format is {format}.")
    elif args.data is None:
        raise InputError("--precision int8 needs --data, for calibration on its training images.")
    elif args.max_noise is not None and not args.max_noise > 0:
        raise InputError(f"--max-noise must be positive, got {args.max_noise:g}.")


def export_int8(model: Model, args: argparse.Namespace) -> None:
    """Writes the quantized model to `args.output`, and prints its size, latency and test accuracy."""
    from ovp_jax.serving.quantization import quantize_model  # its imports take a second

    splits = load_model_splits(model, args.data, args.test_limit, test_only=False)
    float_content, _ = serialize_model(model, "onnx")
    print("Calibrating on training images, and measuring the noise of the logits.", flush=True)
    with convert_errors("quantize the model"):
        quantized = quantize_model(
            float_content, splits["train"], (args.max_noise or DEFAULT_MAX_NOISE) / 100
        )
    write_output(args.output, quantized.content, force=args.force)
    print(escape_control_characters(f"Wrote {args.output} (onnx, int8). {_describe_layers(quantized)}\n"))
    _print_comparison(float_content, quantized.content, splits["test"])


def _describe_layers(quantized: "QuantizedModel") -> str:
    layers, float_layers = quantized.layers, quantized.float_layers
    noise_text = f"The noise of its logits is {quantized.noise:.2%} of their variance."
    if not float_layers:
        return f"{noise_text}\nAll {len(layers)} layers are quantized."
    share = sum(layer.weights.size for layer in float_layers) / sum(layer.weights.size for layer in layers)
    return (
        f"{noise_text}\nKept {len(float_layers)} of {len(layers)} layers, with {share:.1%} of the weights, "
        f"in float32 because they are sensitive: {', '.join(layer.node.name for layer in float_layers)}."
    )


def _print_comparison(float_content: bytes, int8_content: bytes, test: Split) -> None:
    from ovp_jax.serving.latency import measure_latencies
    from ovp_jax.serving.onnx_model import OnnxModel

    contents = {"float32": float_content, "int8": int8_content}
    latencies = measure_latencies(list(contents.values()), test.subset(1).images)
    rows, accuracies = [["", "size", "latency", "test accuracy", "balanced accuracy"]], []
    for (precision, content), latency in zip(contents.items(), latencies, strict=True):
        model = OnnxModel(content)
        metrics = ClassificationMetrics.from_predictions(
            test.labels, predict_labels(model, test), len(model.class_names)
        )
        accuracies.append(metrics.accuracy)
        scores = (f"{score:.2f}%" for score in (metrics.accuracy, metrics.balanced_accuracy))
        rows.append([precision, f"{len(content) / 1e6:,.2f} MB", f"{1000 * latency:.2f} ms", *scores])
    print(format_table(rows))
    print(f"\nAccuracy is on {len(test):,} test images. Latency is the CPU time for one image on one thread.")
    if (loss := accuracies[0] - accuracies[1]) > MAX_EXPECTED_LOSS:
        logger.warning(
            "INT8 loses %.2f points of test accuracy. A lower --max-noise keeps more layers in float32.", loss
        )
