"""What a rule is: the `Context` that it sees of one model, the `Finding`s that it yields, and the decorator `rule`.

The built-in rules are in `rules/`. This package's `check` applies them, and `verdict` tells causes from symptoms.
"""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from capture._analysis.read.columns import label
from capture._analysis.read.history import History, Span
from capture._analysis.read.roles import Role, TapInfo
from capture._analysis.read.trend import Trend
from capture._core import display
from capture._core.description import LayerDescription, Line, ModelDescription
from capture._core.record import Array

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Finding:
    """One fault. `capture.check` returns these, and a check of your own yields them.

    Args:
        rule: The name of the rule that found it.
        name: The tap that shows it.
        step: The first step that shows the fault, counted in `mode`.
        message: The evidence.
        advice: What to try.
        mode: "train", "eval", "predict" or "other".
        backward: The backward pass, for a gradient that has several.
        replica: The replica, where one record shows the fault.
        call: Which of the tap's calls in that step made the record.
        rows: The places along that record's first axis that are at fault.
        layer: The path of the layer at fault, if it is in one.
        source: The `file:line` of your code that made the layer, or that chose the loss or the optimizer.
        code: The text of that line.
        model: Which of the run's watched models it is in.
        cause: The finding that this one follows from.

    Example:
        >>> print(capture.Finding("large-output", "dense/output", 2, "It exceeds 20."))
        large-output: 'dense/output' at step 2: It exceeds 20.
    """

    rule: str
    name: str
    step: int | None
    message: str
    advice: str = ""
    mode: str = "train"
    backward: int = 0
    replica: int | None = None
    call: int | None = None
    rows: tuple[int, ...] = ()
    layer: str | None = None
    source: str | None = None
    code: str | None = None
    model: str | None = None
    cause: Finding | None = field(default=None, repr=False)

    def __str__(self) -> str:
        line = f"\n  {quoted_line(self)}" if self.source else ""
        return f"{self.rule}: {self.name!r}{when(self)}: {self.message} {self.advice}".rstrip() + line

    def _repr_html_(self) -> str:
        return display.panel("bad", *shown(self))


def shown(finding: Finding) -> Iterator[display.Html]:
    """The lines with which it shows in a notebook."""
    place = [" in ", display.code(name)] if (name := finding.layer or finding.name) else []
    yield display.line(display.bold(finding.rule), *place, when(finding), f": {finding.message}")
    if finding.source:
        yield display.line(display.code(quoted_line(finding)))
    if finding.advice:
        yield display.line(finding.advice)


def when(finding: Finding) -> str:
    mode = "" if finding.mode in ("train", "other") else f"{finding.mode} "
    backward = f", backward {finding.backward}" if finding.backward else ""
    return ("" if finding.step is None else f" at {mode}step {finding.step}") + backward


def quoted_line(finding: Finding) -> str:
    return f"{os.path.basename(finding.source or '')}  {finding.code or ''}".rstrip()


def located(finding: Finding, layer: LayerDescription | None, line: Line | None = None) -> Finding:
    """The finding as one of this layer. `line` is where to make the change, if not where the layer was made."""
    line = line or (layer.line if layer else None)
    source, code = (line.source, line.code) if line else (None, None)
    return replace(finding, layer=layer.path if layer else None, source=source, code=code)


class UnjudgedError(Exception):
    """A rule can't judge this run. The message says why, and what to record."""


#: Tells for each point of a trend whether something holds for all of its records.
Condition = Callable[[Trend], Array]

LEARNING = ("train", "other")
ANY_MODE = ("train", "other", "eval", "predict")

_FEWEST_POINTS = 5
_PATIENCE = 20
#: Longer than for a finished run: a warm-up or gradient accumulation looks like a stall until it ends.
_LIVE_PATIENCE = 200


@dataclass(frozen=True)
class Suspect:
    """A finding, with what its rule leaves to be done."""

    finding: Finding
    #: It began at the step from which this holds to the end. Those of all taps are looked up together.
    onset: tuple[Series, Condition] | None = None
    #: The rules whose findings it may follow from, in place of its own rule's.
    follows: Collection[str] | None = None
    #: The rule has chosen its layer and line. Otherwise they are those of its tap.
    is_located: bool = False
    #: Why it may be harmless. It is then a finding only together with a cause or a symptom that is not in doubt.
    doubt: str | None = None


@dataclass(frozen=True, eq=False)
class Series:
    """One backward pass of one tap in one mode."""

    name: str
    backward: int
    mode: str
    tap: TapInfo
    trend: Trend

    @property
    def role(self) -> Role:
        return self.tap.role

    @property
    def label(self) -> str:
        return label(self.name, self.backward)

    def finding(self, step: float, message: str, advice: str) -> Finding:
        """`@rule` fills in the rule's name, the layer and the line."""
        return Finding("", self.name, int(step), message, advice, self.mode, self.backward)

    def since(self, holds: Condition, message: str, advice: str) -> Suspect:
        """A finding at the exact step from which `holds` is true to the end, which may lie inside a merged point."""
        return Suspect(self.finding(0, message, advice), onset=(self, holds))


@dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    """One model's part of a run, or all of a run that describes no model."""

    history: History
    patience: int  # steps for which nothing must happen before that is a fault
    live: bool  # training is still going on
    #: Its own among the history's, by label and in the order of computation.
    taps: Mapping[str, TapInfo]
    #: The names of those that have fingerprints, and so may have no trend.
    fingerprinted: Collection[str]
    model: ModelDescription | None
    #: All of the run's, itself among them.
    contexts: Sequence[Context]
    _known: dict[object, Any] = field(default_factory=dict)

    @property
    def prefix(self) -> str:
        return self.model.prefix if self.model else ""

    @property
    def label(self) -> str | None:
        return self.model.label if self.model else None

    @functools.cached_property
    def steps(self) -> Span | None:
        """The first and the last step of its training."""
        series = list(self.series(Role.LOSS, Role.WEIGHT_GRADIENT, Role.LEARNING_RATE)) or list(self.series())
        trends = [one.trend for one in series if one.mode == "train"] or [one.trend for one in series]
        if not trends:
            return None
        return int(min(t["first_step"][0] for t in trends)), int(max(t["last_step"][-1] for t in trends))

    def once(self, compute: Callable[[Context], _Result]) -> _Result:
        """`compute(self)`, for what several rules need."""
        if compute not in self._known:
            self._known[compute] = compute(self)
        return self._known[compute]  # type: ignore[no-any-return]

    def series(self, *roles: Role, modes: Sequence[str] = LEARNING) -> Iterator[Series]:
        """The taps with these roles, or all, in the order of computation; each in its first of `modes`."""
        for name, tap in self.taps.items():
            if (not roles or tap.role in roles) and (series := self.find(name, modes)):
                yield series

    def find(self, name: str, modes: Sequence[str] = LEARNING) -> Series | None:
        for mode in modes:
            if (trend := self.history.trends.get((name, mode))) is not None:
                return Series(*self.history.sources[name], mode, self.history.taps[name], trend)
        return None

    def layer_of(self, tap: str) -> LayerDescription | None:
        """Where the run describes no model, a watch's names and roles tell the path."""
        if self.model is not None:
            return self.model.layer_of(tap)
        role = self.taps[tap].stored_role if tap in self.taps else None
        parts = {"weight_grad": 2, "update": 2, "output_grad": 2, "weight": 1, "output": 1}.get(role or "")
        path = "/".join(tap.split("/")[:-parts]) if parts else ""
        return LayerDescription(path, "Layer", "Layer") if path else None

    def is_long(self, trend: Trend, times: float = 1) -> bool:
        """Whether the trend spans enough steps for the absence of something to count."""
        if len(trend) < _FEWEST_POINTS and trend["records"].sum() < self.patience:
            return False
        return bool(trend["last_step"][-1] - trend["first_step"][0] + 1 >= self.patience * times)

    def require_long(self, series: Iterable[Series], times: float = 1) -> None:
        """Ends the rule as one that could not judge, unless one of these is long enough."""
        trends = [one.trend for one in series]
        if not any(self.is_long(trend, times) for trend in trends):
            raise UnjudgedError(too_few_steps(trends, self.patience * times, self.history.replicas))

    def lasting(self, series: Series, holds: Condition) -> Trend | None:
        """The points from which `holds` is true to the end of the run, if that is long."""
        stretch = final_stretch(series.trend, holds)
        return stretch if len(stretch) and self.is_long(stretch) else None

    def steps_of(self, points: Sequence[tuple[Series, int]]) -> list[Trend]:
        """One point of each of these trends, taken apart into its steps."""
        spans: dict[str, dict[str, Span]] = defaultdict(dict)
        for series, point in points:
            if (trend := series.trend)["at"][point] < trend["until"][point]:
                span = int(trend["first_step"][point]), int(trend["last_step"][point])
                spans[series.mode][series.label] = span
        found = {mode: self.history.exact(mode, own) for mode, own in spans.items()}
        return [
            found.get(series.mode, {}).get(series.label, series.trend.part(slice(point, point + 1)))
            for series, point in points
        ]

    def values(self, wanted: Iterable[tuple[Series, Array]]) -> Iterator[tuple[str, Array]]:
        """The dense values of each of these taps at its own steps, with the tap's name. They are read together."""
        spans: dict[str, dict[str, list[Span]]] = defaultdict(dict)
        for series, steps in wanted:
            if len(steps):
                spans[series.mode][series.name] = [(int(step), int(step)) for step in steps]
        for mode, own in spans.items():
            records = self.history.records_in(mode, own)
            yield from ((one.name, one.value) for one in records if isinstance(one.value, np.ndarray))

    def onsets(self, lasting: Sequence[tuple[Series, Condition]]) -> list[int]:
        """For each, the exact step from which its condition is true to the end."""
        starts = [len(series.trend) - len(final_stretch(series.trend, holds)) for series, holds in lasting]
        before = self.steps_of(
            [(one, max(start - 1, 0)) for (one, _), start in zip(lasting, starts, strict=True)]
        )
        found = []
        for (series, holds), start, steps in zip(lasting, starts, before, strict=True):
            inside = final_stretch(steps, holds) if start else steps.part(slice(0))
            found.append(int(inside["first_step"][0] if len(inside) else series.trend["first_step"][start]))
        return found


def contexts_of(history: History, *, live: bool) -> list[Context]:
    """One for each watched model that has records, and one more if some taps belong to none of several."""
    models: list[ModelDescription | None] = [*history.run.models]
    names: dict[int, list[str]] = defaultdict(list)
    for name in dict.fromkeys([*history.taps, *sorted(history.fingerprinted)]):
        claims = [
            (len(model.prefix), model.layer_of(name) is not None, -place)
            for place, model in enumerate(models)
            if model and name.startswith(model.prefix)
        ]
        names[-max(claims)[2] if claims else 0 if len(models) == 1 else len(models)].append(name)
    contexts: list[Context] = []
    for place, own in sorted(names.items()) or [(0, [])]:
        model = [*models, None][place]
        # Weights stand still between the updates of an optimizer that accumulates gradients.
        pauses = [
            one.settings.get("gradient_accumulation_steps", 0) for one in (model.optimizers if model else ())
        ]
        context = Context(
            history=history,
            live=live,
            patience=max(_LIVE_PATIENCE if live else _PATIENCE, 3 * int(max(pauses, default=0))),
            taps={name: history.taps[name] for name in own if name in history.taps},
            fingerprinted=history.fingerprinted.intersection(own),
            model=model,
            contexts=contexts,
        )
        contexts.append(context)
    return contexts


def too_few_steps(trends: Sequence[Trend], needed: float, replicas: int) -> str:
    longest = max(trends, key=lambda trend: trend["last_step"][-1] - trend["first_step"][0])
    steps = int(longest["last_step"][-1] - longest["first_step"][0] + 1)
    if (calls := longest["records"].sum() / max(replicas, 1) / steps) >= _FEWEST_POINTS:
        return (
            f"Each of the {steps} steps is one call that trains about {calls:.0f} times, and it needs {needed:.0f} "
            "steps. Train for longer, or give each call fewer steps."
        )
    if steps >= needed:
        return f"Only {len(longest)} steps were recorded, and it needs {_FEWEST_POINTS}. Record more of them."
    return f"It needs {needed:.0f} training steps, and has {steps}. Train for longer."


def final_stretch(trend: Trend, holds: Condition) -> Trend:
    """The unbroken points at the end of a trend for which `holds` is true."""
    breaks = np.flatnonzero(~holds(trend))
    return trend.part(slice(breaks[-1] + 1 if len(breaks) else 0, None))


def is_zero(trend: Trend) -> Array:
    zero: Array = trend["zeros_min"] == 1
    return zero


def is_indicator(trend: Trend) -> bool:
    """Whether the records hold only zeros and one other number, as masks and one-hot codes do."""
    total = trend.total()
    peak = max(abs(total["min"][0]), abs(total["max"][0]))
    expected = peak * np.sqrt(1 - total.zero_share[0])
    return bool(abs(total.rms[0] - expected) <= 1e-5 * expected)


def is_normalised(trend: Trend) -> bool:
    """Whether the records all have one mean above zero, as the outputs of a softmax do."""
    low, high = np.fmin.reduce(trend["mean_min"]), np.fmax.reduce(trend["mean_max"])
    within = np.fmin.reduce(trend["min"]) >= 0 and np.fmax.reduce(trend["max"]) <= 1
    return bool(within and low > 0 and high - low < 4e-3 * low)


Apply = Callable[[Context], Iterable[Finding | Suspect]]
Taps = Callable[[Context], Iterable[object]]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The arguments of `rule` say what the fields mean. Only a user's function has no `taps`."""

    name: str
    function: Apply
    taps: Taps | None = None
    order: int = 1000
    lacking: str = ""
    applies: Callable[[Context], bool] = lambda _: True
    names_cause: bool = False
    follows: Collection[str] = ()
    whole_run: bool = False
    urgent: bool = False
    doubt: Callable[[Context], str | None] = lambda _: None

    def apply(self, context: Context) -> list[Suspect]:
        """Its findings in one model, each with its step, layer and line. Raises `UnjudgedError` if it can't tell."""
        if self.taps is not None and not any(self.taps(context)):
            raise UnjudgedError(self.lacking)
        found = [one if isinstance(one, Suspect) else Suspect(one) for one in self.function(context)]
        steps = iter(context.onsets([one.onset for one in found if one.onset]))
        suspects = []
        for one in found:
            finding, follows = one.finding, self.follows if one.follows is None else one.follows
            if not (one.is_located or finding.layer or finding.source):
                finding = located(finding, context.layer_of(finding.name))
            finding = replace(
                finding,
                rule=finding.rule or self.name,
                step=next(steps) if one.onset else finding.step,
                model=context.label,
            )
            suspects.append(Suspect(finding, follows=follows, doubt=one.doubt or context.once(self.doubt)))
        return suspects


def needs(what: str, record: str = '"health"') -> str:
    """A rule's `lacking`."""
    return f"The run has no {what}. Record it with what={record}."


def rule(
    *,
    taps: Taps,
    order: int,
    lacking: str = "The run has no tap that it judges.",
    applies: Callable[[Context], bool] = lambda _: True,
    names_cause: bool = False,
    follows: Collection[str] = (),
    whole_run: bool = False,
    urgent: bool = False,
    doubt: Callable[[Context], str | None] = lambda _: None,
) -> Callable[[Apply], Rule]:
    """Makes a rule of a function that yields findings. `dead_units` becomes the rule `dead-units`.

    Args:
        taps: gives the taps that it judges.
        order: findings of one step are listed by this. Give a cause a lower number than its symptoms.
        lacking: what the user is told if there are no such taps.
        applies: tells whether the fault can occur at all, which one of replicas can't on one device.
        names_cause: it finds causes, and not only signs of them.
        follows: the rules whose findings explain its own, if they began no later. All have a lower `order`.
        whole_run: its findings are of the run as a whole, so a cause that began later explains them too.
        urgent: it is cheap and reports once, so during training it runs at every flush until it fires.
        doubt: tells why its findings in this model may be harmless, if they may. See `Suspect.doubt`.
    """

    def decorate(function: Apply) -> Rule:
        return Rule(
            name=function.__name__.replace("_", "-"),
            function=function,
            taps=taps,
            order=order,
            lacking=lacking,
            applies=applies,
            names_cause=names_cause,
            follows=follows,
            whole_run=whole_run,
            urgent=urgent,
            doubt=doubt,
        )

    return decorate
