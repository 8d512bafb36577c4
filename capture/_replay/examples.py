"""Establishes by experiment which examples of a batch do the harm.

A tensor's shape doesn't tell: its first axis may be anything, and batch normalization spreads one example's NaN over
all. So the step is run again on batches in which some examples stay in their places, and harmless ones stand in for
the rest. An example is named if it does the harm among harmless ones, and only if the batch does none without all such.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from capture._replay.rerun import Replay
from capture._store.replay import Share

_Outcome = TypeVar("_Outcome")


class TooManyRuns(Exception):
    pass


class Trials(Generic[_Outcome]):
    """Runs the kept step on mixes of its own examples and stand-ins, each time from the state that it began in."""

    def __init__(self, replay: Replay, run: Callable[[Sequence[Share]], _Outcome], most_runs: int) -> None:
        """The target must be in that state."""
        self._replay, self._run, self._runs_left = replay, run, most_runs
        self._state = replay.read()
        self._sources = replay.step.shares
        self._sizes = [replay.rerun.size(share) for share in self._sources]
        self.rows = range(sum(self._sizes))
        self._stand_ins: Sequence[int] = ()

    def find_stand_ins(self, is_harmless: Callable[[_Outcome], bool]) -> _Outcome | None:
        """Returns the outcome of a batch that has only stand-ins, or `None` if no harmless ones were found."""
        for self._sources, self._stand_ins in self._candidates():  # noqa: B020
            with contextlib.suppress(ValueError):  # an earlier batch may have other shapes
                if is_harmless(outcome := self.run(())):
                    return outcome
        return None

    def run(self, kept: Collection[int], swapped: int | None = None) -> _Outcome:
        """With these rows as they were, and stand-ins for the others. The row `swapped` gets another than usual."""
        if not self._runs_left:
            raise TooManyRuns
        self._runs_left -= 1
        others = self._stand_ins
        rows = [row if row in kept else others[(row + (row == swapped)) % len(others)] for row in self.rows]
        by_replica = [part.tolist() for part in np.split(np.array(rows), np.cumsum(self._sizes)[:-1])]
        shares = self._replay.rerun.select(self._sources, by_replica)
        self._replay.write(self._state)
        return self._run(shares)

    def search(
        self, is_suspect: Callable[[_Outcome], bool], rows: range | None = None
    ) -> dict[int, _Outcome]:
        """The rows that are suspect alone, with their outcomes. A group that isn't is not looked into."""
        rows = self.rows if rows is None else rows
        if rows is not self.rows or len(rows) == 1:
            if not is_suspect(outcome := self.run(rows)):
                return {}
            if len(rows) == 1:
                return {rows[0]: outcome}
        middle = len(rows) // 2
        return self.search(is_suspect, rows[:middle]) | self.search(is_suspect, rows[middle:])

    def without(self, rows: Collection[int]) -> _Outcome:
        return self.run(set(self.rows) - set(rows))

    def _candidates(self) -> Iterator[tuple[list[Share], range]]:
        """The batches of the steps just before, and then ever smaller parts of this one."""
        own, count = self._replay.step.shares, len(self.rows)
        for earlier in self._replay.kept.steps[-2:-4:-1] if count else ():
            if more := sum(map(self._replay.rerun.size, earlier.shares)):
                yield [*own, *earlier.shares], range(count, count + more)
        parts = [self.rows[count * n // k : count * (n + 1) // k] for k in (2, 4) for n in range(k)]
        parts += [range(row, row + 1) for row in self.rows[:: max(count // 8, 1)]]
        yield from ((own, part) for part in dict.fromkeys(parts) if 0 < len(part) < count)


def listed(examples: Sequence[object], most: int = 8) -> str:
    more = f" and {len(examples) - most} more" if len(examples) > most else ""
    return ", ".join(map(repr, examples[:most])) + more


def in_words(examples: Sequence[int], ids: Sequence[object]) -> str:
    plural = "s" * (len(examples) > 1)
    return f"example{plural} {listed(examples)}" + (f" (id{plural} {listed(ids)})" if ids else "")
