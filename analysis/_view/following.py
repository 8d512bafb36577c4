"""Keeps a run's history and findings up to date while the run is written."""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from capture._analysis._catalog import Query
from capture._analysis._checks.rules import choose, ignorer
from capture._analysis._filters import Interval
from capture._analysis._history import History
from capture._analysis._report.packing import Document
from capture._analysis._report.series import history_of
from capture._analysis._report.summary import findings, summary
from capture._analysis._run import Run

_LEAST_PAUSE = 0.5  # seconds
#: A refresh is followed by a pause this many times as long, so that it leaves the machine to training.
_PAUSE_RATIO = 4


@dataclass(frozen=True)
class Snapshot:
    """The run at one moment. Nothing changes it, so requests read it with no lock."""

    version: int
    history: History
    summary: Document


class Follower:
    """It reads the run only when it is asked, so a viewer that nobody looks at costs nothing."""

    def __init__(self, run: Run, ignore: Iterable[str] = ()) -> None:
        self._rules = choose(True)
        self._ignored = ignorer(ignore, self._rules)
        self._lock, self._due = threading.Lock(), 0.0
        self._earlier, self._written = _earlier_attempts(run), _written(run)
        self.snapshot = self._snapshot(1, history_of(run), quiet=False)

    def refresh(self) -> None:
        """Takes in what is new, unless another thread is doing so or just has. An error changes nothing."""
        if time.monotonic() < self._due or not self._lock.acquire(blocking=False):
            return
        start = time.monotonic()
        try:
            self._refresh()
            # Only after a success, so that a run that can't be read gives its error at every request.
            self._due = time.monotonic() + max(_LEAST_PAUSE, _PAUSE_RATIO * (time.monotonic() - start))
        finally:
            self._lock.release()

    def _refresh(self) -> None:
        old = self.snapshot
        run = copy.copy(old.history.run)
        run.refresh()
        if (written := _written(run)) == self._written:
            return
        earlier = _earlier_attempts(run)
        # A trend can't give records back, so it is made anew when some of its records are no longer shown.
        same = (
            earlier == self._earlier
            and old.history.run._catalog.inventory.missing == run._catalog.inventory.missing
        )
        history = old.history.continued(run) if same else history_of(run)
        self.snapshot, self._earlier = self._snapshot(old.version + 1, history, quiet=True), earlier
        self._written = written

    def _snapshot(self, version: int, history: History, *, quiet: bool) -> Snapshot:
        history.update(quiet=quiet)
        found = findings(history, self._rules, self._ignored)
        return Snapshot(version, history, summary(history, self._rules, found) | {"version": version})


def _written(run: Run) -> tuple[object, ...]:
    """Changes whenever the page would. A cause is stored after the last record."""
    inventory = run._catalog.inventory
    return inventory.run_id, run._catalog.commits, inventory.statuses, inventory.missing, run.cause


def _earlier_attempts(run: Run) -> tuple[str, int, int]:
    """Changes when the run is overwritten or resumed, and as the latest attempt replaces earlier steps."""
    records = 0
    if run.attempts > 1:
        records = sum(
            map(len, run._catalog.scan(Query(filters={"attempt": Interval(0, run.attempts - 2)}), ["step"]))
        )
    return run._catalog.inventory.run_id, run.attempts, records
