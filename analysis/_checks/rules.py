"""The built-in rules by name, and the one place where what a user asks for becomes a list of them."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from analysis._checks import gradients, loss, numbers, replicas, start, units
from analysis._checks.evidence import ANY_MODE, Evidence
from analysis._checks.finding import Finding
from analysis._run import Run

UserCheck = Callable[[Run], Iterable[Finding] | Finding | None]
Checks = bool | str | UserCheck | Iterable[str | UserCheck]


@dataclass(frozen=True)
class Rule:
    name: str
    apply: Callable[[Evidence], Iterable[Finding]]
    taps: Callable[[Evidence], Iterable[object]] | None = None  # those that it judges, where that is known
    urgent: bool = False  # cheap, and worth knowing within seconds


#: Causes come before their symptoms. Findings of one step are listed in this order.
RULES = (
    Rule("poor-initialization", start.poor_initialization, start.at_start),
    Rule("duplicate-data", replicas.duplicate_data, replicas.replicated_inputs),
    Rule("replica-drift", replicas.replica_drift, replicas.replicated_weights),
    Rule("update-ratio", gradients.update_ratio, gradients.updated_kernels),
    Rule("exploding-gradient", gradients.exploding_gradient, gradients.peer_groups, urgent=True),
    Rule("non-finite", numbers.non_finite, lambda evidence: evidence.series(modes=ANY_MODE), urgent=True),
    Rule("dead-units", units.dead_units, units.activations),
    Rule("saturated-units", units.saturated_units, units.activations),
    Rule("vanishing-gradient", gradients.vanishing_gradient, gradients.peer_groups),
    Rule("all-zero", numbers.all_zero, numbers.meant_to_be_nonzero),
    Rule("unchanging", numbers.unchanging, numbers.meant_to_change),
    Rule("stalled-loss", loss.stalled_loss, loss.losses),
    Rule("overfitting", loss.overfitting, loss.validated_losses),
)
_BY_NAME = {rule.name: rule for rule in RULES}


def choose(checks: Checks) -> list[Rule]:
    """The rules for `True`, `"all"`, a rule's name, a function, or a list of those."""
    if isinstance(checks, bool):
        return list(RULES) if checks else []
    chosen: dict[Any, Rule] = {}
    for check in checks if isinstance(checks, Iterable) and not isinstance(checks, str) else [checks]:
        if isinstance(check, str):
            chosen.update(_BY_NAME if check == "all" else {_named(check).name: _named(check)})
        elif callable(check):
            chosen[id(check)] = _of_function(check)
        else:
            raise TypeError(f"A check is a rule's name or a function that takes a run, not {check!r}.")
    return list(chosen.values())


def ignorer(ignore: str | Iterable[str], rules: Iterable[Rule]) -> Callable[[Finding], bool]:
    """Tells whether a finding matches one of these `"rule"` or `"rule:tap glob"` patterns."""
    # A user's function may call its findings anything, so beside one an unknown name is no mistake.
    any_name = any(rule not in RULES for rule in rules)
    patterns = []
    for pattern in [ignore] if isinstance(ignore, str) else ignore:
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
    if spelling not in _BY_NAME:
        nearest = difflib.get_close_matches(spelling, _BY_NAME, n=1, cutoff=0.5)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"There is no rule {name!r}.{hint} The rules are {', '.join(_BY_NAME)}.")
    return _BY_NAME[spelling]


def _of_function(function: UserCheck) -> Rule:
    name = getattr(function, "__name__", repr(function))

    def apply(evidence: Evidence) -> Iterator[Finding]:
        result: object = function(evidence.history.run)
        if result is None:
            return
        for finding in result if isinstance(result, Iterable) and not isinstance(result, str) else [result]:
            if not isinstance(finding, Finding):
                raise TypeError(
                    f"The check {name} gave {finding!r}. Yield or return capture.Finding objects."
                )
            yield finding

    return Rule(name, apply)
