"""`capture report`, `capture export` and `capture seal`, which write files."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

import capture
from capture._cli import arguments
from capture._cli.judging import add_ignore
from capture._cli.printing import OK, counted, say

if TYPE_CHECKING:
    from capture._cli.arguments import Commands


def add_commands(commands: Commands) -> None:
    parser = arguments.add_command(commands, report)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="report.html by default"
    )
    add_ignore(parser)

    parser = arguments.add_command(commands, export)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("taps", nargs="*", metavar="TAP", help="names or globs; all taps by default")
    parser.add_argument(
        "-o", "--output", required=True, metavar="PATH", help="a file, or a folder for TensorBoard"
    )
    parser.add_argument(
        "--format", choices=("npz", "parquet", "csv", "tensorboard"), help="by default, PATH's suffix"
    )
    parser.add_argument(
        "--values", action="store_true", help="for Parquet and CSV: values in place of statistics"
    )
    arguments.add_filters(parser)

    parser = arguments.add_command(commands, seal)
    parser.add_argument("run", metavar="RUN")


def report(options: argparse.Namespace) -> int:
    """Write one HTML page about a run. It works offline."""
    say(f"Wrote {capture.report(arguments.open_run(options), options.output, ignore=options.ignore)}")
    return OK


def export(options: argparse.Namespace) -> int:
    """Write a run as .npz, Parquet, CSV or TensorBoard events."""
    path = capture.export(
        arguments.open_run(options),
        options.output,
        taps=options.taps or None,
        format=options.format,
        values=options.values,
        **arguments.filters(options),
    )
    say(f"Wrote {path}")
    return OK


def seal(options: argparse.Namespace) -> int:
    """Make a crashed run readable with plain zarr and pyarrow."""
    records = capture.seal(options.run, storage_options=arguments.storage_options(options))
    say(f"Sealed {counted(records, 'record')}." if records else "There was nothing to seal.")
    return OK
