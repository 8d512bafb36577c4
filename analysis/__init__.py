"""Reading stored runs. Private to tf-capture: users reach what `__all__` names through `capture`."""

from analysis._checks.finding import Finding
from analysis._checks.live import LiveCheck as live_check  # noqa: F401 - for a session's `checks`
from analysis._checks.offline import check
from analysis._diff.result import Diff, Difference
from analysis._diff.runs import diff
from analysis._export.formats import export
from analysis._export.live_events import LiveEvents as live_events  # noqa: F401 - for a session's `tensorboard`
from analysis._opening import kept_steps_of  # noqa: F401 - for `replay` and `explain`
from analysis._report.file import report
from analysis._run import Run, open

__all__ = ["Diff", "Difference", "Finding", "Run", "check", "diff", "export", "open", "report"]
