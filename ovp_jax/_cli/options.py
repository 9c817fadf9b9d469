"""A command-line option for each setting of a run, with help that shows the chosen preset's values."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from ovp_jax._utils.terminal import escape_control_characters
from ovp_jax.config import Config

# Each section of the help starts at this field of `Config`, and ends where the next one starts.
SECTION_TITLES = {
    "data": "data",
    "model": "model",
    "method": "factorization",
    "init": "initialization",
    "epochs": "duration",
    "optimizer": "optimizer",
    "label_smoothing": "regularization",
    "precision": "numerics",
}


def find_help_options(arguments: Sequence[str], *names: str) -> dict[str, str]:
    """Returns the values of the options `names` if `arguments` include --help, or else an empty dict."""
    if not {"-h", "--help"} & set(arguments):
        return {}
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        parser.add_argument(f"--{name}", nargs="?")
    return {name: value for name, value in vars(parser.parse_known_args(arguments)[0]).items() if value}


def add_config_arguments(parser: argparse.ArgumentParser, values: Mapping[str, Any]) -> None:
    """Adds an option for each `Config` field. Only those given are parsed, as strings for `load_config`.

    Args:
      parser: the command's parser.
      values: the value of each setting to show in the help.
    """
    for name, field in Config.model_fields.items():
        if name in SECTION_TITLES:
            section = parser.add_argument_group(f"{SECTION_TITLES[name]} settings")
        types = {field.annotation, *get_args(field.annotation)}
        options: dict[str, Any] = {"metavar": "N" if int in types else "X" if float in types else None}
        if bool in types:
            options = {"action": argparse.BooleanOptionalAction}
        if name == "image_size":
            options["metavar"] = "N|HxW"
        if name == "stages":
            options["nargs"] = "+"
        help_text = format_help(field.description or "", values[name])
        section.add_argument(
            f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=help_text, **options
        )


def format_help(description: str, value: Any) -> str:
    """Returns an option's help, which ends with `value` in brackets unless that is None."""
    if isinstance(value, tuple):
        value = ",".join(value)
    text = description if value is None else f"{description} [{escape_control_characters(value)}]"
    return text.replace("%", "%%")  # argparse applies %-formatting
