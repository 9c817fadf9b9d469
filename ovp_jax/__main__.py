"""The entry point of `ovp COMMAND` and of `python -m ovp_jax.COMMAND`."""

import importlib
import sys
from collections.abc import Sequence

from ovp_jax._cli.signals import install_exit_handlers
from ovp_jax.errors import InputError, format_suggestion

COMMANDS = {
    "train": "Train a classifier, and save it with its factors collapsed.",
    "study": "Compare methods or settings on paired seeds, with confidence intervals.",
    "evaluate": "Report a trained model's accuracy and confusion matrix on a dataset.",
    "predict": "Classify image files with a trained model.",
    "export": "Convert a trained model for another runtime, such as ONNX.",
}
HELP = """\
usage: ovp [--version] COMMAND ...

Train convolution kernels as products of factors (over-parameterization), then
collapse them into the plain network.

commands:
{commands}

Start with `ovp train --config quickstart`. Each command has its own --help."""


def dispatch_command(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(HELP.format(commands="\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())))
    elif arguments[0] == "--version":
        from importlib.metadata import version

        print(f"ovp {version('ovp-jax')}")
    elif arguments[0] in COMMANDS:
        importlib.import_module(f"ovp_jax._cli.{arguments[0]}").main(arguments[1:])
    else:
        raise InputError(f"Unknown command {arguments[0]!r}. {format_suggestion(arguments[0], COMMANDS)}")


def launch_command(*command: str) -> None:
    """Runs `command`, followed by the process's arguments, and exits.

    The command is imported here, because its imports take seconds and must be interruptible.
    """
    install_exit_handlers()
    from ovp_jax._cli.command import run_command

    arguments = [*command, *sys.argv[1:]]
    if arguments and arguments[0] in COMMANDS:
        importlib.import_module(f"ovp_jax._cli.{arguments[0]}")  # while the exit handlers are installed
    run_command(dispatch_command, arguments)
    sys.exit(0)


def main() -> None:
    launch_command()


if __name__ == "__main__":
    main()
