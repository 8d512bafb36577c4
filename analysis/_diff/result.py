"""What `capture.diff` returns."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

NOTHING_COMPARED = (
    "Nothing was compared: the runs have no tap at the same mode and step, or what they kept of it can't be "
    "compared, such as fingerprints with statistics."
)


@dataclass(frozen=True)
class Difference:
    """A record that differs. `replica` is `None` where the replicas were put together to compare them.

    Example:
        >>> first = capture.diff("runs/a", "runs/diverged").first
        >>> first.name, first.mode, first.step, first.replica
        ('dense/output', 'train', 2, 0)
    """

    name: str
    mode: str
    step: int
    call: int
    replica: int | None
    message: str
    backward: int = 0

    def __str__(self) -> str:
        mode = "" if self.mode in ("train", "other") else f"{self.mode} "
        call = f", call {self.call}" if self.call else ""
        call += f", backward {self.backward}" if self.backward else ""
        replica = f", replica {self.replica}" if self.replica else ""
        return f"{self.name!r} at {mode}step {self.step}{call}{replica}: {self.message}"


@dataclass(frozen=True, eq=False, repr=False)
class Diff:
    """How two runs compare. `capture.diff` returns one.

    `first` is the earliest record that differs, in the order of computation, or `None`. `taps` has a row
    for each tap of both runs, and `only_a` and `only_b` name the others. `by_statistics` counts the records that
    were compared by their statistics alone, because a run did not keep their values.

    Example:
        >>> result = capture.diff("runs/a", "runs/diverged")
        >>> result.taps[["name", "compared", "differing"]].values.tolist()
        [['dense/output', 3, 1], ['batch/loss', 3, 0]]
    """

    first: Difference | None
    taps: pd.DataFrame
    only_a: list[str]
    only_b: list[str]
    rtol: float
    atol: float
    by_statistics: int = 0

    @property
    def compared(self) -> int:
        """How many records were compared."""
        return int(self.taps["compared"].sum())

    def __repr__(self) -> str:
        within = f"rtol={self.rtol:g}, atol={self.atol:g}"
        if self.first is not None:
            differing = int((self.taps["differing"] > 0).sum())
            lines = [
                f"The runs first differ in {self.first}",
                f"{differing} of {len(self.taps)} taps differ ({within}).",
            ]
        elif self.compared:
            lines = [f"No difference in {self.compared:,} records of {len(self.taps)} taps ({within})."]
        else:
            lines = [NOTHING_COMPARED]
        if self.by_statistics:
            lines.append(
                f"{self.by_statistics:,} records had no values in one run or both, so only "
                "their statistics were compared."
            )
        if unmatched := int(self.taps["unmatched"].sum()):
            lines.append(f"{unmatched:,} records had nothing to be compared with.")
        for label, names in (("first", self.only_a), ("second", self.only_b)):
            if names:
                more = f" and {len(names) - 5} more" if len(names) > 5 else ""
                lines.append(f"Only in the {label} run: {', '.join(map(repr, names[:5]))}{more}.")
        return "\n".join(lines)
