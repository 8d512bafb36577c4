"""What a worker tells the others, and later attempts, through the store."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from capture._transport.protocol import Transport

_EPOCHS = 256  # the latest that are remembered
#: A notice takes a moment to arrive, so what it may ask for lingers this long, within this much memory.
LINGER_SECONDS, LINGER_BYTES = 10.0, 256 << 20
LISTEN_SECONDS = 0.5  # between looks at the other workers' notices


class Notices:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._own: dict[str, Any] = {"epochs": transport.earlier_notice.get("epochs", {})}
        self._lock = threading.Lock()
        self._closing_since: float | None = None

    def raise_alarm(self, mode: str, step: int) -> None:
        self._post(alarm=[mode, step])

    def alarms(self) -> set[tuple[str, int]]:
        """The steps at which other workers have found a NaN or Inf."""
        return {tuple(notice["alarm"]) for notice in self._transport.notices() if "alarm" in notice}

    def mark_closing(self) -> None:
        """Notes that this worker has raised any alarm, and requested any step, that it will."""
        if self._closing_since is None:
            self._closing_since = time.monotonic()
            self._post(closing=True)

    def wait_for_peers(self, peers: int, lag: float, needless: Callable[[], bool]) -> None:
        """Until the other workers are closing too, since they may not have looked at their last steps yet.

        `lag` is how long a worker that is still running may take to look. All who wait share one deadline.
        """
        self.mark_closing()
        assert self._closing_since is not None
        while time.monotonic() < self._closing_since + lag + LINGER_SECONDS and not needless():
            if sum("closing" in notice for notice in self._transport.notices()) == peers:
                return
            time.sleep(LISTEN_SECONDS)

    def request_steps(self, steps: list[int]) -> None:
        """Has the other workers store their shares of the steps that this one has kept for replay."""
        self._post(replay=steps)

    def requested_steps(self) -> set[int]:
        return {step for notice in self._transport.notices() for step in notice.get("replay", ())}

    def mark_kept(self, part: str) -> None:
        """Lists the file of a kept step once it is written, so that a reader notices if it goes missing."""
        self._post(kept=sorted({*self._own.get("kept", ()), part}))

    def mark_patched(self, names: list[str]) -> None:
        """Notes that `capture.patch` has changed these values while the run was recorded."""
        if not set(names) <= set(known := self._own.get("patched", ())):
            self._post(patched=sorted({*known, *names}))

    def mark_steps(self, point: str, next_steps: Mapping[str, int]) -> None:
        """Notes each mode's step at a point that a later attempt may start from, such as an epoch's number."""
        others = [item for item in self._own["epochs"].items() if item[0] != point]
        self._post(epochs=dict([*others[1 - _EPOCHS :], (point, dict(next_steps))]))

    def forget_steps(self, point: str) -> None:
        self._post(epochs={name: steps for name, steps in self._own["epochs"].items() if name != point})

    def steps_at(self, point: str) -> dict[str, int] | None:
        return self._own["epochs"].get(point)  # type: ignore[no-any-return]

    def _post(self, **news: Any) -> None:
        with self._lock:
            self._own = self._own | news
            self._transport.post(self._own)
