"""Train a model. Repeating the command resumes the run."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import jax

from ovp_jax.command import Parser, run
from ovp_jax.config import PRESETS, Config
from ovp_jax.training import train


def main(arguments: Sequence[str]) -> None:
    parser = Parser("train", __doc__)
    parser.add_argument(
        "--config",
        metavar="NAME_OR_FILE",
        required=True,
        help=f"A TOML file, or a preset: {', '.join(PRESETS)}.",
    )
    parser.add_argument("--workdir", metavar="DIR", help="The run folder; by default one under runs/.")
    parser.add_argument(
        "--distributed", action="store_true", help="Join other hosts through jax.distributed."
    )
    settings = parser.add_argument_group(
        "settings", "Each replaces the config's. The paper's recipe is in brackets."
    )
    for name, field in Config.model_fields.items():
        kind: dict[str, Any] = {"nargs": "+"} if name == "stages" else {}
        if field.annotation is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        description = f"{field.description} [{field.default}]"
        settings.add_argument(
            f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=description, **kind
        )
    overrides = vars(parser.parse(arguments))
    if overrides.pop("distributed"):
        jax.distributed.initialize()
    try:
        train(**overrides)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("Repeat the command to resume after the last finished epoch.")
        raise


if __name__ == "__main__":
    run(main, sys.argv[1:])
