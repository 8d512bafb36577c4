"""The flight recorder: holds the last steps in memory until something goes wrong."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

import numpy as np

from capture._core.record import MODES, Block

#: Another worker's alarm takes a moment to arrive, so older steps linger this long, within this much memory.
LINGER_SECONDS, LINGER_BYTES = 10.0, 256 << 20


@dataclass
class _Step:
    time: float
    blocks: list[Block] = field(default_factory=list)
    nbytes: int = 0
    released: bool = False


class Flight:
    """Each mode has its own last steps, and so has each tap outside any step, since it counts its own."""

    def __init__(self, steps: int, *, has_peers: bool) -> None:
        self._steps, self._has_peers = steps, has_peers
        self._tracks: dict[tuple[str, str | None], dict[int, _Step]] = {}
        self._alarms: set[tuple[str, int]] = set()

    def alarm(self, mode: str, step: int) -> None:
        """Has the steps up to this one released, now or when this worker gets there."""
        self._alarms.add((mode, step))

    def hold(self, blocks: list[Block]) -> list[Block]:
        """Takes new blocks, and returns those that an alarm has released."""
        out: list[Block] = []
        for block in blocks:
            for mode, step in dict.fromkeys(block.keys[["mode", "step"]].tolist()):
                # A copy, or one small record would keep a whole drain in memory.
                piece = block.take(
                    np.flatnonzero((block.keys["mode"] == mode) & (block.keys["step"] == step))
                )
                track = self._tracks.setdefault(
                    (MODES[mode], block.name if MODES[mode] == "other" else None), {}
                )
                held = track.setdefault(step, _Step(time.monotonic()))
                (out if held.released else held.blocks).append(piece)
                held.nbytes += piece.nbytes
        for mode, step in list(self._alarms):
            if any(key[0] == mode and max(track) >= step for key, track in self._tracks.items()):
                self._alarms.remove((mode, step))
                out += self.release((mode, step))
        for track in self._tracks.values():
            self._forget(track)
        return out

    def release(self, until: tuple[str, int] | None = None) -> list[Block]:
        """The last steps of every track; in the mode of `until`, the last up to that step."""
        out: list[Block] = []
        for (mode, _), track in self._tracks.items():
            numbers = [n for n in sorted(track) if until is None or mode != until[0] or n <= until[1]]
            for number in numbers[-self._steps :]:
                held = track[number]
                out += held.blocks
                held.blocks, held.nbytes, held.released = [], 0, True
        return out

    def _forget(self, track: dict[int, _Step]) -> None:
        spare = LINGER_BYTES if self._has_peers else -1
        oldest = time.monotonic() - LINGER_SECONDS
        for number in list(track)[: -self._steps][::-1]:
            spare -= track[number].nbytes + 4096
            if spare < 0 or track[number].time < oldest:
                del track[number]
