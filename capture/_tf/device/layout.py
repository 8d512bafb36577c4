"""What the host must know of one traced write in order to read it back."""

from __future__ import annotations

import enum
import functools
import heapq
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._core.spec import HIGHEST_RANK, CallbackGroup, CaptureMode, TapSpec
from capture._tf.internals import Tensor

Shape = tuple[int, ...]


class EntryType(enum.Enum):
    VALUE = enum.auto()
    GRADIENT = enum.auto()
    UNWANTED = enum.auto()  # reached, but `when` was false
    UNKEPT = enum.auto()  # reached, but only its gradient is recorded
    LOSS_SCALE = enum.auto()  # the scale in the gradients that follow
    LOSS = enum.auto()  # the loss that a loss scaler was given, before its backward pass
    SKIPPED = enum.auto()  # whether the loss scaler skipped this step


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
    fingerprint: tuple[int, int] | None = None  # a vector of sums, and this tap's place in it
    repeats: int | None = None  # how many of a sparse value's rows count as NaN in its summary, and are none
    token: int | None = None  # tells which run of the forward graph reached the tap

    @property
    def tensors(self) -> list[int]:
        """All that its record is made from."""
        reduced = self.summary or self.fingerprint
        others = (reduced and reduced[0], self.histogram, self.repeats, self.token)
        return [*self.values, *(index for index in others if index is not None)]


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

    @classmethod
    def of(cls, tensor: Tensor, *, shape_only: bool, dynamic: bool) -> Part:
        dtype = np.dtype(tensor.dtype.base_dtype.as_numpy_dtype)
        shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
        return cls(dtype, shape, shape_only, dynamic)

    @property
    def shape_words(self) -> int:
        """How many numbers `shape_vectors` gives for it."""
        if self.shape is None:
            return 1 + HIGHEST_RANK
        return len(self.shape) if None in self.shape else 0

    @property
    def known_size(self) -> int:
        """Its number of elements, with each unknown axis taken as 1."""
        return math.prod(extent for extent in self.shape or () if extent is not None)

    def read_shape(self, numbers: Iterator[int]) -> Shape:
        """Its shape, from its share of what `shape_vectors` gave."""
        own = list(itertools.islice(numbers, self.shape_words))
        if self.shape is None:
            return tuple(own[1 : 1 + own[0]])
        return tuple(own or (extent or 0 for extent in self.shape))

    def placeholder(self, shape: Shape) -> Array:
        """An array that has only this dtype and shape, and takes no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), shape)


def shape_vectors(tensors: Sequence[Tensor], device_for: Callable[[Tensor], str | None]) -> list[Tensor]:
    """An int32 vector for each of the tensors whose shape is known only at run time."""
    shapes = []
    # One op each. With `ShapeN`, `auto_mixed_precision` would round all the tensors if it had rounded one.
    for tensor in (tensor for tensor in tensors if not tensor.shape.is_fully_defined()):
        with tf.device(device_for(tensor)):  # or the elements would be copied only to have their shape read
            shape = tf.raw_ops.Shape(input=tensor)
        shapes.append(shape if tensor.shape.rank is not None else _with_rank(shape))
    return shapes


def _with_rank(shape: Tensor) -> Tensor:
    return tf.concat([tf.shape(shape, tf.int32), shape, [0] * HIGHEST_RANK], 0)[: 1 + HIGHEST_RANK]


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


LAYOUTS: weakref.WeakValueDictionary[int, WriteLayout] = weakref.WeakValueDictionary()
_new_ids = itertools.count()
_free_ids: list[int] = []
_ids_lock = threading.Lock()
