"""The commands that work on a stored run: `ls`, `show`, `stats`, `check`, `diff`, `report`, `export`, `seal`, `view`.

Each is a function whose docstring is its help. They import the readers only as they run, so that `capture run` and
`--help` don't pay for them.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import capture
from capture._cli import arguments
from capture._cli.printing import (
    FOUND,
    OK,
    TROUBLE,
    complain,
    counted,
    paragraph,
    print_json,
    print_json_list,
    print_table,
    rows_of,
    say,
)
from capture._core.errors import StoreError
from capture._core.record import Ragged, Record, Sparse
from capture._store import layout
from capture._store.index import STATISTICS
from capture._store.location import open_files

if TYPE_CHECKING:
    from capture._analysis.read.run import Run
    from capture._cli.arguments import Commands
    from capture._store.codec import Value

_SHOWN_TAPS = 20
STANDARD_OUTPUT = "-"
_RECORD_COLUMNS = ["name", "mode", "step", "replica", "call", "backward", *STATISTICS]


def add_commands(commands: Commands) -> None:
    parser = arguments.add_command(commands, ls, json=True)
    parser.add_argument("run", nargs="?", default="captures", metavar="PATH", help="captures/ by default")

    parser = arguments.add_command(commands, show, json=True, run=True)
    arguments.add_taps(parser, "with none, the run's state and options")
    arguments.add_filters(parser)
    parser.add_argument(
        "-n",
        "--limit",
        type=_count,
        default=5,
        metavar="N",
        help="records of each tap; 5 by default, 0 for all",
    )
    parser.add_argument("--full", action="store_true", help="print every element of large values")

    parser = arguments.add_command(commands, stats, json=True, run=True)
    arguments.add_taps(parser)
    arguments.add_filters(parser)
    parser.add_argument("--records", action="store_true", help="one row for each record, not each tap")

    parser = arguments.add_command(commands, check, json=True, run=True)
    parser.add_argument(
        "--checks", action="extend", type=arguments.words, metavar="A,B", help="only these rules"
    )
    arguments.add_ignore(parser)
    arguments.add_attempt(parser)
    parser.add_argument(
        "--all", action="store_true", help="list every finding, and why a rule could not judge"
    )

    parser = arguments.add_command(commands, diff, json=True)
    parser.add_argument("a", metavar="RUN_A")
    parser.add_argument("b", metavar="RUN_B")
    arguments.add_taps(parser)
    parser.add_argument("--rtol", type=float, help="relative tolerance; 1e-4 by default")
    parser.add_argument("--atol", type=float, help="absolute tolerance; 1e-5 by default")
    parser.add_argument(
        "--combine",
        action="append",
        type=arguments.assignment,
        metavar="TAP=WAY",
        help="how to put a tap's replicas together: concat, sum or mean",
    )
    parser.add_argument(
        "--strict", action="store_true", help="also fail on taps and steps that only one run has"
    )
    parser.add_argument("--all", action="store_true", help="list every tap")

    parser = arguments.add_command(commands, report, run=True)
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

    parser = arguments.add_command(commands, export, run=True)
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

    arguments.add_command(commands, seal, run=True)

    parser = arguments.add_command(commands, view, run=True)
    parser.add_argument("--port", type=port, default=0, help="the port on 127.0.0.1; a free one by default")
    text = "how long to wait for a run that has not begun; 600 by default"
    parser.add_argument("--wait", type=float, default=600, metavar="SECONDS", help=text)
    arguments.add_ignore(parser)
    arguments.add_attempt(parser)


def ls(options: argparse.Namespace) -> int:
    """List the taps of a run, or the runs in a folder."""
    if runs := list(_runs_below(options)):
        (print_json if options.json else print_table)(runs)
        return OK
    run = arguments.open_run(options)
    taps = rows_of(run.overview())
    if options.json:
        print_json(_state(run) | {"taps": taps})
        return OK
    _print_state(run)
    for tap in taps:
        shape = (
            "varies"
            if tap["shape"] is None
            else f"({', '.join('?' if n is None else str(n) for n in tap['shape'])})"
        )
        tap |= {"modes": ",".join(tap["modes"]), "shape": shape}
    print_table(taps)
    return OK


def show(options: argparse.Namespace) -> int:
    """Print the records of some taps, or with no tap the run's state and options."""
    run = arguments.open_run(options)
    from capture._analysis.read.run import matching

    if not options.taps:
        if options.json:
            print_json(_state(run) | {"options": run.options})
        else:
            _print_state(run)
            given = {key: value for key, value in run.options.items() if value not in (None, [])}
            print_table([{"option": key, "value": str(value)} for key, value in given.items()])
        return OK
    names, where = matching(run.taps, options.taps), arguments.filters(options)
    if options.json:
        records = (
            record
            for name in names
            for record in itertools.islice(run.records(name, **where), options.limit or None)
        )
        print_json_list({**vars(record), "value": _listed(record.value)} for record in records)
        return OK
    for name in names:
        total = len(run.index(name, **where))
        for record in itertools.islice(run.records(name, **where), options.limit or None):
            _print_record(record, options.full)
        if not total:
            say(f"{name}: no record matches. `capture ls` lists its steps and modes.")
        elif 0 < options.limit < total:
            say(
                f"... and {counted(total - options.limit, 'more record')}; choose some with --step, or "
                "all with -n 0."
            )
    return OK


def stats(options: argparse.Namespace) -> int:
    """Print the statistics of each tap."""
    run, where = arguments.open_run(options), arguments.filters(options)
    from capture._analysis.read.history import totals
    from capture._analysis.read.run import matching

    names = matching(run.taps, options.taps or None)
    if options.records:
        frame = run.stats(names, **where)
        rows = rows_of(frame if options.json else frame[_RECORD_COLUMNS])
    else:
        rows = list(totals(run, names, where))
    if options.json:
        print_json_list(rows)
    elif rows:
        print_table(rows)
    else:
        say("No records have statistics." if names and len(run.overview(names, **where)) else "No records.")
    return OK


def _runs_below(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    files = open_files(options.run, arguments.storage_options(options))
    names = files.names("")
    for name in names if layout.METADATA not in names else ():
        with contextlib.suppress(StoreError):  # some other Zarr store, or a folder that may not be listed
            path = f"{files.path}/{name}"
            # Listed as a place of its own, since it may be a link to a run elsewhere.
            if layout.METADATA not in open_files(path, arguments.storage_options(options)).names(""):
                continue
            run = arguments.open_run(options, path)
            state, dropped = run._catalog.state, sum(run.dropped.values())
            yield {"run": name, "state": state, "taps": len(run.taps), "dropped": dropped}


def _state(run: Run) -> dict[str, Any]:
    state = {
        key: getattr(run, key)
        for key in ("path", "complete", "closed", "attempts", "dropped", "dropped_values")
    }
    return state | {
        "gaps": [[gap.start, gap.stop] for gap in run.gaps],
        "missing": run._inventory.missing_files(),
    }


def _print_state(run: Run) -> None:
    attempts = f", {run.attempts} attempts" if run.attempts > 1 else ""
    say(f"{run.path}: {counted(len(run.taps), 'tap')}, {run._catalog.state}{attempts}")
    for name, count in run.dropped.items():
        say(f"dropped: {counted(count, 'record')} of {name}")
    for name, count in run.dropped_values.items():
        say(f"only statistics, for want of room: {counted(count, 'record')} of {name}")


def _print_record(record: Record, full: bool) -> None:
    epoch = "" if record.epoch is None else f", epoch {record.epoch}"
    heading = (
        f"{record.name}: {record.mode} step {record.step}{epoch}, replica {record.replica}, call "
        f"{record.call}"
    )
    heading += f", backward {record.backward}" if record.backward else ""
    value = record.value
    if value is None:
        say(heading)
        if record.fingerprint is not None:
            say(f"  fingerprint {record.fingerprint}")
        else:
            say("  " + ", ".join(f"{key} {number:.6g}" for key, number in (record.stats or {}).items()))
        return
    say(f"{heading}; {value.dtype} {value.shape}" if isinstance(value, np.ndarray) else heading)
    with np.printoptions(threshold=sys.maxsize if full else 200, linewidth=110):
        for line in str(value).split("\n"):
            say(f"  {line}".rstrip())


def _listed(value: Value | None) -> object:
    if isinstance(value, Ragged):
        return value.to_list()
    if isinstance(value, Sparse):
        return {
            "indices": value.indices.tolist(),
            "values": value.values.tolist(),
            "dense_shape": value.dense_shape,
        }
    return None if value is None else value.tolist()


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, zero or more")
    return arguments.integer(text)


def check(options: argparse.Namespace) -> int:
    """Tell whether training was healthy, and if not, why.

    Exits with 1 if there is a finding, and with 2 if no rule could judge anything or files are missing.
    """
    run = arguments.open_run(options)
    from capture._analysis.checks import verdict

    findings = capture.check(run, options.checks or True, ignore=options.ignore)
    notes = [_dropped(run.dropped), *[f"The run is not complete: {run._catalog.state}."] * (not run.complete)]
    if not run.taps and not findings:
        complain(
            f"The run at {run.path} has no records, so nothing was checked. {' '.join(notes)} "
            'Record it with `capture run`, or with `capture.watch(model, what="health")`.'
        )
        return TROUBLE
    missing = run._inventory.missing_files()
    if options.json:
        state = {"taps": len(run.taps), "complete": run.complete, "missing": missing, "dropped": run.dropped}
        print_json(verdict.as_json(findings) | {"rules_without_taps": list(findings.unjudged)} | state)
    else:
        for line in [*verdict.lines(findings, everything=options.all), *notes]:
            paragraph(line)
    return TROUBLE if missing or not findings.judged else FOUND if findings else OK


def _dropped(counts: Mapping[str, int]) -> str:
    if not counts:
        return "No records were dropped."
    names = sorted(counts)
    more = f" and {counted(len(names) - 5, 'more tap')}" if len(names) > 5 else ""
    return f"Dropped, and so not checked: {counted(sum(counts.values()), 'record')} of {', '.join(names[:5])}{more}."


def diff(options: argparse.Namespace) -> int:
    """Find where two runs part. Exits with 1 if they do, or if they have nothing in common."""
    tolerances = arguments.given(options, "rtol", "atol")
    a, b = (arguments.open_run(options, path) for path in (options.a, options.b))
    result = capture.diff(a, b, taps=options.taps or None, combine=dict(options.combine or ()), **tolerances)
    rows = rows_of(result.taps)
    unmatched = bool(result.only_a or result.only_b or result.taps["unmatched"].any())
    differ = result.first is not None or (unmatched and (options.strict or not result.compared))
    if options.json:
        print_json(
            {
                "differ": differ,
                "first": result.first and dataclasses.asdict(result.first),
                "taps": rows,
                **{
                    key: getattr(result, key) for key in ("only_a", "only_b", "rtol", "atol", "by_statistics")
                },
            }
        )
        return FOUND if differ else OK
    for line in repr(result).split("\n"):
        say(line)
    if not options.all:
        rows = [row for row in rows if row["differing"]][:_SHOWN_TAPS]
    if rows:
        say()
        print_table(rows)
        if len(rows) < len(result.taps):
            say(f"... and {counted(len(result.taps) - len(rows), 'more tap')}; --all lists them.")
    return FOUND if differ else OK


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


def view(options: argparse.Namespace) -> int:
    """Look at any record of a run in a browser, also while it is written."""
    from capture._analysis.page.viewer import Viewer
    from capture._analysis.read.run import wait_for_run

    files = open_files(options.run, arguments.storage_options(options))
    if options.wait and not files.names("") and not files.is_file():
        say(f"There is no run at {files.path} yet. Waiting for it, for up to {options.wait:g} s.")
        sys.stdout.flush()
        wait_for_run(files, options.wait)
    run = arguments.open_run(options)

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
