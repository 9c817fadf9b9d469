"""Exceptions for errors that a user can correct."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid input. The commands print the message without a traceback, so it includes the remedy."""


class InUseError(InputError):
    """Another process holds the lock on a run directory."""


class DivergedError(FloatingPointError):
    """The loss or the training state became non-finite in `epoch`."""

    def __init__(self, epoch: int) -> None:
        checkpoint_text = f"The checkpoint and model of epoch {epoch - 1} are kept. " if epoch > 1 else ""
        self.epoch = epoch
        super().__init__(
            f"The loss or the weights became non-finite in epoch {epoch}. {checkpoint_text}"
            "Start another run with a lower lr, or with warmup_epochs."
        )


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest match to `value`, or lists `choices` if none is close."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(value, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from {', '.join(choices)}."
