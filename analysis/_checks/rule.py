"""What a rule is, and the decorator that makes a built-in one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from capture._analysis._checks.context import Context
from capture._analysis._checks.finding import Finding

Apply = Callable[[Context], Iterable[Finding]]
Taps = Callable[[Context], Iterable[object]]


@dataclass(frozen=True)
class Rule:
    name: str
    apply: Apply
    taps: Taps | None = None  # only a user's function has none
    order: int = 0
    urgent: bool = False


def rule(*, taps: Taps, order: int, urgent: bool = False) -> Callable[[Apply], Rule]:
    """Makes a rule of a function that yields findings. `dead_units` becomes the rule `dead-units`.

    Args:
        taps: gives the taps that it judges, so that a user can be told when the run has none.
        order: findings of one step are listed by this. Give a cause a lower number than its symptoms.
        urgent: it is cheap and reports once, so during training it runs at every flush until it fires.
    """

    def decorate(function: Apply) -> Rule:
        name = function.__name__.replace("_", "-")

        def apply(context: Context) -> Iterator[Finding]:
            return (replace(finding, rule=name) for finding in function(context))

        return Rule(name, apply, taps, order, urgent)

    return decorate
