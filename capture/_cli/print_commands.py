"""`capture ls`, `capture show` and `capture stats`, which print what a run holds.

They import from `analysis` only once a run is open: opening checks that no file of the user's hides it.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from capture._cli import arguments
from capture._cli.printing import OK, counted, print_json, print_json_list, print_table, rows_of, say
from capture._core.errors import StoreError
from capture._core.record import Ragged, Record, Sparse
from capture._store import layout
from capture._store.files import open_files
from capture._store.index import STATISTICS

if TYPE_CHECKING:
    from capture._analysis.read.run import Run
    from capture._cli.arguments import Commands
    from capture._store.packing import Value

_RECORD_COLUMNS = ["name", "mode", "step", "replica", "call", "backward", *STATISTICS]


def add_commands(commands: Commands) -> None:
    parser = arguments.add_command(commands, ls, json=True)
    parser.add_argument("run", nargs="?", default="captures", metavar="PATH", help="captures/ by default")

    parser = arguments.add_command(commands, show, json=True)
    parser.add_argument("run", metavar="RUN")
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

    parser = arguments.add_command(commands, stats, json=True)
    parser.add_argument("run", metavar="RUN")
    arguments.add_taps(parser)
    arguments.add_filters(parser)
    parser.add_argument("--records", action="store_true", help="one row for each record, not each tap")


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
