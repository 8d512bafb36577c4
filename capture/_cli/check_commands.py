"""`capture check` and `capture diff`, whose exit status says whether they found something."""

from __future__ import annotations

import argparse
import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import capture
from capture._cli import arguments, printing
from capture._cli.printing import FOUND, OK, TROUBLE, complain, counted, print_json, print_table, say

if TYPE_CHECKING:
    from capture._cli.arguments import Commands

_SHOWN_FINDINGS, _SHOWN_TAPS = 3, 20


def add_commands(commands: Commands) -> None:
    parser = arguments.add_command(commands, check, json=True)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "--checks", action="extend", type=arguments.words, metavar="A,B", help="only these rules"
    )
    arguments.add_ignore(parser)
    arguments.add_attempt(parser)
    parser.add_argument(
        "--all", action="store_true", help=f"list more than {_SHOWN_FINDINGS} findings of a rule"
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


def check(options: argparse.Namespace) -> int:
    """Look for faults of training. Exits with 1 if there are any, and with 2 if the run has no records."""
    run = arguments.open_run(options)
    from capture._analysis.checks import check_with_gaps

    findings, idle = check_with_gaps(run, options.checks or True, options.ignore)
    notes = [
        f"No taps to judge: {', '.join(idle)}." if idle else "Every rule had taps to judge.",
        _dropped(run.dropped),
        *[f"The run is not complete: {run._catalog.state}."] * (not run.complete),
    ]
    if not run.taps:
        complain(
            f"The run at {run.path} has no records, so nothing was checked. {' '.join(notes)} "
            "Record it with a tap or with `capture.watch`."
        )
        return TROUBLE
    if options.json:
        print_json(
            {
                "findings": [dataclasses.asdict(finding) for finding in findings],
                "taps": len(run.taps),
                "rules_without_taps": idle,
                "complete": run.complete,
                "missing": run._inventory.missing_files(),
                "dropped": run.dropped,
            }
        )
        return FOUND if findings else OK
    by_rule = defaultdict(list)
    for finding in findings:
        by_rule[finding.rule].append(finding)
    for rule, found in by_rule.items():
        say(rule)
        shown = found if options.all else found[:_SHOWN_FINDINGS]
        for finding in shown:
            backward = f", backward {finding.backward}" if finding.backward else ""
            printing.paragraph(
                f"{finding.name}, {finding.mode} step {finding.step}{backward}: {finding.message}"
            )
        if len(shown) < len(found):
            printing.paragraph(f"... and {counted(len(found) - len(shown), 'more tap')}; --all lists them.")
        for advice in dict.fromkeys(finding.advice for finding in shown):
            printing.paragraph(f"Try: {advice}")
        say()
    say(
        f"{counted(len(findings), 'finding') if findings else 'No findings'} in "
        f"{counted(len(run.taps), 'tap')}."
    )
    for note in notes:
        say(note)
    return FOUND if findings else OK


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
    rows = printing.rows_of(result.taps)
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
