"""The cause that `capture run --replay` stored."""

from __future__ import annotations

from collections.abc import Iterator

from capture._analysis._checks.context import Context
from capture._analysis._checks.finding import Finding
from capture._analysis._checks.rule import rule


@rule(taps=lambda _: [True], order=0)  # it needs no taps
def cause(context: Context) -> Iterator[Finding]:
    found = context.history.run.cause
    if found is not None:
        first, *details = found.message.partition(": ")[2].split("\n  ")
        advice = "Call capture.replay to run the step eagerly, with a breakpoint there."
        yield Finding(
            "",
            found.layer or found.op,
            found.step,
            " ".join([first, *(f"{one}." for one in details)]),
            advice,
        )
