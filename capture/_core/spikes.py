"""Tells, step by step, whether a loss has jumped far above its recent course. docs/reference/replay.md has the rule."""

from __future__ import annotations

import heapq
import math
import statistics
from collections import deque

#: The course is that of `_LEVEL` steps which ended `_LAG` or more steps ago, so a gradual rise counts whole.
_LEVEL, _LAG = 16, 8
_MEMORY = 128  # times `_LAG` steps, for which a rise that was no spike still counts as noise
#: A loss that stays high for this many steps has a new course.
SETTLING_STEPS = 32


class SpikeDetector:
    def __init__(self) -> None:
        #: The median of the recent course.
        self.usual = math.nan
        self._limit = math.inf
        self._first = math.nan
        self._course: deque[float] = deque(maxlen=_LEVEL)
        self._latest: list[float] = []
        self._rises: deque[float] = deque(maxlen=_MEMORY)
        self._settling = self._calm_steps = 0

    def add(self, loss: float, *, may_jump: bool = False) -> bool:
        """Whether a spike begins with this loss. With `may_jump`, as on other data, a jump begins a new course."""
        if not math.isfinite(loss):
            return False
        self._settling, was_calm = max(self._settling - 1, 0), not self._settling
        self._calm_steps = self._calm_steps + 1 if loss <= self._limit else 0
        if self._calm_steps:
            self._settling *= self._calm_steps < _LAG
            self._latest.append(loss)
            if len(self._latest) == 2 * _LAG:
                self._update()
            return False
        if may_jump or not (was_calm or self._settling):
            self._limit, self._settling = math.inf, 0
            for held in (self._course, self._latest, self._rises):
                held.clear()
            return False
        if was_calm:
            self._settling = SETTLING_STEPS
        return was_calm

    def _update(self) -> None:
        older, self._latest = self._latest[:_LAG], self._latest[_LAG:]
        self._course.extend(older)
        self.usual = usual = statistics.median(self._course)
        if math.isnan(self._first):
            self._first = abs(usual)
        # The falling start of a run is no noise, so a rise is measured from the lowest of the steps just before it.
        self._rises.append(max(loss - min(older[: place + 1]) for place, loss in enumerate(older)))
        if len(self._course) == _LEVEL:
            noise = heapq.nlargest(2, self._rises)[
                -1
            ]  # or one jump among the first steps would hide all others
            worth_telling = min(self._first / 10, 100 * max(abs(usual), noise))
            self._limit = usual + max(3 * noise, abs(usual) / 4, worth_telling)
