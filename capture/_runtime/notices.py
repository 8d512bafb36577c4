"""What a worker tells the others, and later attempts, through the store.

Each worker has one notice, which it rewrites. One thread listens to the others' for all stages that care: the flight
recorder for their alarms, and replay for the steps that they have kept.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from capture._core.description import ModelDescription, to_json
from capture._core.options import Options
from capture._runtime.diagnostics import Diagnostics, Periodic
from capture._transport.protocol import Transport

_EPOCHS = 256  # the latest that are remembered
#: A notice takes a moment to arrive, so what it may ask for lingers this long, within this much memory.
LINGER_SECONDS, LINGER_BYTES = 10.0, 256 << 20
_LISTEN_SECONDS = 0.5  # between looks at the other workers' notices


class Notices:
    def __init__(
        self, transport: Transport, *, workers: int, options: Options, diagnostics: Diagnostics
    ) -> None:
        #: What has been heard so far: the steps at which other workers have found a NaN or Inf, and those that they
        #: have kept for replay, each with the time at which that was first heard.
        self.alarms: set[tuple[str, int]] = set()
        self.requests: dict[int, float] = {}
        self.spikes: set[int] = set()  # among those
        self._transport, self._peers = transport, workers - 1
        #: How long a worker that is still running may take to look at its steps.
        self._lag = min(options.flush_every / 2, options.stall_timeout)
        self._own: dict[str, Any] = {"epochs": transport.earlier_notice.get("epochs", {})}
        self._models: dict[int, dict[str, Any]] = {}
        self._lock = threading.Lock()
        self._closing_since: float | None = None
        self._listener = Periodic("capture-listen", _LISTEN_SECONDS, self._look, diagnostics)

    def listen(self) -> None:
        """Keeps `alarms` and `requests` up to date from now on."""
        if self._peers and not self._listener.is_alive():
            self._listener.start()

    def stop_listening(self, *, clean: bool, needless: Callable[[], bool]) -> None:
        """Looks a last time. A worker that ends well first waits for the others to be closing too, unless that is
        `needless`, since they may not have looked at their last steps yet. All who wait share one deadline.
        """
        if self._peers:
            self._listener.stop()
            deadline = self.mark_closing() + self._lag + LINGER_SECONDS if clean else 0
            while self._look() < self._peers and time.monotonic() < deadline and not needless():
                time.sleep(_LISTEN_SECONDS)

    def raise_alarm(self, mode: str, step: int) -> None:
        self._post(alarm=[mode, step])

    def mark_closing(self) -> float:
        """Notes that this worker has raised any alarm, and requested any step, that it will. Returns since when."""
        if self._closing_since is None:
            self._closing_since = time.monotonic()
            self._post(closing=True)
        return self._closing_since

    def request_steps(self, steps: list[int], spikes: list[int]) -> None:
        """Has the other workers store their shares of the steps that this one has kept, some of them as spikes."""
        self._post(replay=steps, spikes=spikes)

    def mark_kept(self, part: str) -> None:
        """Lists the file of a kept step once it is written, so that a reader notices if it goes missing."""
        self._post(kept=sorted({*self._own.get("kept", ()), part}))

    def mark_patched(self, names: list[str]) -> None:
        """Notes that `capture.patch` has changed these values while the run was recorded."""
        if not set(names) <= set(known := self._own.get("patched", ())):
            self._post(patched=sorted({*known, *names}))

    def describe(self, place: int, model: ModelDescription) -> None:
        """Stores what the session's watched model at this place is."""
        self._models[place] = to_json(model)
        self._post(models=[described for _, described in sorted(self._models.copy().items())])

    def mark_steps(self, point: str, next_steps: Mapping[str, int]) -> None:
        """Notes each mode's step at a point that a later attempt may start from, such as an epoch's number."""
        others = [item for item in self._own["epochs"].items() if item[0] != point]
        self._post(epochs=dict([*others[1 - _EPOCHS :], (point, dict(next_steps))]))

    def forget_steps(self, point: str) -> None:
        self._post(epochs={name: steps for name, steps in self._own["epochs"].items() if name != point})

    def steps_at(self, point: str) -> dict[str, int] | None:
        return self._own["epochs"].get(point)  # type: ignore[no-any-return]

    def _look(self) -> int:
        """Returns how many of the others are closing. What it has heard is replaced whole, for other threads."""
        notices, now = self._transport.notices(), time.monotonic()
        self.alarms = self.alarms | {tuple(notice["alarm"]) for notice in notices if "alarm" in notice}
        self.spikes = self.spikes | {step for notice in notices for step in notice.get("spikes", ())}
        self.requests = {step: now for notice in notices for step in notice.get("replay", ())} | self.requests
        return sum("closing" in notice for notice in notices)

    def _post(self, **news: Any) -> None:
        with self._lock:
            self._own = self._own | news
            self._transport.post(self._own)
