"""Argument parsing, logging setup and exit handling shared by the commands."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ovp_jax._cli.signals import SignalInterrupt, raise_on_signals
from ovp_jax._utils.terminal import escape_control_characters
from ovp_jax.errors import DivergedError, InputError, format_suggestion

MainFunction = Callable[[Sequence[str]], None]


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a one-line `InputError` for invalid arguments."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"ovp {command}", description=description, allow_abbrev=False)

    def add_model_arguments(self, accepts_onnx: bool = False) -> None:
        """Adds `path` and `model`, the arguments of `load_model` and `load_classifier`."""
        kinds = ", a model file or an ONNX export" if accepts_onnx else " or a model file"
        self.add_argument("path", type=Path, metavar="MODEL", help=f"A run directory{kinds}.")
        self.add_argument(
            "--model",
            metavar="FILE.py:NAME",
            help="The code of a user-defined model, as passed to train. MODEL stores only its weights.",
        )

    def add_force_argument(self) -> None:
        self.add_argument(
            "--force",
            action="store_true",
            help="Replace --output even if it is not an unmodified output.",
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def parse_arguments(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(arguments)
        if unknown:
            argument, options = unknown[0].partition("=")[0], self._option_string_actions
            hint = (
                format_suggestion(argument, options)
                if argument.startswith("-")
                else f"See {self.prog} --help."
            )
            raise InputError(f"Unknown argument {argument!r}. {hint}")
        return parsed


def run_command(main: MainFunction, arguments: Sequence[str]) -> None:
    """Configures the process and runs `main`. Errors that a user can correct exit without a traceback."""
    handler = logging.StreamHandler()
    handler.addFilter(_escape_log_record)
    logging.getLogger("ovp_jax").addHandler(handler)
    logging.getLogger("ovp_jax").propagate = False
    for name in ("absl", "asyncio"):  # Orbax and its abandoned tasks log tracebacks for errors that we report
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.unraisablehook = _report_unraisable
    if "jax" in sys.modules:  # a command that imports JAX only for some models tunes the process then
        from ovp_jax.process import tune_process

        tune_process()
    try:
        with raise_on_signals():
            main(arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # a reader such as `head` closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (InputError, DivergedError, OSError) as error:
        _exit_with_message(f"error: {error}", 2 if isinstance(error, InputError) else 1)
    except (MemoryError, RuntimeError) as error:  # JaxRuntimeError is a RuntimeError
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        _exit_with_message("error: Out of memory. Choose a smaller --batch-size, --width or --image-size.", 1)
    except KeyboardInterrupt as interrupt:
        message = " ".join(["Stopped.", *getattr(interrupt, "__notes__", [])])
        _exit_with_message(message, 128 + (interrupt.args or [signal.SIGINT])[0], is_interrupted=True)


def _report_unraisable(unraisable: Any) -> None:
    """Omits interrupts, which are raised again, and TensorStore's pending operations after a failed save."""
    error = unraisable.exc_value
    if not isinstance(error, SignalInterrupt) and str(error) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _escape_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), ()
    return True


def _exit_with_message(message: str, status: int, is_interrupted: bool = False) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
    print(escape_control_characters(message), file=sys.stderr, flush=True)
    # Interpreter shutdown crashes while an interrupted XLA compilation continues in its thread, and
    # blocks on hosts that are waiting for this one.
    if is_interrupted or ((jax := sys.modules.get("jax")) and jax.distributed.is_initialized()):
        os._exit(status)
    sys.exit(status)
