"""Checks a run again and again while it is written."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from capture._analysis._checks.finding import Finding
from capture._analysis._checks.offline import apply
from capture._analysis._checks.rules import Checks, choose
from capture._analysis._history import History
from capture._analysis._opening import RunLike, as_run
from capture._core.errors import CaptureWarning
from capture._store.layout import OverwrittenError

#: Longer than for a finished run: a warm-up or gradient accumulation looks like a stall until it ends.
_PATIENCE = 200
#: Rules that are not urgent run when the run has grown by this share, so their cost shrinks over time.
_GROWTH = 0.02


class LiveCheck:
    """A function to call every few seconds. It reads only new records, and returns only new findings.

    Bad `checks` are refused as it is made, before the run exists.
    """

    def __init__(
        self, path: RunLike, checks: Checks, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._rules = choose(checks)
        self._path, self._storage_options = path, storage_options
        self._history: History | None = None
        self._checked_records = 0
        self._reported: set[tuple[str, str]] = set()

    def __call__(self) -> list[Finding]:
        if self._history is None:
            run = as_run(self._path, self._storage_options)
            # The fault that ended an earlier attempt must not stop this one.
            self._history = History(run, where={"attempt": run.attempts - 1})
        history = self._history
        try:
            history.run._refresh_same_run()
        except OverwrittenError:
            return []  # the records are another job's now, and the writer says so
        if not history.update(quiet=True):
            return []
        everything = history.records >= self._checked_records * (1 + _GROWTH)
        if everything:
            self._checked_records = history.records
        new = []
        for rule in [rule for rule in self._rules if everything or rule.urgent or rule.taps is None]:
            try:
                findings = apply(rule, history, _PATIENCE)
            except OSError:
                continue  # the store may answer next time
            except Exception as error:
                # A mistake in one check must not end a week of training, or the other checks.
                self._rules.remove(rule)
                message = f"The check {rule.name} raised {error!r}, and will not run again in this session."
                warnings.warn(message, CaptureWarning, stacklevel=2)
                continue
            if findings and rule.urgent:
                self._rules.remove(rule)  # these report only the first of their kind
            for finding in findings:
                if (finding.rule, finding.name) not in self._reported:
                    self._reported.add((finding.rule, finding.name))
                    new.append(finding)
        return new
