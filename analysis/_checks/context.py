"""What the built-in rules see of a run, and the questions that several of them ask."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from capture._analysis._backward import label
from capture._analysis._checks.finding import Finding
from capture._analysis._history import History
from capture._analysis._roles import Role, TapInfo
from capture._analysis._trend import Trend
from capture._core.record import Array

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
