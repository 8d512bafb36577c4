"""The `capture` command. `script` has `capture run`, and `commands` all the others."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata

from capture._cli import script
from capture._cli.arguments import add_traceback
from capture._cli.commands import STANDARD_OUTPUT, add_commands
from capture._cli.printing import TROUBLE, complain
from capture._core.errors import CaptureError, CaptureWarning

_MISTAKES = (CaptureError, OSError, ValueError, KeyError, ImportError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    parser, commands = _parsers()
    options = _parse(parser, commands, list(sys.argv[1:] if arguments is None else arguments))
    command: Callable[[argparse.Namespace], int] | None = options.command
    if command is None:
        parser.print_help()
        return TROUBLE
    if command is script.run:
        if options.output == STANDARD_OUTPUT:
            complain("A run is a folder, so it can't go to standard output. Give -o the name of a folder.")
            return TROUBLE
        return command(options)  # the script's errors, warnings and streams are its own
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", CaptureWarning)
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


def _parse(
    parser: argparse.ArgumentParser, commands: Mapping[str, argparse.ArgumentParser], words: list[str]
) -> argparse.Namespace:
    """A command's flags may stand anywhere, which argparse allows only in a parser with no subcommands."""
    place = next((place for place, word in enumerate(words) if word in commands), None)
    if place is None or "--version" in words[:place] or (place and not words[0].startswith("-")):
        return parser.parse_args(words)
    name = words.pop(place)
    if name == script.run.__name__:  # all after the script's name is the script's
        return commands[name].parse_args(words)
    return commands[name].parse_intermixed_args(words)


def _parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="capture",
        description="Record tensors from TensorFlow training, and look into the stored runs.",
        epilog="Exit status: 0 for success, 1 when `check` or `diff` finds something, 2 for an error.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"capture {metadata.version('tf-capture')}")
    add_traceback(parser)
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    script.add_commands(commands)
    add_commands(commands)
    return parser, commands.choices


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    complain(message, "warning")
