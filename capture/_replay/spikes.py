"""The keeper's part in a loss spike: notices one, and gathers the batches that follow it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from capture._core.spikes import SETTLING_STEPS, SpikeDetector
from capture._replay.compiles import Compiled
from capture._replay.window import Window
from capture._store.replay import KeptStep, StepInputs

MOST_SPIKES = 3
#: The steps before a spike that are held with it, if there were that many. `explain` looks for its cause among them.
STEPS_BEFORE = 16
_MOST_BYTES = 1 << 30  # of the batches after one


@dataclass
class _Aftermath:
    number: int
    window: Window | None  # that of its latest step
    steps: list[StepInputs] = field(default_factory=list)

    def extend(self, windows: Sequence[Window]) -> bool:
        """Takes the steps that have finished since the last call. Returns whether it has all that it can get."""
        places = [place for place, window in enumerate(windows) if window is self.window]
        for window in windows[places[0] :] if places else ():
            if window is not self.window and not window.continues:
                return True
            self.window, latest = window, self.steps[-1].number if self.steps else self.number
            for number in sorted(n for n, step in window.steps.items() if n > latest and step.judged):
                try:
                    self.steps.append(window.inputs(number))
                except LookupError:
                    return True
                if len(self.steps) == SETTLING_STEPS or self.part().nbytes >= _MOST_BYTES:
                    return True
        return not places

    def part(self) -> KeptStep:
        return KeptStep(self.number, "later", [], self.steps, "spike")


class Spikes:
    def __init__(self) -> None:
        #: For each that has been kept, its model or function.
        self.kept: dict[int, Compiled] = {}
        self._detectors: weakref.WeakKeyDictionary[object, SpikeDetector] = weakref.WeakKeyDictionary()
        self._open: list[_Aftermath] = []

    def begins(self, window: Window, number: int) -> bool:
        """Whether a spike that is to be kept begins at this step. It must be given each finished step in turn."""
        loss, target = window.steps[number].loss, window.compiled.target
        if loss is None or target is None or len(self.kept) >= MOST_SPIKES:
            return False
        if (detector := self._detectors.get(target)) is None:
            detector = self._detectors[target] = SpikeDetector()
        return detector.add(loss, may_jump=number in window.first_of_fit)

    def usual_loss(self, window: Window) -> float:
        target = window.compiled.target
        detector = None if target is None else self._detectors.get(target)
        return math.nan if detector is None else detector.usual

    def follow(self, window: Window, number: int) -> None:
        if number not in self.kept:
            self.kept[number] = window.compiled
            self._open.append(_Aftermath(number, window))

    def finished(self, windows: Sequence[Window], *, last: bool) -> Iterator[KeptStep]:
        """The steps after each spike, once no more of them will come."""
        for one in self._open.copy():
            if one.extend(windows) or last:
                self._open.remove(one)
                yield from [one.part()] if one.steps else []
