"""`capture report`, `capture export` and `capture seal`, which write files."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import capture
from capture._cli import arguments
from capture._cli.printing import OK, counted, say

if TYPE_CHECKING:
    from capture._cli.arguments import Commands

STANDARD_OUTPUT = "-"


def add_commands(commands: Commands) -> None:
    parser = arguments.add_command(commands, report)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "-o",
        "--output",
        default="report.html",
        metavar="FILE",
        help="a file, a folder/ or - for standard output; report.html by default",
    )
    parser.add_argument(
        "--step", type=arguments.steps, help="also hold the values of step 7, a list 1,5,9, or START:STOP"
    )
    arguments.add_ignore(parser)
    arguments.add_attempt(parser)

    parser = arguments.add_command(commands, export)
    parser.add_argument("run", metavar="RUN")
    arguments.add_taps(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="PATH", help="a file, a folder/ or - for standard output"
    )
    parser.add_argument(
        "--format",
        choices=("npz", "parquet", "csv", "tensorboard"),
        help="by default PATH's suffix, or csv for a folder/ and -",
    )
    parser.add_argument(
        "--values", action="store_true", help="for Parquet and CSV: values in place of statistics"
    )
    arguments.add_filters(parser)

    parser = arguments.add_command(commands, seal)
    parser.add_argument("run", metavar="RUN")


def report(options: argparse.Namespace) -> int:
    """Write one HTML page about a run. It works offline."""
    run = arguments.open_run(options)
    return _write(
        options.output, lambda path: capture.report(run, path, ignore=options.ignore, step=options.step)
    )


def export(options: argparse.Namespace) -> int:
    """Write a run as .npz, Parquet, CSV or TensorBoard events."""
    if options.output == STANDARD_OUTPUT and options.format == "tensorboard":
        raise ValueError(
            "TensorBoard's events are a folder, so they can't go to standard output. Name one with -o."
        )
    run, where = arguments.open_run(options), arguments.filters(options)
    return _write(
        options.output,
        lambda path: capture.export(
            run, path, taps=options.taps or None, format=options.format, values=options.values, **where
        ),
    )


def _write(output: str, write: Callable[[str], Path]) -> int:
    if output != STANDARD_OUTPUT:
        say(f"Wrote {write(output)}")
        return OK
    # Through a file, so that a command that fails has printed nothing.
    with tempfile.TemporaryDirectory() as folder, write(f"{folder}/").open("rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)
    return OK


def seal(options: argparse.Namespace) -> int:
    """Make a crashed run readable with plain zarr and pyarrow."""
    records = capture.seal(options.run, storage_options=arguments.storage_options(options))
    say(f"Sealed {counted(records, 'record')}." if records else "There was nothing to seal.")
    return OK
