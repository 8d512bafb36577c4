"""The description of a write, and the batches in which the host holds what was written.

A write is the tensors of several taps, which leave a step together. A back end makes a `WriteGroup` as it traces one,
and from then on only plain arrays need to cross. The drain collects those in batches, so that the steps which are alike
become records with a few NumPy calls for all of them.
"""

from __future__ import annotations

import abc
import enum
import functools
import heapq
import itertools
import math
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from capture._core.record import Array, Unstacked
from capture._core.sampling import SamplingRule, Schedule
from capture._core.spec import HIGHEST_RANK, CallbackGroup, CaptureMode, TapSpec
from capture._core.statistics import SIDE, scan

Shape = tuple[int, ...]

WRITE = np.dtype(
    [(name, "i8") for name in ("mode", "step", "seq", "epoch", "train_step")]
    + [("time", "f8"), ("loss_scale", "f8")]
)
#: One tensor of all the writes of a batch.
Column = Array | Unstacked
_LARGE = 32 << 10  # bytes, from which a tensor is not copied
_ARRAY_BYTES = 128  # that Python's object for one takes
#: Octaves above the stored bins, so that the host can shift a loss scale out of a gradient's histogram.
WIDE_SIDE = SIDE + 32
#: The host reduces about this much of one write. The rest is reduced by ops, so that a step's values are not all held.
MOST_SCANNED_BYTES = 256 << 20


class EntryType(enum.Enum):
    VALUE = enum.auto()
    GRADIENT = enum.auto()
    UNWANTED = enum.auto()  # reached, but `when` was false
    UNKEPT = enum.auto()  # reached, but only its gradient is recorded
    LOSS_SCALE = enum.auto()  # the scale in the gradients that follow
    LOSS = enum.auto()  # the loss that a loss scaler was given, before its backward pass
    SKIPPED = enum.auto()  # whether the loss scaler skipped this step


def rule_of(spec: TapSpec, form: CaptureMode, role: EntryType) -> SamplingRule:
    """The steps on which such an entry is written."""
    if spec.replay is not None:
        return SamplingRule(Schedule.REPLAY, None)
    internal = role in (EntryType.LOSS_SCALE, EntryType.LOSS, EntryType.SKIPPED)
    return SamplingRule(Schedule.ANY, None) if internal else form.rule(spec.every)


class ValueKind(enum.Enum):
    """Which tensors stand for a value."""

    NONE = enum.auto()
    DENSE = enum.auto()  # itself
    RAGGED = enum.auto()  # flat values, then row splits
    SPARSE = enum.auto()  # values, indices, dense shape


@dataclass(frozen=True, eq=False)
class GradientLink:
    """Ties the gradients of a tap to its forward records, whose `step` and `call` they take."""

    name: str


@dataclass(frozen=True)
class Entry:
    """One tap in a write. Its numbers are positions among the write's tensors."""

    spec: TapSpec
    form: CaptureMode
    role: EntryType
    link: GradientLink | None = None
    kind: ValueKind = ValueKind.NONE
    dtype: str = ""
    values: tuple[int, ...] = ()  # the tensors of `kind`
    summary: tuple[int, int] | None = None  # a matrix of summaries, and this tap's row in it
    histogram: int | None = None
    #: In place of those two, the tensor that the host reduces, and the one that `WriteLayout.reduce` makes of it.
    scanned: tuple[int, int] | None = None
    fingerprint: tuple[int, int] | None = None  # a vector of sums, and this tap's place in it
    repeats: int | None = None  # how many of a sparse value's rows count as NaN in its summary, and are none
    token: int | None = None  # tells which run of the forward graph reached the tap

    @property
    def rule(self) -> SamplingRule:
        return rule_of(self.spec, self.form, self.role)

    @property
    def is_record(self) -> bool:
        return self.role in (EntryType.VALUE, EntryType.GRADIENT)

    @property
    def tensors(self) -> list[int]:
        """All that its record is made from."""
        reduced = self.summary or self.fingerprint
        others = (reduced and reduced[0], self.histogram, self.repeats, self.token)
        return [*self.values, *(self.scanned or ()), *(index for index in others if index is not None)]


@dataclass(frozen=True)
class WriteGroup:
    """Taps that are written together."""

    entries: tuple[Entry, ...]
    callback_group: CallbackGroup | None = None

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.entries, self.callback_group))

    @functools.cached_property
    def firsts(self) -> dict[str, int]:
        """A count of 1 for each name, if every entry is a plain value with a name of its own. Else empty."""
        names = [
            entry.spec.name for entry in self.entries if entry.role is EntryType.VALUE and not entry.link
        ]
        return dict.fromkeys(names, 1) if len(set(names)) == len(self.entries) else {}

    @property
    def names(self) -> list[str]:
        """A name for each record that it gives."""
        return [entry.spec.name for entry in self.entries if entry.is_record]

    @functools.cached_property
    def unwanted(self) -> WriteGroup:
        """What stands for these taps when their `when` is false."""
        forward = (entry for entry in self.entries if entry.role is not EntryType.GRADIENT)
        return WriteGroup(tuple(Entry(entry.spec, entry.form, EntryType.UNWANTED) for entry in forward))


@dataclass(frozen=True)
class Part:
    """One tensor of a write, as far as it is known while tracing."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    shape_only: bool  # its elements stay behind, as they do when only statistics are kept
    dynamic: bool  # it is compiled, and its shape may depend on the data
    scanned: bool = False  # it is in the host's memory, and the host keeps only its statistics

    @property
    def shape_words(self) -> int:
        """How many numbers a write carries to tell its shape. With no rank: that, and then the axes."""
        if self.shape is None:
            return 1 + HIGHEST_RANK
        return len(self.shape) if None in self.shape else 0

    @property
    def known_size(self) -> int:
        """Its number of elements, with each unknown axis taken as 1."""
        return math.prod(extent for extent in self.shape or () if extent is not None)

    def read_shape(self, numbers: Iterator[int]) -> Shape:
        """Its shape, from the next `shape_words` of the numbers."""
        own = list(itertools.islice(numbers, self.shape_words))
        if self.shape is None:
            return tuple(own[1 : 1 + own[0]])
        return tuple(own or (extent or 0 for extent in self.shape))

    def placeholder(self, shape: Shape) -> Array:
        """An array that has only this dtype and shape, and takes no memory."""
        return _placeholder(self.dtype, shape)


@functools.lru_cache(4096)
def _placeholder(dtype: np.dtype[Any], shape: Shape) -> Array:
    return np.broadcast_to(np.zeros((), dtype), shape)


@dataclass(frozen=True, eq=False)
class WriteLayout:
    """A traced write. Each time it runs it gives the host its `id`."""

    group: WriteGroup
    parts: tuple[Part, ...]
    id: int = field(init=False)

    def __post_init__(self) -> None:
        # Ids index a vector on the device, so those of collected traces are used again.
        with _ids_lock:
            number = heapq.heappop(_free_ids) if _free_ids else next(_new_ids)
        object.__setattr__(self, "id", number)
        LAYOUTS[number] = self
        weakref.finalize(self, heapq.heappush, _free_ids, number)

    @functools.cached_property
    def scanned(self) -> list[int]:
        return [index for index, part in enumerate(self.parts) if part.scanned]

    @functools.cached_property
    def _side(self) -> int:
        return WIDE_SIDE if any(entry.scanned and entry.form.histogram for entry in self.group.entries) else 0

    def reduce(self, arrays: list[Array]) -> list[Array]:
        """The arrays of one write, with only the shapes of the scanned ones, so that their memory is free at once.

        After them comes a vector of int64 for each of those: the bits of its `STATS`, and then any histogram.
        """
        if not self.scanned:
            return arrays
        stats, counts = scan([arrays[index] for index in self.scanned], self._side)
        reduced = [*arrays, *np.concatenate([stats.view(np.int64).reshape(len(stats), -1), counts], axis=1)]
        for index in self.scanned:
            reduced[index] = _placeholder(self.parts[index].dtype, arrays[index].shape)
        return reduced


LAYOUTS: weakref.WeakValueDictionary[int, WriteLayout] = weakref.WeakValueDictionary()
_new_ids = itertools.count()
_free_ids: list[int] = []
_ids_lock = threading.Lock()


class WriteBatch(abc.ABC):
    def __init__(self, group: WriteGroup, lost: frozenset[int] = frozenset()) -> None:
        self.group = group
        #: The entries that found no room.
        self.lost = lost
        #: A row of `WRITE` for each. Its entries are records of that step, with call 0 and consecutive seqs.
        self.writes: list[tuple[int, int, int, int, int, float, float]] = []
        #: The writes of which that isn't true, and a flat list of their entries' step, call, backward and seq.
        #: The seq is -1 where the entry is no record.
        self.irregular: list[int] = []
        self.numbers: list[int] = []

    @property
    def is_numbered(self) -> bool:
        """False if an error came between adding a write and numbering it, so that keys and values don't pair up."""
        irregular = 4 * len(self.irregular) * len(self.group.entries)
        return len(self.writes) == self.added and len(self.numbers) == irregular

    @property
    @abc.abstractmethod
    def added(self) -> int:
        """How many writes it has the tensors of."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> float:
        """About the memory that it keeps in use."""

    @abc.abstractmethod
    def latest(self, tensor: int) -> Array:
        """One tensor of the latest write."""

    @abc.abstractmethod
    def tensors(self) -> Sequence[Column]:
        """Each tensor of all the writes."""


class ArrayBatch(WriteBatch):
    """Writes whose tensors came one by one, and not in one buffer."""

    def __init__(self, group: WriteGroup, lost: frozenset[int] = frozenset()) -> None:
        super().__init__(group, lost)
        self.rows: list[Sequence[Array]] = []

    @property
    def added(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> float:
        return len(self.rows) * self._write_bytes

    @functools.cached_property
    def _write_bytes(self) -> float:
        """Strings may be of any length."""
        held = (math.inf if a.dtype == object else a.nbytes for a in self.rows[0] if not stands_for_shape(a))
        return sum(held) + _ARRAY_BYTES * (len(self.rows[0]) + 8)

    def latest(self, tensor: int) -> Array:
        return self.rows[-1][tensor]

    def tensors(self) -> list[Column]:
        if len(self.rows) == 1:
            return [_unquantized(array[None]) for array in self.rows[0]]
        # One allocation, which malloc keeps for the next drain. Many smaller ones came as new pages each time.
        sizes = [
            -(-len(self.rows) * a.nbytes // 16) * 16 * (_is_plain(a) and a.nbytes < _LARGE)
            for a in self.rows[0]
        ]
        memory, ends = np.empty(sum(sizes), np.uint8), itertools.accumulate(sizes)
        columns = zip(zip(*self.rows, strict=True), sizes, ends, strict=True)
        return [_stacked(arrays, memory[end - size : end]) for arrays, size, end in columns]


#: The batches of one drain, by what their writes have in common.
Batches = dict[Hashable, Any]


def add_write(
    batches: Batches, group: WriteGroup, arrays: Sequence[Array] = (), *, lost: Iterable[int] = ()
) -> WriteBatch:
    """Adds a write to the batch of those like it, and returns that. `lost` entries found no room."""
    lost = frozenset(lost)
    key = (group, lost, *[array.shape for array in arrays])
    if (batch := batches.get(key)) is None:
        batch = batches[key] = ArrayBatch(group, lost)
    batch.rows.append(arrays)
    return batch


def stands_for_shape(array: Array) -> bool:
    return array.size > 1 and not any(array.strides)


def _is_plain(array: Array) -> bool:
    return array.dtype != object and not stands_for_shape(array)


def _stacked(arrays: Sequence[Array], memory: Array) -> Column:
    first, shape = arrays[0], (len(arrays), *arrays[0].shape)
    if stands_for_shape(first):
        return np.broadcast_to(first, shape)
    if first.dtype == object or not first.ndim:
        return _unquantized(np.stack(arrays))
    if first.nbytes >= _LARGE:
        return Unstacked(map(_unquantized, arrays))
    out = memory[: len(arrays) * first.nbytes].view(first.dtype).reshape(shape[0] * shape[1], *shape[2:])
    return _unquantized(np.concatenate(arrays, out=out).reshape(shape))


def _unquantized(array: Array) -> Array:
    return array.view(array.dtype[0]) if array.dtype.names else array  # quantized types are structured
