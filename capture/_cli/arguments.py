"""The arguments that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import capture
from capture._core.record import MODES

if TYPE_CHECKING:
    from capture._analysis.read.run import Run

    Commands = argparse._SubParsersAction[argparse.ArgumentParser]

_END = 2**62


def add_command(
    commands: Commands,
    function: Callable[[argparse.Namespace], int],
    *,
    run: bool = False,
    json: bool = False,
) -> argparse.ArgumentParser:
    """A command with the function's name, described by its docstring. With `run`, it takes a run's path."""
    text = function.__doc__ or ""
    parser = commands.add_parser(
        function.__name__, help=text.split("\n")[0], description=text, allow_abbrev=False
    )
    parser.set_defaults(command=function)
    parser.add_argument(
        "--storage-option",
        action="append",
        type=assignment,
        metavar="KEY=VALUE",
        help="a setting for an s3:// or gs:// path; may be repeated",
    )
    parser.set_defaults(attempt="latest")
    add_traceback(parser)
    if run:
        parser.add_argument("run", metavar="RUN")
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def add_traceback(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--traceback", action="store_true", help="show where in the code an error arose")


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=steps, help="7, a list 1,5,9, or START:STOP without STOP itself")
    parser.add_argument("--mode", choices=MODES, help="only records of this mode")
    parser.add_argument("--epoch", type=integer, help="only records of this epoch")
    parser.add_argument("--replica", type=integer, help="only records of this replica")
    parser.add_argument("--call", type=integer, help="only a tap's Nth call in each step, from 0")
    parser.add_argument("--backward", type=integer, help="only the Nth gradient of each record, from 0")
    add_attempt(parser)
    text = "only steps that every replica has delivered"
    parser.add_argument("--complete", action="store_const", const=True, help=text)


def add_attempt(parser: argparse.ArgumentParser) -> None:
    text = "read only this start of the job, from 0, with the steps that a later one replaced; or all"
    parser.add_argument("--attempt", type=attempt, default="latest", help=text)


def add_taps(parser: argparse.ArgumentParser, without: str = "all taps by default") -> None:
    parser.add_argument("taps", nargs="*", metavar="TAP", help=f"names or globs; {without}")


def add_ignore(parser: argparse.ArgumentParser) -> None:
    text = "leave out these findings; may be repeated"
    parser.add_argument("--ignore", action="append", default=[], metavar="RULE[:TAP]", help=text)


def filters(options: argparse.Namespace) -> dict[str, Any]:
    return given(options, "step", "mode", "epoch", "replica", "call", "backward", "complete")


def given(options: argparse.Namespace, *flags: str) -> dict[str, Any]:
    return {flag: getattr(options, flag) for flag in flags if getattr(options, flag) is not None}


def storage_options(options: argparse.Namespace) -> dict[str, str] | None:
    return dict(options.storage_option) if options.storage_option else None


def open_run(options: argparse.Namespace, path: str | None = None) -> Run:
    return capture.open(
        options.run if path is None else path,
        attempt=options.attempt,
        storage_options=storage_options(options),
    )


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("give a name, then =, then its value")
    return key, value


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def integer(text: str) -> int:
    """argparse turns the `ValueError` of what is no number into a message."""
    if abs(number := int(text)) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text} is too large. Give a number below 2**63")
    return number


def attempt(text: str) -> int | str:
    return text if text in ("all", "latest") else integer(text)


def steps(text: str) -> range | list[int]:
    try:
        if ":" not in text:
            return [integer(word) for word in text.split(",")]
        start, stop, *stride = text.split(":", 2)
        return range(integer(start or "0"), integer(stop) if stop else _END, *map(integer, stride))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a step (7), a list (1,5,9) or a range (10:20)"
        ) from None
