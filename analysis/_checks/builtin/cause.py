"""The cause that `capture run --replay` stored."""

from __future__ import annotations

from collections.abc import Iterator

from analysis._checks.context import Context
from analysis._checks.finding import Finding
from analysis._checks.rule import rule


@rule(taps=lambda _: [True], order=0)  # it needs no taps
def cause(context: Context) -> Iterator[Finding]:
    found = context.history.run.cause
    if found is not None:
        yield Finding("", found.layer or found.op, found.step, found.message.partition(": ")[2])
