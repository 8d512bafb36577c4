"""Reading stored runs. Users reach all of it through `capture`."""

from analysis._checks.finding import Finding
from analysis._checks.live import live_check
from analysis._checks.offline import check
from analysis._diff.result import Diff, Difference
from analysis._diff.runs import diff
from analysis._export.formats import export
from analysis._opening import matching
from analysis._report.page import report
from analysis._run import Run, open
from analysis._totals import totals

__all__ = [
    "Diff",
    "Difference",
    "Finding",
    "Run",
    "check",
    "diff",
    "export",
    "live_check",
    "matching",
    "open",
    "report",
    "totals",
]
