"""SIGINT and SIGTERM handlers for the commands. It imports little, so that they are installed early."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_REDELIVERY_DELAY_SECONDS = 0.05


class SignalInterrupt(KeyboardInterrupt):
    """Raised by a signal handler. If it is discarded, SIGALRM raises it again.

    Python discards exceptions in finalizers and garbage-collection callbacks, and some libraries discard
    them around optional imports.
    """

    is_redelivered = False

    def __del__(self) -> None:
        if self.is_redelivered:
            signal.setitimer(signal.ITIMER_REAL, _REDELIVERY_DELAY_SECONDS)


def install_exit_handlers() -> None:
    """Makes both signals end the process immediately, for phases that have nothing to save."""
    _install_handler(_exit_process)


@contextmanager
def raise_on_signals() -> Iterator[None]:
    """Makes both signals raise `KeyboardInterrupt(signal_number)`, so that the block can save its work."""
    received: list[int] = []

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
        received.append(signal_number)
        raise SignalInterrupt(received[0])

    SignalInterrupt.is_redelivered = True
    signal.signal(signal.SIGALRM, raise_interrupt)
    _install_handler(raise_interrupt)
    try:
        yield
    except Exception as error:
        # An interrupted extension module raises ImportError. An OSError is a failed save, so it is kept.
        if received and not isinstance(error, OSError):
            raise KeyboardInterrupt(received[0]) from error
        raise
    finally:
        SignalInterrupt.is_redelivered = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        install_exit_handlers()


def _install_handler(handler: Callable[[int, FrameType | None], None]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # a shell's background job ignores SIGINT
            signal.signal(signal_number, handler)


def _exit_process(signal_number: int, frame: FrameType | None) -> None:
    os.write(2, b"Stopped.\n")
    os._exit(128 + signal_number)
