"""Reading stored runs. Users reach all of it through `capture`."""

from analysis._run import Run, open

__all__ = ["Run", "open"]
