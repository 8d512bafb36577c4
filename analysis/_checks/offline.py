"""Checks a run once."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from capture._analysis._checks.context import Context
from capture._analysis._checks.finding import Finding
from capture._analysis._checks.rules import Checks, Rule, choose, ignorer
from capture._analysis._history import History
from capture._analysis._opening import RunLike, as_run

_PATIENCE = 20


def check(run: RunLike, checks: Checks = True, *, ignore: str | Iterable[str] = ()) -> list[Finding]:
    """Looks for faults of training in a run, such as dead units or an exploding gradient.

    Args:
        run: A run, or its path.
        checks: `True` for all built-in rules. Or a list of rule names, `"all"`, and functions that take the run and
            yield `Finding` objects.
        ignore: Findings to leave out, each as `"rule"` or `"rule:tap glob"`. The rule may be `*`, and a `*` in the
            glob also matches `/`.

    Returns:
        The findings, the earliest first. The first is usually the cause of the rest.

    Example:
        >>> [(found.rule, found.name, found.step) for found in capture.check("runs/diverged")]
        [('non-finite', 'dense/output', 2)]
        >>> capture.check("runs/diverged", ignore="non-finite:dense/*")
        []
    """
    return check_with_gaps(run, checks, ignore)[0]


def check_with_gaps(
    run: RunLike, checks: Checks, ignore: str | Iterable[str]
) -> tuple[list[Finding], list[str]]:
    """The findings, and the names of the rules that had no taps to judge."""
    rules = choose(checks)
    ignored = ignorer(ignore, rules)
    history = History(as_run(run))
    history.update()
    findings = in_order(finding for rule in rules for finding in apply(rule, history) if not ignored(finding))
    return findings, without_taps(rules, history)


def without_taps(rules: Iterable[Rule], history: History) -> list[str]:
    context = Context(history, _PATIENCE)
    with np.errstate(all="ignore"):
        return [rule.name for rule in rules if rule.taps and not any(rule.taps(context))]


def apply(rule: Rule, history: History, patience: int = _PATIENCE) -> list[Finding]:
    with np.errstate(all="ignore"):
        return list(rule.apply(Context(history, patience)))


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: (found.mode != "train", found.step is None, found.step or 0))
