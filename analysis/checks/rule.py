"""What a rule is: the `Context` that it sees of a run, the `Finding`s that it yields, and the decorator `rule`.

The built-in rules are in `rules/`, and this package's `check` applies them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from capture._analysis.read.columns import label
from capture._analysis.read.history import History
from capture._analysis.read.roles import Role, TapInfo
from capture._analysis.read.trend import Trend
from capture._core.record import Array


@dataclass(frozen=True)
class Finding:
    """One fault in one tap. `capture.check` returns these, and a check of your own yields them.

    Args:
        rule: The name of the rule that found it.
        name: The tap.
        step: The first step that shows the fault, counted in `mode`.
        message: The evidence.
        advice: What to try.
        mode: "train", "eval", "predict" or "other".
        backward: The backward pass, for a gradient that has several.
        replica: The replica, where one record shows the fault.
        call: Which of the tap's calls in that step made the record.
        rows: The places along that record's first axis that are at fault.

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

    def __str__(self) -> str:
        mode = "" if self.mode in ("train", "other") else f"{self.mode} "
        when = "" if self.step is None else f" at {mode}step {self.step}"
        backward = f", backward {self.backward}" if self.backward else ""
        return f"{self.rule}: {self.name!r}{when}{backward}: {self.message} {self.advice}".rstrip()


#: Tells for each point of a trend whether something holds for all of its records.
Condition = Callable[[Trend], Array]

LEARNING = ("train", "other")
ANY_MODE = ("train", "other", "eval", "predict")

_FEWEST_POINTS = 5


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

    def finding(self, step: float, message: str, advice: str) -> Finding:
        """`@rule` fills in the rule's name."""
        return Finding("", self.name, int(step), message, advice, self.mode, self.backward)


@dataclass(frozen=True)
class Context:
    history: History
    patience: int  # steps for which nothing must happen before that is a fault

    def series(self, *roles: Role, modes: Sequence[str] = LEARNING) -> Iterator[Series]:
        """The taps with these roles, or all, in the order of computation; each in its first of `modes`."""
        for name, tap in self.history.taps.items():
            if (not roles or tap.role in roles) and (series := self.find(name, modes)):
                yield series

    def find(self, name: str, modes: Sequence[str] = LEARNING) -> Series | None:
        for mode in modes:
            if (trend := self.history.trends.get((name, mode))) is not None:
                return Series(*self.history.sources[name], mode, self.history.taps[name], trend)
        return None

    def is_long(self, trend: Trend, times: float = 1) -> bool:
        """Whether the trend spans enough steps for the absence of something to count."""
        if len(trend) < _FEWEST_POINTS and trend["records"].sum() < self.patience:
            return False
        return bool(trend["last_step"][-1] - trend["first_step"][0] + 1 >= self.patience * times)

    def lasting(self, series: Series, holds: Condition) -> Trend | None:
        """The points from which `holds` is true to the end of the run, if that is long."""
        stretch = final_stretch(series.trend, holds)
        return stretch if len(stretch) and self.is_long(stretch) else None

    def onset(self, series: Series, holds: Condition) -> int:
        """The exact step from which `holds` is true to the end. It may lie inside a merged point."""
        trend = series.trend
        start = len(trend) - len(final_stretch(trend, holds))
        if start and trend["at"][start - 1] < trend["until"][start - 1]:
            inside = final_stretch(self.steps_of(series, start - 1), holds)
            if len(inside):
                return int(inside["first_step"][0])
        return int(trend["first_step"][start])

    def steps_of(self, series: Series, point: int) -> Trend:
        """One point of a trend, taken apart into its steps."""
        trend = series.trend
        if trend["at"][point] == trend["until"][point]:
            return trend.part(slice(point, point + 1))
        first, last = int(trend["first_step"][point]), int(trend["last_step"][point])
        return self.history.exact(label(series.name, series.backward), series.mode, first, last)


def final_stretch(trend: Trend, holds: Condition) -> Trend:
    """The unbroken points at the end of a trend for which `holds` is true."""
    breaks = np.flatnonzero(~holds(trend))
    return trend.part(slice(breaks[-1] + 1 if len(breaks) else 0, None))


def is_indicator(trend: Trend) -> bool:
    """Whether the records hold only zeros and one other number, as masks and one-hot codes do."""
    total = trend.total()
    peak = max(abs(total["min"][0]), abs(total["max"][0]))
    return bool(np.isclose(total.rms[0], peak * np.sqrt(1 - total.zero_share[0]), rtol=1e-5, atol=0))


def is_normalised(trend: Trend) -> bool:
    """Whether the records all have one mean above zero, as the outputs of a softmax do."""
    total = trend.total()
    low, high = total["mean_min"][0], total["mean_max"][0]
    return bool(total["min"][0] >= 0 and low > 0 and high - low < 4e-3 * low and total["max"][0] <= 1)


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
