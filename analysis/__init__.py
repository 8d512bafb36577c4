"""Reading stored runs. It is installed as `capture._analysis`, and users reach it through `capture`."""

from capture._analysis._checks.finding import Finding
from capture._analysis._checks.live import LiveCheck as live_check
from capture._analysis._checks.offline import check
from capture._analysis._diff.result import Diff, Difference
from capture._analysis._diff.runs import diff
from capture._analysis._export.formats import export
from capture._analysis._export.live_events import LiveEvents as live_events
from capture._analysis._opening import kept_steps_of
from capture._analysis._report.file import report
from capture._analysis._run import Run, open

__all__ = [
    "Diff",
    "Difference",
    "Finding",
    "Run",
    "check",
    "diff",
    "export",
    "kept_steps_of",
    "live_check",
    "live_events",
    "open",
    "report",
]
