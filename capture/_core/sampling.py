"""Which steps are recorded: what `every`, `steps`, `modes` and `values_every` mean.

A traced tap knows only its `SamplingRule`. The host asks `Sampling.allows` before each step, so the options can change
with no new trace.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from capture._core.record import MODES


@dataclass(frozen=True, repr=False)
class _LogSpaced:
    per_decade: int

    def __contains__(self, step: int) -> bool:
        n = self.per_decade
        return step == 0 or round(10 ** (round(math.log10(step) * n) / n)) == step

    def __repr__(self) -> str:
        return f"log_spaced({self.per_decade})"


@dataclass(frozen=True)
class Thinning:
    """The schedule of `what="health"`: each of the first steps, and then the square numbers.

    A million steps thus have a thousand records, and the latest is never far behind. It counts from the first step of
    each mode that it is asked about, since a script's second model begins where the first ended.
    """

    owner: str  # tells one model's count from another's

    def __contains__(self, step: int) -> bool:
        return step < FIRST_STEPS or math.isqrt(step) ** 2 == step


FIRST_STEPS = 32
Every = int | _LogSpaced | Thinning


def log_spaced(per_decade: int = 10) -> Every:
    """A schedule for `every=` and `values_every=`: step 0, and then ever fewer steps.

    Args:
        per_decade: How many steps to pick between 10 and 100, between 100 and 1,000, and so on.

    Returns:
        The schedule, which `in` can be asked of.

    Example:
        >>> [step for step in range(101) if step in capture.log_spaced(3)]
        [0, 1, 2, 5, 10, 22, 46, 100]
    """
    return _LogSpaced(whole("per_decade", per_decade, least=1))


def whole(option: str, given: Any, *, least: int) -> int:
    """`given` as an `int`, which may have been a NumPy integer or an eager scalar."""
    try:
        number = operator.index(given)
    except TypeError:
        number = None
    if number is None or isinstance(given, bool):
        raise TypeError(f"`{option}` must be a whole number, not {given!r}.")
    if not least <= number < 2**62:
        raise ValueError(f"`{option}` is {number}. Give a whole number from {least} up to 2**62.")
    return number


def as_every(option: str, given: Any) -> Every:
    return given if isinstance(given, _LogSpaced) else whole(option, given, least=1)


def as_steps(option: str, given: Any) -> Container[int]:
    if isinstance(given, range):
        return given
    if isinstance(given, str | bytes):
        raise TypeError(
            f"`{option}` must be a range or a collection of step numbers, not the text {given!r}."
        )
    several = hasattr(given, "__len__") and getattr(given, "ndim", 1) > 0
    return frozenset(whole(option, step, least=0) for step in (given if several else [given]))


def as_modes(option: str, given: Any) -> frozenset[str]:
    modes = given if isinstance(given, list | tuple | set | frozenset) else [given]
    return frozenset(as_mode(option, mode) for mode in modes)


def as_mode(option: str, given: Any) -> str:
    if given not in MODES:
        raise ValueError(f"`{option}` has {given!r}. Choose from {', '.join(map(repr, MODES))}.")
    return str(given)


class Schedule(enum.IntEnum):  # an int hashes with no call of Python
    """Which of a tap's steps one traced write serves."""

    DUE = enum.auto()  # those that `every` picks
    STATS = enum.auto()  # those, less the ones that `values_every` picks
    SAMPLE = enum.auto()  # those that `values_every` picks
    EITHER = enum.auto()  # those that either picks
    REPLAY = enum.auto()  # every training step, in a session with `replay=`
    ANY = enum.auto()  # those on which any other write happens


class SamplingRule(NamedTuple):
    schedule: Schedule
    every: Every | None  # None: the session's


@dataclass(frozen=True)
class Sampling:
    """The options that pick steps. None of them is part of a trace, so they can change at any time."""

    every: Every = 1
    steps: Container[int] | None = None
    modes: frozenset[str] = frozenset(MODES)
    values_every: Every | None = None
    replay: bool = False
    #: By schedule and mode, the step from which it counts.
    starts: dict[tuple[Thinning, str], int] = field(default_factory=dict, compare=False)

    def allows(self, rule: SamplingRule, mode: str, step: int) -> bool:
        if rule.schedule is Schedule.REPLAY:
            return self.replay and mode in ("train", "eval")
        if mode not in self.modes or (self.steps is not None and step not in self.steps):
            return False
        schedule = rule.schedule
        if schedule is Schedule.SAMPLE:
            return self.wants_values(step)
        every, start = rule.every or self.every, 0
        if isinstance(every, Thinning):
            start = self.starts[every, mode] = min(step, self.starts.get((every, mode), step))
        due = _picks(every, step - start)
        if schedule is Schedule.STATS:
            return due and not self.wants_values(step)
        return due or (schedule is Schedule.EITHER and self.wants_values(step))

    def wants_values(self, step: int) -> bool:
        return self.values_every is not None and _picks(self.values_every, step)


def _picks(every: Every, step: int) -> bool:
    return step % every == 0 if isinstance(every, int) else step in every
