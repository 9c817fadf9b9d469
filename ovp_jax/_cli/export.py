"""Write a trained model as ONNX or StableHLO, checked against the original, or as a timm checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from ovp_jax._cli.command import Parser
from ovp_jax._cli.int8_export import add_int8_arguments, check_int8_arguments, export_int8
from ovp_jax._cli.timm_export import export_timm_checkpoint
from ovp_jax._utils.outputs import check_output, write_output
from ovp_jax._utils.terminal import escape_control_characters
from ovp_jax.errors import InputError
from ovp_jax.serving import load_model
from ovp_jax.serving.exporting import FORMATS, check_format, serialize_model

# The suffixes of other model formats, which an export may not have even with --format.
OTHER_FORMATS = ("tflite", "pt", "pth", "pb", "h5", "keras", "safetensors", "mlmodel", "engine", "trt", "npz")


def main(arguments: Sequence[str]) -> None:
    parser = Parser("export", __doc__)
    parser.add_model_arguments()
    parser.add_argument(
        "--format", help="onnx, stablehlo, or timm for a directory; by default the suffix of FILE."
    )
    parser.add_argument("--output", type=Path, metavar="FILE", required=True)
    parser.add_force_argument()
    add_int8_arguments(parser)
    args = parser.parse_arguments(arguments)
    format = _select_format(args.format, args.output)
    check_int8_arguments(args, format)
    if format == "timm":
        export_timm_checkpoint(args.path, args.model, args.output, args.force)
        return
    check_output(args.output, args.output.suffix, args.force)
    model = load_model(args.path, args.model)
    if args.precision == "int8":
        export_int8(model, args)
        return
    content, difference = serialize_model(model, format)
    write_output(args.output, content, force=args.force)
    size = f"{len(content) / 1e6:,.1f} MB"
    print(
        escape_control_characters(
            f"Wrote {args.output} ({format}, {size}). Its logits match to {difference:.1e}."
        )
    )


def _select_format(requested_format: str | None, output: Path) -> str:
    """Returns the format to write, which the suffix of `output` must not contradict."""
    suffix = output.suffix.lower().removeprefix(".")
    if not requested_format:
        if suffix and suffix not in FORMATS:
            raise InputError(f"Cannot export .{suffix} files. --output must end in .onnx or .stablehlo.")
        return suffix or "onnx"
    check_format(requested_format, (*FORMATS, "timm"))
    if requested_format != "timm" and suffix != requested_format and suffix in (*FORMATS, *OTHER_FORMATS):
        raise InputError(f"--format is {requested_format}, but --output ends in {output.suffix}.")
    return requested_format
