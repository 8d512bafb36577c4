"""`flight=`: holds the last steps in memory until something goes wrong."""

from __future__ import annotations

import time
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from capture._core.record import MODES
from capture._runtime.notices import LINGER_BYTES, LINGER_SECONDS
from capture._runtime.stages import Drained, Stage, StageContext, TapBlock
from capture._runtime.steps import StepId


@dataclass
class _HeldStep:
    time: float
    blocks: list[TapBlock] = field(default_factory=list)
    nbytes: int = 0
    released: bool = False


class FlightRecorder(Stage):
    """Each mode has its own last steps, and so has each tap outside any step, since it counts its own."""

    order = 40

    @staticmethod
    def is_needed(context: StageContext) -> bool:
        return context.options.flight is not None

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._steps, self._has_peers = context.options.flight or 0, context.workers > 1
        self._tracks: dict[tuple[str, str | None], dict[int, _HeldStep]] = {}
        #: The steps up to each of these are released, now or when this worker gets there.
        self._alarms: deque[StepId] = deque()
        self._heard: set[StepId] = set()
        self._withheld: Counter[str] = Counter()  # now, or until they were too old

    def withheld(self) -> Counter[str]:
        return self._withheld

    def start(self) -> None:
        self.context.notices.listen()

    def process(self, drained: Drained) -> None:
        news = self.context.notices.alarms - self._heard
        self._alarms += news
        self._heard |= news
        if drained.first_nonfinite is not None:
            self._alarms.append(drained.first_nonfinite)
            self._alert_peers(drained.first_nonfinite)
        out: list[TapBlock] = []
        for whole in drained.blocks:
            name, keys = whole.block.name, whole.block.keys
            for mode, step in dict.fromkeys(keys[["mode", "step"]].tolist()):
                # A copy, or one small record would keep a whole drain in memory.
                piece = whole.take(np.flatnonzero((keys["mode"] == mode) & (keys["step"] == step)))
                track = self._tracks.setdefault((MODES[mode], name if MODES[mode] == "other" else None), {})
                held = track.setdefault(step, _HeldStep(time.monotonic()))
                (out if held.released else held.blocks).append(piece)
                held.nbytes += piece.block.nbytes
                self._withheld[name] += 0 if held.released else len(piece.block)
        for mode, step in self._alarms.copy():
            if any(key[0] == mode and max(track) >= step for key, track in self._tracks.items()):
                self._alarms.remove((mode, step))
                out += self._release((mode, step))
        for track in self._tracks.values():
            self._forget(track)
        drained.blocks = out + (self._release(None) if drained.flush else [])

    def stop(self, failed_at: StepId | None) -> None:
        notices = self.context.notices
        notices.stop_listening(
            clean=failed_at is None, needless=lambda: not self._tracks or bool(notices.alarms)
        )
        if failed_at is not None:
            self._alert_peers(failed_at)

    def _alert_peers(self, step: StepId) -> None:
        """Has the other workers write their last steps, unless one of them has asked for that first."""
        if self._has_peers and not self.context.notices.alarms:
            self.context.notices.raise_alarm(*step)

    def _release(self, until: StepId | None) -> list[TapBlock]:
        """The last steps of every track; in the mode of `until`, the last up to that step."""
        out: list[TapBlock] = []
        for (mode, _), track in self._tracks.items():
            numbers = [n for n in sorted(track) if until is None or mode != until[0] or n <= until[1]]
            for number in numbers[-self._steps :]:
                held = track[number]
                out += held.blocks
                for one in held.blocks:
                    self._withheld[one.block.name] -= len(one.block)
                held.blocks, held.nbytes, held.released = [], 0, True
        return out

    def _forget(self, track: dict[int, _HeldStep]) -> None:
        spare = LINGER_BYTES if self._has_peers else -1
        oldest = time.monotonic() - LINGER_SECONDS
        for number in list(track)[: -self._steps][::-1]:
            spare -= track[number].nbytes + 4096
            if spare < 0 or track[number].time < oldest:
                del track[number]
