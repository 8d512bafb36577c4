"""`checks=`: the chief judges the stored run while it grows, and once more at its end."""

from __future__ import annotations

from collections import defaultdict

from capture._core.errors import FindingError
from capture._runtime.diagnostics import Periodic, listing
from capture._runtime.stages import Stage, StageContext


class LiveChecks(Stage):
    order = 50

    @staticmethod
    def is_needed(context: StageContext) -> bool:
        return context.options.checks is not None and context.worker == 0

    def __init__(self, context: StageContext) -> None:
        from capture._analysis.checks import LiveCheck

        super().__init__(context)
        options = context.options
        self._find = LiveCheck(context.path, options.checks, options.storage_options)
        self.periodic = Periodic("capture-check", options.flush_every, self.finish, context.diagnostics)

    def finish(self) -> None:
        by_rule = defaultdict(list)
        for finding in self._find():
            if finding.cause is None:  # its cause has been reported, or is among these
                by_rule[finding.rule].append(finding)
        for first, *others in by_rule.values():  # one fault often shows in dozens of taps
            error = FindingError(first, f" Also in {listing(one.name for one in others)}." if others else "")
            self.context.diagnostics.report((first.rule, first.name), error, self.context.options.on_finding)
