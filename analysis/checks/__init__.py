"""`capture.check`: finds faults of training, in a finished run or again and again while one is written.

This module turns what a user asks for into a list of rules, and applies them to each model of the run's
`History`. `verdict` puts their findings together.
"""

from __future__ import annotations

import difflib
import functools
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from capture._analysis.checks import rules as builtin
from capture._analysis.checks import verdict
from capture._analysis.checks.rule import Context, Finding, Rule, Suspect, UnjudgedError, contexts_of
from capture._analysis.checks.verdict import Findings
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

    def findings_of(context: Context) -> list[Finding]:
        result: object = function(context.history.run)
        several = isinstance(result, Iterable) and not isinstance(result, str)
        found: list[Any] = [] if result is None else list(result) if several else [result]  # type: ignore[call-overload]
        for finding in found:
            if not isinstance(finding, Finding):
                raise TypeError(
                    f"The check {name} gave {finding!r}. Yield or return capture.Finding objects."
                )
        return found

    def apply(context: Context) -> Iterator[Finding]:
        """The function gets the whole run, once. Each finding goes to the model of its tap, or else to the first."""
        first = context.contexts[0]
        for finding in first.once(findings_of):
            if next((one for one in context.contexts if finding.name in one.taps), first) is context:
                yield finding

    return Rule(name=name, function=apply)


def check(run: RunLike, checks: Checks = True, *, ignore: str | Iterable[str] = ()) -> Findings:
    """Tells whether training was healthy, and if not, the cause, its layer and the line to change.

    Args:
        run: A run, or its path. `capture.watch(model, what="health")` records all that the rules need.
        checks: `True` for all built-in rules. Or a list of rule names, `"all"`, and functions that take the run and
            yield `Finding` objects.
        ignore: Findings to leave out, each as `"rule"` or `"rule:tap glob"`. The rule may be `*`, and a `*` in the
            glob also matches `/`.

    Returns:
        A list of findings, with causes before what follows from them. It is a `capture.Findings`, which also has the
        `verdict`, and prints as that.

    Example:
        >>> [(found.rule, found.name, found.step) for found in capture.check("runs/diverged")]
        [('non-finite', 'dense/output', 2)]
        >>> capture.check("runs/diverged").verdict
        'faulty'
        >>> capture.check("runs/diverged", ignore="non-finite:dense/*")
        []
    """
    rules = choose(checks)
    ignored = ignorer(ignore, rules)
    history = History(as_run(run))
    history.update()
    return judge(history, rules, ignored)


def judge(
    history: History,
    rules: Sequence[Rule],
    ignored: Callable[[Finding], bool] = lambda _: False,
    *,
    live: bool = False,
    on_error: Callable[[Rule, Exception], None] | None = None,
) -> Findings:
    """Applies the rules to each model. One that raises counts as unjudged, if `on_error` lets the error pass."""
    parts, whole = [], not history.run._catalog.inventory.missing
    for context in contexts_of(history, live=live):
        found: list[tuple[Rule, Suspect]] = []
        judged, unjudged = [], {}
        for rule in rules:
            try:
                with np.errstate(all="ignore"):
                    if rule.applies(context):
                        found += [(rule, one) for one in rule.apply(context) if not ignored(one.finding)]
                        judged.append(rule.name)
            except UnjudgedError as why:
                unjudged[rule.name] = str(why)
            except Exception as error:
                if on_error is None:
                    raise
                on_error(rule, error)
                unjudged[rule.name] = f"It failed: {error}"
        parts.append((context.label, verdict.of_model(found, judged, unjudged, whole=whole)))
    return verdict.of_run(parts)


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
        self._reported: set[tuple[str, str | None, str | None]] = set()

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
        rules = [rule for rule in self._rules if everything or self._is_due(rule)]
        new = []
        for finding in judge(history, rules, live=True, on_error=self._failed):
            # An urgent rule reports only the first of its kind.
            urgent = any(rule.urgent and rule.name == finding.rule for rule in rules)
            if (key := (finding.rule, finding.model, None if urgent else finding.name)) not in self._reported:
                self._reported.add(key)
                new.append(finding)
        return new

    def _is_due(self, rule: Rule) -> bool:
        """Whether it runs at every call."""
        return rule.taps is None or (rule.urgent and all(name != rule.name for name, *_ in self._reported))

    def _failed(self, rule: Rule, error: Exception) -> None:
        """A mistake in one check must not end a week of training, or the other checks."""
        if not isinstance(error, OSError) and rule in self._rules:  # the store may answer next time
            self._rules.remove(rule)
            message = f"The check {rule.name} raised {error!r}, and will not run again in this session."
            warnings.warn(message, CaptureWarning, stacklevel=2)
