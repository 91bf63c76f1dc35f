"""`prim run`: a Python program, with prim behind PyTorch's own functions."""

import argparse
import atexit
import importlib
import os
import runpy
import sys
from pathlib import Path

from prim.desc.errors import InvalidArguments, Unimplemented

PURPOSE = "run a Python program with prim serving PyTorch's attention, softmaxes and loss"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.usage = "prim run [-h] (script | -m module) [its arguments ...]"
    command.add_argument("-m", dest="is_module", action="store_true", help="as python -m")
    command.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def prepare(arguments: argparse.Namespace) -> None:
    """Check the command line, and turn the switch on for the rest of the process."""
    if not arguments.words:
        raise InvalidArguments("run: expected a script, or -m and a module")
    if not (arguments.is_module or Path(arguments.words[0]).exists()):
        raise InvalidArguments(f"run: cannot find the script {arguments.words[0]!r}")
    try:
        served = importlib.import_module("prim.interop.torch").accelerate()
    except ImportError as error:
        raise Unimplemented(str(error)) from error
    # At exit, the program's threads and its own exit handlers have finished.
    atexit.register(_report, served, os.getpid())


def _report(served: object, process: int) -> None:
    if os.getpid() == process:  # and not a child that the program forked
        print(served, file=sys.__stderr__)


def execute(arguments: argparse.Namespace) -> int:
    """As `python` would. The program's SystemExit passes through."""
    program = arguments.words[0]
    sys.argv = list(arguments.words)
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if arguments.is_module else Path(program).resolve().parent)
    try:
        if arguments.is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    except Exception as error:
        _show(error)
        return 1
    return 0


def _show(error: Exception) -> None:
    """The traceback starts in the program."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
