"""What the host must know of one traced write in order to read it back."""

from __future__ import annotations

import enum
import functools
import heapq
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from capture._record import Record
from capture._spec import Form, Spec
from capture._tf.device.words import LIKELY_EXTENT, PAGE, PAGE_BYTES, Part

_MOST_APART = 16  # in one write, which bounds the time to trace it


class Role(enum.Enum):
    VALUE = enum.auto()
    GRADIENT = enum.auto()
    UNWANTED = enum.auto()  # reached, but `when` was false
    UNKEPT = enum.auto()  # reached, but only its gradient is recorded
    LOSS_SCALE = enum.auto()  # the scale in the gradients that follow
    SKIPPED = enum.auto()  # whether the loss scaler skipped this step


class Kind(enum.Enum):
    """Which tensors stand for a value."""

    NONE = enum.auto()
    DENSE = enum.auto()  # itself
    RAGGED = enum.auto()  # flat values, then row splits
    SPARSE = enum.auto()  # values, indices, dense shape


@dataclass(frozen=True, eq=False)
class Anchor:
    """Ties the gradients of a tap to its forward records, whose `step` and `call` they take."""

    name: str


@dataclass(frozen=True, eq=False)
class Bundle:
    """The taps that share one call of a callback."""

    name: str
    callback: Callable[[Record], object]
    assemble: Callable[[dict[str, Any]], Any]  # from the values by tap name to the shape that the user gave


@dataclass(frozen=True)
class Entry:
    """One tap in a write. Its tensors are those of `kind`, then any summary and histogram, then any token."""

    spec: Spec
    form: Form
    role: Role
    kind: Kind = Kind.NONE
    dtype: str = ""
    tensors: int = 0
    reduced: bool = False
    anchor: Anchor | None = None
    token: bool = False  # where the buffer stood when the forward pass reached the tap


@dataclass(frozen=True)
class Firing:
    """Taps that are written together."""

    entries: tuple[Entry, ...]
    bundle: Bundle | None = None

    @functools.cached_property
    def firsts(self) -> dict[str, int]:
        """A count of 1 for each name, if every entry is a plain value with a name of its own. Else empty."""
        names = [entry.spec.name for entry in self.entries if entry.role is Role.VALUE and not entry.anchor]
        return dict.fromkeys(names, 1) if len(set(names)) == len(self.entries) else {}


@dataclass(frozen=True, eq=False)
class Site:
    """A traced write to a buffer.

    It holds `id`, a step's offset, the header of each part, the small parts, padding to a whole page, and then
    the parts that are `apart`.
    """

    firing: Firing
    parts: tuple[Part, ...]
    apart: tuple[int, ...]
    id: int = field(init=False)
    header_size: int = field(init=False)

    def __post_init__(self) -> None:
        # Ids index a vector on the device, so those of collected traces are used again.
        with _ids_lock:
            number = heapq.heappop(_free_ids) if _free_ids else next(_new_ids)
        object.__setattr__(self, "id", number)
        object.__setattr__(self, "header_size", 2 + sum(part.header_size for part in self.parts))
        SITES[number] = self
        weakref.finalize(self, heapq.heappush, _free_ids, number)

    def place(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """The word at which each part begins, given their sizes, and the pages that the write takes."""
        offsets, end = [], self.header_size
        for index, size in enumerate(sizes):
            offsets.append(end)
            end += 0 if index in self.apart else size
        end += -end % PAGE
        for index in self.apart:
            offsets[index] = end
            end += sizes[index]
        return offsets, end // PAGE


def choose_apart(parts: Sequence[Part], *, compiled: bool) -> tuple[int, ...]:
    """The parts of whole pages that are so large that an op for each costs less than the copy that joins them."""
    likely = {
        index: part.known_bytes * LIKELY_EXTENT ** (part.shape or ()).count(None)
        for index, part in enumerate(parts)
        if part.known_bytes % PAGE_BYTES == 0
    }
    large = [index for index, size in likely.items() if size >= (8 << 10 if compiled else 32 << 10)]
    return tuple(sorted(heapq.nlargest(_MOST_APART, large, likely.__getitem__)))


SITES: weakref.WeakValueDictionary[int, Site] = weakref.WeakValueDictionary()
_new_ids = itertools.count()
_free_ids: list[int] = []
_ids_lock = threading.Lock()
