import os
import signal

import pytest

from ovp_jax.__main__ import COMMANDS

# Sends a signal at the first import of a large library, and discards any exception as optional imports do.
SITE_CUSTOMIZE = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def send_signal(event, arguments):
    if event == "import" and arguments[0] in ("numpy", "jax"):
        try:
            signal.raise_signal(int(os.environ["SIGNAL_NUMBER"]))
        except BaseException:
            pass
sys.addaudithook(send_signal)
"""
DISCARDING_COMMAND = """
import atexit, signal, time
from ovp_jax._cli.command import run_command
atexit.register(print, "interpreter shutdown, which crashes during a compilation")
class Finalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
def discard_in_finalizer():
    Finalizer()
def discard_in_except_clause():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        pass
def convert_to_import_error():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException as error:
        raise ImportError("initialization failed") from error
def main(arguments):
    try:
        {function}()
        time.sleep(20)
    finally:
        print("saved")
run_command(main, [])
"""


@pytest.mark.parametrize(
    ("arguments", "signal_number"),
    [
        *((["-m", f"ovp_jax.{command}"], signal.SIGINT) for command in COMMANDS),
        (["-c", "from ovp_jax.__main__ import main; main()", "train"], signal.SIGINT),
        (["-m", "ovp_jax", "train"], signal.SIGTERM),
    ],
)
def test_signal_during_imports_stops_command(arguments, signal_number, run_python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
    search_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result = run_python(*arguments, PYTHONPATH=search_path, SIGNAL_NUMBER=str(int(signal_number)))
    assert (result.returncode, result.stderr) == (128 + signal_number, "Stopped.\n")


@pytest.mark.parametrize(
    "function", ["discard_in_finalizer", "discard_in_except_clause", "convert_to_import_error"]
)
def test_discarded_interrupt_stops_command(function, run_python):
    result = run_python("-c", DISCARDING_COMMAND.format(function=function))
    assert (result.returncode, result.stdout, result.stderr) == (143, "saved\n", "Stopped.\n")
