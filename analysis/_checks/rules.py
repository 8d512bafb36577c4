"""The built-in rules by name, and the one place where what a user asks for becomes a list of them."""

from __future__ import annotations

import difflib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase

from capture._analysis._checks import builtin
from capture._analysis._checks.context import Context
from capture._analysis._checks.finding import Finding
from capture._analysis._checks.rule import Rule as Rule
from capture._analysis._filters import listed
from capture._analysis._run import Run
from capture._core.text import name_of

UserCheck = Callable[[Run], Iterable[Finding] | Finding | None]
Checks = bool | str | UserCheck | Iterable[str | UserCheck]


@functools.cache
def built_in() -> dict[str, Rule]:
    """The rules of all files in `builtin`, by name and in their order."""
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
