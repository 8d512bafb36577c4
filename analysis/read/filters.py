"""The filters that readers take, such as `step=slice(10, 20)`, checked and made into predicates.

`catalog` applies them to the index, and `record_index` to an xarray object, so a filter means the same in both.
"""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from capture._core.options import flag
from capture._core.record import ABSENT, MODES, Array

#: One number, several, or a slice that includes both its ends, as in xarray and pandas.
Numbers = int | np.integer[Any] | Iterable[int | None] | slice | None


class Where(TypedDict, total=False):
    """The filters that most of `Run`'s methods take. `None` is no filter."""

    step: Numbers
    mode: str | Iterable[str] | None
    epoch: Numbers
    replica: Numbers
    call: Numbers
    backward: Numbers
    worker: Numbers
    attempt: Numbers
    train_step: Numbers
    complete: bool | None


#: The filters that are columns of the index.
FILTER_COLUMNS = tuple(name for name in Where.__annotations__ if name != "complete")


@dataclass(frozen=True)
class Interval:
    low: int | None
    high: int | None
    stride: int = 1

    def holds(self, values: Array) -> Array:
        found = np.ones(len(values), bool)
        if self.low is not None:
            found &= values >= self.low
        if self.high is not None:
            found &= values <= self.high
        if self.stride != 1:
            found &= values.astype(np.int64) % self.stride == (self.low or 0) % self.stride
        return found

    def meets(self, low: int, high: int) -> bool:
        return (self.low is None or high >= self.low) and (self.high is None or low <= self.high)


@dataclass(frozen=True, eq=False)
class OneOf:
    choices: Array  # sorted

    def holds(self, values: Array) -> Array:
        return values == self.choices[0] if len(self.choices) == 1 else np.isin(values, self.choices)

    def meets(self, low: int, high: int) -> bool:
        return bool(np.searchsorted(self.choices, low) < np.searchsorted(self.choices, high, "right"))


Filter = Interval | OneOf


def listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def parse_all(where: Mapping[str, Any]) -> dict[str, Filter]:
    """The filters on columns. It also checks `complete`, which `wants_complete` reads."""
    known = list(Where.__annotations__)
    wants_complete(where)
    for column in where.keys() - known:
        nearest = difflib.get_close_matches(column, known, 1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The filters are {', '.join(known)}."
        raise TypeError(f"{column!r} is not a filter. {hint}")
    return {
        column: parse(column, given)
        for column, given in where.items()
        if given is not None and column in FILTER_COLUMNS
    }


def wants_complete(where: Mapping[str, Any]) -> bool:
    return where.get("complete") is not None and flag("complete", where["complete"])


def parse(column: str, given: Any) -> Filter:
    """A predicate over a column's values, where `ABSENT` stands for `None`."""
    if hasattr(given, "__array__"):
        given = np.asarray(given).tolist()
    several = isinstance(given, Iterable) and not isinstance(given, str)
    if column == "mode":
        if given == slice(None):
            return OneOf(np.sort(MODES))
        modes = list(given) if several else [given]
        for mode in modes:
            if mode not in MODES:
                raise ValueError(f"{mode!r} is not a mode. Use {', '.join(map(repr, MODES))}, or a list.")
        return OneOf(np.sort(np.array(modes, str)))
    if isinstance(given, range) and given:
        first, last, apart = (_integer(column, part) for part in (given[0], given[-1], abs(given.step)))
        return Interval(min(first, last), max(first, last), apart)
    if isinstance(given, slice):
        low, high, stride = (
            None if part is None else _integer(column, part) for part in (given.start, given.stop, given.step)
        )
        if stride is not None and stride < 1:
            raise ValueError(f"A slice of `{column}` goes upwards, so its stride can't be {stride}.")
        if low is None and high is not None and column in ("epoch", "train_step"):
            low = 0  # a record that has none is not before the first
        return Interval(low, high, stride or 1)
    numbers = [ABSENT if item is None else _integer(column, item) for item in (given if several else [given])]
    return OneOf(np.unique(np.array(numbers, np.int64)))


def _integer(column: str, given: Any) -> int:
    try:
        number = int(given) if isinstance(given, float) and given.is_integer() else operator.index(given)
    except TypeError:
        raise TypeError(
            f"`{column}` takes a whole number, a list of them or a slice, not {given!r}."
        ) from None
    if abs(number) >= 2**63:
        raise ValueError(f"`{column}` was given a number too large for any record. Give one below 2**63.")
    return number
