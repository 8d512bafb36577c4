"""`capture.check`: finds faults of training, in a finished run or again and again while one is written.

This module turns what a user asks for into a list of rules, and applies them to the run's `History`.
"""

from __future__ import annotations

import difflib
import functools
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from capture._analysis.checks import rules as builtin
from capture._analysis.checks.rule import Context, Finding, Rule
from capture._analysis.read.filters import listed
from capture._analysis.read.history import History
from capture._analysis.read.run import Run, RunLike, as_run
from capture._core.errors import CaptureWarning
from capture._core.text import name_of
from capture._store.layout import OverwrittenError

UserCheck = Callable[[Run], Iterable[Finding] | Finding | None]
Checks = bool | str | UserCheck | Iterable[str | UserCheck]


@functools.cache
def built_in() -> dict[str, Rule]:
    """The rules of all files in `rules/`, by name and in their order."""
    found = pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}.")
    members = [each for module in found for each in vars(importlib.import_module(module.name)).values()]
    rules = sorted((each for each in members if isinstance(each, Rule)), key=lambda rule: rule.order)
    return {rule.name: rule for rule in rules}


def choose(checks: Checks) -> list[Rule]:
    """The rules for `True`, `"all"`, a rule's name, a function, or a list of those."""
    if isinstance(checks, bool):
        return list(built_in().values()) if checks else []
    chosen: dict[str | int, Rule] = {}
    for check in checks if isinstance(checks, Iterable) and not isinstance(checks, str) else [checks]:
        if isinstance(check, str):
            chosen.update(built_in() if check == "all" else {_named(check).name: _named(check)})
        elif callable(check):
            chosen[id(check)] = _of_function(check)
        else:
            raise TypeError(f"A check is a rule's name or a function that takes a run, not {check!r}.")
    return list(chosen.values())


def ignorer(ignore: str | Iterable[str], rules: Iterable[Rule]) -> Callable[[Finding], bool]:
    """Tells whether a finding matches one of these `"rule"` or `"rule:tap glob"` patterns."""
    # A user's function may call its findings anything, so beside one an unknown name is no mistake.
    any_name = any(rule.taps is None for rule in rules)
    patterns = []
    for pattern in listed(ignore):
        rule, _, tap = pattern.partition(":")
        if rule != "*" and not any_name:
            _named(rule)
        patterns.append((_spelling(rule), tap or "*"))
    return lambda finding: any(
        rule in ("*", _spelling(finding.rule)) and (finding.name == tap or fnmatchcase(finding.name, tap))
        for rule, tap in patterns
    )


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-").replace("isation", "ization")


def _named(name: str) -> Rule:
    spelling = _spelling(name)
    if spelling not in built_in():
        nearest = difflib.get_close_matches(spelling, built_in(), n=1, cutoff=0.5)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"There is no rule {name!r}.{hint} The rules are {', '.join(built_in())}.")
    return built_in()[spelling]


def _of_function(function: UserCheck) -> Rule:
    name = name_of(function)

    def apply(context: Context) -> Iterator[Finding]:
        result: object = function(context.history.run)
        if result is None:
            return
        for finding in result if isinstance(result, Iterable) and not isinstance(result, str) else [result]:
            if not isinstance(finding, Finding):
                raise TypeError(
                    f"The check {name} gave {finding!r}. Yield or return capture.Finding objects."
                )
            yield finding

    return Rule(name, apply)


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


#: Longer than for a finished run: a warm-up or gradient accumulation looks like a stall until it ends.
_LIVE_PATIENCE = 200
#: Rules that are not urgent run when the run has grown by this share, so their cost shrinks over time.
_GROWTH = 0.02


class LiveCheck:
    """A function to call every few seconds. It reads only new records, and returns only new findings.

    Bad `checks` are refused as it is made, before the run exists.
    """

    def __init__(
        self, path: RunLike, checks: Checks, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._rules = choose(checks)
        self._path, self._storage_options = path, storage_options
        self._history: History | None = None
        self._checked_records = 0
        self._reported: set[tuple[str, str]] = set()

    def __call__(self) -> list[Finding]:
        if self._history is None:
            run = as_run(self._path, self._storage_options)
            # The fault that ended an earlier attempt must not stop this one.
            self._history = History(run, where={"attempt": run.attempts - 1})
        history = self._history
        try:
            history.run._refresh_same_run()
        except OverwrittenError:
            return []  # the records are another job's now, and the writer says so
        if not history.update(quiet=True):
            return []
        everything = history.records >= self._checked_records * (1 + _GROWTH)
        if everything:
            self._checked_records = history.records
        new = []
        for rule in [rule for rule in self._rules if everything or rule.urgent or rule.taps is None]:
            try:
                findings = apply(rule, history, _LIVE_PATIENCE)
            except OSError:
                continue  # the store may answer next time
            except Exception as error:
                # A mistake in one check must not end a week of training, or the other checks.
                self._rules.remove(rule)
                message = f"The check {rule.name} raised {error!r}, and will not run again in this session."
                warnings.warn(message, CaptureWarning, stacklevel=2)
                continue
            if findings and rule.urgent:
                self._rules.remove(rule)  # these report only the first of their kind
            for finding in findings:
                if (finding.rule, finding.name) not in self._reported:
                    self._reported.add((finding.rule, finding.name))
                    new.append(finding)
        return new
