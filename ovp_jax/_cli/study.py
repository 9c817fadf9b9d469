"""Compare arms on paired seeds, and test whether each difference is statistically significant."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from ovp_jax._cli.command import Parser
from ovp_jax._cli.options import add_config_arguments, find_help_options, format_help
from ovp_jax._utils.terminal import escape_control_characters
from ovp_jax.experiments import redraw, run_study
from ovp_jax.experiments.plan import PLANS, Plan, load_plan, load_shared_config

PLAN_OPTIONS = {
    "recipe": ("NAME_OR_FILE", "A config of the train command to start from."),
    "seeds": ("N", "Number of seeds per arm, starting at --seed."),
    "score_epochs": ("N", "Compare the mean accuracy of the last N epochs."),
    "target": ("PERCENT", "Report the epochs needed to reach this accuracy."),
}


def main(arguments: Sequence[str]) -> None:
    parser = _build_parser(**find_help_options(arguments, "config", "recipe", "optimizer"))
    options = vars(parser.parse_arguments(arguments))
    if "redraw" in options:
        if len(options) > 1:
            parser.error("--redraw takes no other option")
        for directory in options["redraw"]:
            redraw(directory)
            print(escape_control_characters(f"Regenerated the report in {directory}"))
        return
    try:
        run_study(**options)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("Repeat the command to resume; finished runs and epochs are kept.")
        raise


def _build_parser(config: str | None = None, optimizer: str | None = None, **plan_overrides: Any) -> Parser:
    """Returns the parser, whose help shows the values of the plan `config` and of its recipe."""
    plan = load_plan(config, **plan_overrides) if config else Plan.model_construct(arms={}, **plan_overrides)
    origin = "the values of --config" if config else "the defaults; add --config NAME for that plan's values"
    parser = Parser("study", f"{__doc__} Each setting applies to every arm. Brackets show {origin}.")
    parser.usage = (
        "%(prog)s --config NAME_OR_FILE [options] [settings]\n       %(prog)s --redraw DIR [DIR ...]"
    )
    parser.argument_default = argparse.SUPPRESS
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument(
        "--config", metavar="NAME_OR_FILE", help=f"A plan in TOML, or a preset: {', '.join(PLANS)}."
    )
    mode.add_argument("--redraw", nargs="+", metavar="DIR", help="Regenerate finished studies' reports.")
    parser.add_argument("--workdir", metavar="DIR", help="The study directory; by default one under runs/.")
    parser.add_argument(
        "--shard", type=_parse_shard, metavar="I/N", help="Run shard I (zero-based) of N, for a job array."
    )
    parser.add_argument(
        "--runs-per-program", type=int, metavar="N", help="Train up to N runs together on each device. [1]"
    )
    section = parser.add_argument_group("plan settings")
    for name, (metavar, description) in PLAN_OPTIONS.items():
        help_text = format_help(description, getattr(plan, name))
        section.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=help_text)
    values = dict(load_shared_config(plan, {"optimizer": optimizer} if optimizer else {}))
    for part, part_settings in [("group", plan.groups), ("arm", list(plan.arms.values()))]:
        values |= {name: f"set per {part}" for settings in part_settings for name in settings}
    add_config_arguments(parser, values)
    return parser


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1, as in 0/4")
    return int(match[1]), int(match[2])
