"""The `capture` command. Each module beside this one adds its commands to the parser."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from capture._cli import judging, looking, script, writing
from capture._cli.printing import TROUBLE, complain
from capture._errors import CaptureError

_MISTAKES = (CaptureError, OSError, ValueError, KeyError, ImportError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    parser = build_parser()
    options = parser.parse_args(arguments)
    command: Callable[[argparse.Namespace], int] | None = options.command
    if command is None:
        parser.print_help()
        return TROUBLE
    if command is script.run:
        return command(options)  # the script's errors, warnings and streams are its own
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = command(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        # Never status 1, which tells CI that the run has a fault.
        if isinstance(error, _MISTAKES) and not options.traceback:
            complain(error)
        else:
            traceback.print_exc()
        return TROUBLE


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="capture",
        description="Record tensors from TensorFlow training, and look into the stored runs.",
        epilog="Exit status: 0 for success, 1 when `check` or `diff` finds something, 2 for an error.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"capture {metadata.version('tf-capture')}")
    parser.add_argument("--traceback", action="store_true", help="show where in the code an error arose")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (script, looking, judging, writing):
        module.add_commands(commands)
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    complain(message, "warning")
