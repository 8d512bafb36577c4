"""From the rules' findings to an answer: which of them are causes, whether the run is healthy, and that in words."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from capture._analysis.checks.rule import Finding, Rule, Suspect, quoted_line, shown, when
from capture._core import display

Verdict = Literal["faulty", "healthy", "unknown"]

#: A run is healthy only if these have judged its loss and its gradients.
ESSENTIAL = ("non-finite", "stalled-loss", "exploding-gradient", "vanishing-gradient")
SHOWN = 3  # findings of one rule
_TONES: dict[Verdict, display.Tone] = {"faulty": "bad", "healthy": "good", "unknown": "unsure"}


class Findings(list[Finding]):
    """What `capture.check` returns: a list of findings, causes first. `print` gives the verdict in words.

    `verdict` is `"faulty"` if there is a finding, `"healthy"` if there is none, nothing is in doubt, and the loss and
    the gradients were judged, and else `"unknown"`. `judged` names the rules that judged something. `unjudged` has, for
    each rule that could not, why and what to record, or the sign that it saw and why that is in doubt. `models` has a
    `Findings` for each watched model, by its label.

    Example:
        >>> findings = capture.check("runs/a")
        >>> findings, findings.verdict
        ([], 'unknown')
        >>> findings.unjudged["stalled-loss"]
        'It needs 50 training steps, and has 3. Train for longer.'
    """

    def __init__(
        self,
        findings: Iterable[Finding] = (),
        *,
        verdict: Verdict = "unknown",
        judged: Iterable[str] = (),
        unjudged: Mapping[str, str] | None = None,
        models: Mapping[str, Findings] | None = None,
        causes: Iterable[str] = (),
        doubted: Iterable[str] = (),
    ) -> None:
        super().__init__(findings)
        self.verdict, self.judged = verdict, list(judged)
        self.unjudged, self.models = dict(unjudged or {}), dict(models or {})
        self._causes = frozenset(causes)  # the rules that name causes
        self._doubted = frozenset(doubted)  # those of `unjudged` that saw a sign of a fault

    def __str__(self) -> str:
        return "\n".join(lines(self))

    def _repr_html_(self) -> str:
        return display.panel(_TONES[self.verdict], *_parts(self))


def linked(found: Sequence[tuple[Rule, Suspect]]) -> list[Suspect]:
    """One model's findings, each with its `cause`. Those with none come first, and of them those that name one."""

    def time(finding: Finding) -> tuple[bool, bool, int]:
        return finding.mode != "train", finding.step is None, finding.step or 0

    # A rule's earliest finding explains whatever its later ones would.
    earliest: dict[str, Finding] = {}
    done: list[tuple[Rule, Suspect]] = []
    for rule, suspect in sorted(found, key=lambda pair: (pair[0].order, time(pair[1].finding))):
        finding = suspect.finding
        for other in earliest.values():
            later = other.mode == finding.mode and time(other) > time(finding) and not rule.whole_run
            # Two of a rule in the layers of one model have one reason. Two taps of the user's may have any.
            unrelated = other.rule == finding.rule and not (other.layer and finding.layer)
            if other.rule in (suspect.follows or ()) and not later and not unrelated:
                finding = replace(finding, cause=other.cause or other)
                break
        earliest.setdefault(finding.rule, finding)
        done.append((rule, replace(suspect, finding=finding)))

    def place(pair: tuple[Rule, Suspect]) -> tuple[object, ...]:
        rule, finding = pair[0], pair[1].finding
        return finding.cause is not None, finding.cause is not None or not rule.names_cause, time(finding)

    return [suspect for _, suspect in sorted(done, key=place)]


def of_model(
    found: Sequence[tuple[Rule, Suspect]], judged: Sequence[str], unjudged: Mapping[str, str], *, whole: bool
) -> Findings:
    """A run is not `whole` if some of its files are missing."""
    suspects = linked(found)
    # A cause and its symptoms bear each other out, so one of them that is sure is enough.
    sure = {id(one.finding.cause or one.finding) for one in suspects if one.doubt is None}
    findings = [one.finding for one in suspects if id(one.finding.cause or one.finding) in sure]
    reported = {finding.rule for finding in findings}
    doubts: dict[str, str] = {}
    for one in suspects:
        if (finding := one.finding).rule not in reported:
            root = next(other for other in suspects if other.finding is (finding.cause or finding))
            doubts.setdefault(finding.rule, _doubt(root))
    healthy = whole and not doubts and set(ESSENTIAL) <= set(judged)
    return Findings(
        findings,
        verdict="faulty" if findings else "healthy" if healthy else "unknown",
        judged=(name for name in judged if name not in doubts),
        unjudged={**doubts, **unjudged},
        doubted=doubts,
        causes=(rule.name for rule, _ in found if rule.names_cause),
    )


def _doubt(suspect: Suspect) -> str:
    finding = suspect.finding
    line = f" ({quoted_line(finding)})" if finding.source else ""
    return f"{_first_line(finding)} {suspect.doubt} {finding.advice}".rstrip() + line


def of_run(parts: Sequence[tuple[str | None, Findings]]) -> Findings:
    """`parts` has each model's label and findings. The label is `None` for taps that belong to no model."""
    # A tap or two beside the models can't be called healthy, and must not keep them from it.
    verdicts = {one.verdict for name, one in parts if name is not None or one or len(parts) == 1}
    every = [finding for _, one in parts for finding in one]
    return Findings(
        sorted(every, key=lambda finding: finding.cause is not None),
        verdict="faulty" if every else "healthy" if verdicts == {"healthy"} else "unknown",
        judged=dict.fromkeys(name for _, one in parts for name in one.judged),
        unjudged={
            rule: why
            for name, one in reversed(parts)
            for rule, why in one.unjudged.items()
            if name is not None or len(parts) == 1
        },
        models={name: one for name, one in parts if name is not None},
        causes=(name for _, one in parts for name in one._causes),
        doubted=(name for _, one in parts for name in one._doubted),
    )


def as_json(findings: Findings) -> dict[str, Any]:
    """A finding's `cause` becomes a place in the list."""
    places = {id(finding): place for place, finding in enumerate(findings)}
    return {
        "verdict": findings.verdict,
        "findings": [vars(finding) | {"cause": places.get(id(finding.cause))} for finding in findings],
        "judged": findings.judged,
        "unjudged": findings.unjudged,
        "models": {
            name: {"verdict": one.verdict, "unjudged": one.unjudged} for name, one in findings.models.items()
        },
    }


def lines(findings: Findings, *, everything: bool = False) -> Iterator[str]:
    """The verdict in words. Unless `everything` is wanted, symptoms are only counted, and long lists are cut short."""
    if len(findings.models) < 2:
        yield from _lines_of_model(findings, "", everything)
        return
    counts = Counter(one.verdict for one in findings.models.values())
    yield f"{len(findings.models)} models: {', '.join(f'{n} {verdict}' for verdict, n in sorted(counts.items()))}."
    for name, one in findings.models.items():
        yield from _lines_of_model(one, f"Model {name!r}. ", everything)
    if others := [finding for finding in findings if finding.model is None]:
        rest = Findings(others, verdict="faulty", causes=findings._causes)
        yield from _lines_of_model(rest, "Other taps. ", everything)


def _lines_of_model(findings: Findings, start: str, everything: bool) -> Iterator[str]:
    roots = [finding for finding in findings if finding.cause is None]
    yield start + _headline(findings, roots)
    symptoms, shown = defaultdict(list), Counter[str]()
    for finding in findings:
        symptoms[id(finding.cause)].append(finding)
    for root in roots:
        shown[root.rule] += 1
        if everything or shown[root.rule] <= SHOWN:
            yield _first_line(root)
            yield from (f"  {text}" for text in (quoted_line(root), root.advice) if text)
            if everything:
                yield from (f"  {_first_line(symptom, by_tap=True)}" for symptom in symptoms[id(root)])
            elif counts := Counter(symptom.rule for symptom in symptoms[id(root)]):
                named = (rule + f" ({n})" * (n > 1) for rule, n in counts.items())
                yield f"  It leads to: {', '.join(named)}."
    for rule, count in () if everything else shown.items():
        if count > SHOWN:
            yield f"... and {count - SHOWN:,} more of {rule}."
    by_reason = defaultdict(list)
    for rule, why in findings.unjudged.items():
        by_reason[why].append(rule)
    if everything or findings.verdict == "unknown":
        yield from (f"In doubt: {why}" for why, rules in by_reason.items() if rules[0] in findings._doubted)
        for why, rules in sorted(by_reason.items(), key=lambda item: set(item[1]).isdisjoint(ESSENTIAL)):
            if rules[0] not in findings._doubted:
                yield f"Not judged: {', '.join(rules)}. {why}"
    elif findings.verdict == "healthy" and findings.unjudged:
        yield f"Not judged: {', '.join(findings.unjudged)}."


def _parts(findings: Findings) -> Iterator[display.Html]:
    """The verdict for a notebook, with each cause's symptoms folded."""
    yield display.line(display.bold(next(lines(findings))))
    for name, one in findings.models.items() if len(findings.models) > 1 else ():
        yield display.line("Model ", display.code(name), f". {next(lines(one))}")
    groups = defaultdict(list)
    for root in (finding for finding in findings if finding.cause is None):
        model = [display.line("Model ", display.code(root.model))] * bool(
            len(findings.models) > 1 and root.model
        )
        symptoms = [display.line(_first_line(one, by_tap=True)) for one in findings if one.cause is root]
        folded = [display.fold(f"It leads to {_counted(len(symptoms), 'finding')}", *symptoms)] * bool(
            symptoms
        )
        groups[root.model, root.rule].append(display.panel("plain", *model, *shown(root), *folded))
    for (_, rule), panels in groups.items():
        yield from panels[:SHOWN]
        if len(panels) > SHOWN:
            yield display.fold(f"{len(panels) - SHOWN:,} more of {rule}", *panels[SHOWN:])
    if findings.unjudged:
        reasons = [display.line(display.bold(rule), f": {why}") for rule, why in findings.unjudged.items()]
        if findings.verdict == "unknown":
            named = zip(findings.unjudged, reasons, strict=True)
            yield from (one for rule, one in named if rule in ESSENTIAL or rule in findings._doubted)
        yield display.fold(f"{_counted(len(reasons), 'rule')} could not judge", *reasons)


def _headline(findings: Findings, roots: Sequence[Finding]) -> str:
    if findings.verdict == "healthy":
        return f"Healthy: {len(findings.judged)} rules found no fault."
    if findings.verdict == "unknown":
        if findings._doubted:
            return "Unknown: there is a sign of a fault, but it may be harmless."
        if not findings.judged:
            return "Unknown: no rule could judge anything."
        if set(ESSENTIAL) <= set(findings.judged):
            return "Unknown: no findings, but files are missing."
        return "Unknown: no findings, but the loss and the gradients were not both judged."
    causes, following = sum(root.rule in findings._causes for root in roots), len(findings) - len(roots)
    parts = [_counted(causes, "cause")] * bool(causes)
    if causes < len(roots):
        parts.append(f"{_counted(len(roots) - causes, 'finding')} with no known cause")
    if following:
        verb = "follows" if following == 1 else "follow"
        parts.append(
            f"{_counted(following, 'finding')} that {verb} from {'it' if len(roots) == 1 else 'them'}"
        )
    return f"Faulty: {', '.join(parts[:-1])}{', and ' * (len(parts) > 1)}{parts[-1]}."


def _first_line(finding: Finding, *, by_tap: bool = False) -> str:
    """A list of symptoms goes `by_tap`, since a layer may have one in each of its weights."""
    message = re.sub(r"^[A-Z](?=[a-z]* )", lambda first: first[0].lower(), finding.message)
    name = (by_tap and finding.name) or finding.layer or finding.name
    place = f" in {name!r}" if name else ""
    return f"{finding.rule}{place}{when(finding) if finding.step or finding.backward else ''}: {message}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
