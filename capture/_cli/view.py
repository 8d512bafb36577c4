"""`capture view`, which serves a run to a browser."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from capture._cli import arguments
from capture._cli.printing import OK, say

if TYPE_CHECKING:
    from capture._cli.arguments import Commands


def add_commands(commands: Commands) -> None:
    parser = arguments.add_command(commands, view)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--port", type=port, default=0, help="the port on 127.0.0.1; a free one by default")
    arguments.add_ignore(parser)
    arguments.add_attempt(parser)


def view(options: argparse.Namespace) -> int:
    """Look at any record of a run in a browser, also while it is written."""
    run = arguments.open_run(options)
    from capture._analysis.page.viewer import Viewer

    viewer = Viewer(run, port=options.port, ignore=options.ignore)
    say(f"Open {viewer.url}")
    say("Anyone on this machine who has that address can read the run. Press Ctrl-C to stop.")
    sys.stdout.flush()
    viewer.serve()
    return OK


def port(text: str) -> int:
    if not 0 <= (number := int(text)) <= 65535:
        raise argparse.ArgumentTypeError(f"{text} is not a port. Give a number from 1 to 65535")
    return number
