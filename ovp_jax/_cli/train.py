"""Train a classifier, and save it with its factors collapsed. Repeating the command resumes the run."""

from collections.abc import Sequence

from ovp_jax._cli.command import Parser
from ovp_jax._cli.options import add_config_arguments, find_help_options
from ovp_jax.config import PRESETS, Config, load_config
from ovp_jax.training import train
from ovp_jax.training.callbacks.loggers import LOGGERS
from ovp_jax.training.distributed import initialize_distributed


def main(arguments: Sequence[str]) -> None:
    parser = _build_parser(**find_help_options(arguments, "config", "optimizer"))
    overrides = vars(parser.parse_arguments(arguments))
    if overrides.pop("distributed"):
        initialize_distributed()
    try:
        train(**overrides)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("Repeat the command to resume after the last finished epoch.")
        raise


def _build_parser(config: str | None = None, **overrides: str) -> Parser:
    """Returns the parser, whose help shows the settings of the preset or file `config`, with `overrides`."""
    origin = (
        "the values of --config" if config else "the defaults; add --config NAME for that preset's values"
    )
    parser = Parser("train", f"{__doc__} Each setting overrides the config's. Brackets show {origin}.")
    parser.usage = "%(prog)s --config NAME_OR_FILE [options] [settings]"
    parser.add_argument(
        "--config",
        metavar="NAME_OR_FILE",
        required=True,
        help=f"A TOML file, or a preset: {', '.join(PRESETS)}.",
    )
    parser.add_argument("--workdir", metavar="DIR", help="The run directory; by default one under runs/.")
    parser.add_argument(
        "--logger", metavar="NAME", help=f"Also write the metrics for this tracker: {', '.join(LOGGERS)}."
    )
    parser.add_argument(
        "--save-interval",
        type=float,
        metavar="SECONDS",
        help="The minimum time between checkpoints; by default 60, or longer if saving is slow.",
    )
    parser.add_argument(
        "--distributed", action="store_true", help="Join other hosts through jax.distributed."
    )
    add_config_arguments(parser, dict(load_config(config or Config.model_construct(), **overrides)))
    return parser
