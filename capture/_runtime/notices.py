"""What a worker tells the others, and later attempts, through the store."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from capture._transport.protocol import Transport

_EPOCHS = 256  # the latest that are remembered


class Notices:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._own: dict[str, Any] = {"epochs": transport.earlier_notice.get("epochs", {})}
        self._lock = threading.Lock()

    def raise_alarm(self, mode: str, step: int) -> None:
        self._post(alarm=[mode, step])

    def alarms(self) -> set[tuple[str, int]]:
        """The steps at which other workers have found a NaN or Inf."""
        return {tuple(notice["alarm"]) for notice in self._transport.notices() if "alarm" in notice}

    def mark_closing(self) -> None:
        """Notes that this worker has raised any alarm that it will."""
        self._post(closing=True)

    def count_closing(self) -> int:
        """Of the other workers."""
        return sum("closing" in notice for notice in self._transport.notices())

    def request_steps(self, steps: list[int]) -> None:
        """Has the other workers store their shares of the steps that this one has kept for replay."""
        self._post(replay=steps)

    def requested_steps(self) -> set[int]:
        return {step for notice in self._transport.notices() for step in notice.get("replay", ())}

    def mark_patched(self, names: list[str]) -> None:
        """Notes that `capture.patch` has changed these values while the run was recorded."""
        if not set(names) <= set(known := self._own.get("patched", ())):
            self._post(patched=sorted({*known, *names}))

    def mark_epoch(self, epoch: int, next_steps: Mapping[str, int]) -> None:
        """Notes each mode's step at the start of `epoch`, which the records don't show when steps are sampled."""
        others = [item for item in self._own["epochs"].items() if item[0] != str(epoch)]
        self._post(epochs=dict([*others[1 - _EPOCHS :], (str(epoch), dict(next_steps))]))

    def steps_at(self, epoch: int) -> dict[str, int] | None:
        return self._own["epochs"].get(str(epoch))  # type: ignore[no-any-return]

    def _post(self, **news: Any) -> None:
        with self._lock:
            self._own = self._own | news
            self._transport.post(self._own)
