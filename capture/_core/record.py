"""What travels from the drain to the reader: one record, a block of like records, and a worker's ledger of them.

The drain makes `Block`s, and the stages, the transport and the store pass them on whole. A `Record` is one row of a
block, made only for a user: in a callback, or by a reader.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MODES = ("train", "eval", "predict", "other")

#: What a tap holds, as the code that made it knows. A name is only a label, so nothing is judged by it.
TapRole = Literal[
    "tap",  # any tensor that was given to `capture.tap` or matched by `capture.watch_ops`
    "tap_grad",
    "input",
    "output",
    "output_grad",
    "preactivation",
    "state",  # a recurrent layer's first state, which is its output
    "cell_state",  # any further one
    "attention",
    "weight",  # a variable that an optimizer may train, even if its layer is frozen
    "non_trainable",  # one that none does, such as a moving mean or a seed
    "weight_grad",
    "update",
    "slot",  # an optimizer's state for one weight
    "x",
    "y",
    "sample_weight",
    "y_pred",
    "loss",
    "id",  # of each example
    "log",  # what a step returns, other than a loss
    "learning_rate",
    "sample",  # some elements of a batch, or of what a loss was given or gave
    "mask",  # Keras's, of a layer's input
]

#: Stands for `None` in the `epoch` and `train_step` columns of `KEYS`.
ABSENT = -1
#: Begins the names of the taps that bring a step's batch and its sums to the host, for replay. They give no records.
HIDDEN = "\0replay/"

#: One row for each record of a block. `mode` indexes `MODES`; `time` is Unix seconds.
KEYS = np.dtype(
    [
        ("step", "i8"),
        ("seq", "i8"),
        ("train_step", "i8"),
        ("time", "f8"),
        ("epoch", "i4"),
        ("worker", "i4"),
        ("replica", "i4"),
        ("call", "i4"),
        ("backward", "i4"),
        ("mode", "i1"),
        ("nonfinite", "i1"),
    ],
    align=True,
)


class NonFinite(enum.IntEnum):
    """The `nonfinite` column: whether a record holds a NaN or Inf, and whether that was expected."""

    NO = 0
    FOUND = 1
    ALLOWED = 2  # the tap is exempt, as a mask of -inf is
    SKIPPED = (
        3  # a gradient that overflowed, or what follows from one, in a step that the loss scaler skipped
    )


@dataclass(frozen=True, eq=False)
class Ragged:
    """A `tf.RaggedTensor`'s value. `tf.RaggedTensor.from_nested_row_splits` takes both fields."""

    values: Array
    row_splits: tuple[Array, ...]

    def to_list(self) -> list[Any]:
        """The value as nested Python lists."""
        rows: list[Any] = self.values.tolist()
        for splits in reversed(self.row_splits):
            rows = [rows[start:stop] for start, stop in itertools.pairwise(splits)]
        return rows


@dataclass(frozen=True, eq=False)
class Sparse:
    """A `tf.SparseTensor`'s or `tf.IndexedSlices`' value.

    `indices` is `(n, k)` and addresses the first `k` axes; `values` is `(n, *dense_shape[k:])`.
    """

    indices: Array
    values: Array
    dense_shape: tuple[int, ...]

    def to_dense(self) -> Array:
        """The value as one array. Repeated indices add up, as they do in a gradient."""
        empty = b"" if self.values.dtype == object else 0
        dense = np.full(self.dense_shape, empty, self.values.dtype)
        np.add.at(dense, tuple(self.indices.T), self.values)
        return dense


@dataclass(frozen=True, eq=False)
class Record:
    """One firing of one tap on one replica.

    `value` is a NumPy array (of `bytes` objects for strings), a `Ragged` or a `Sparse`. Where only statistics
    were kept, or the value has given way to `max_size`, it is `None` and `stats` holds them. Where only a
    fingerprint was kept, both are `None` and `fingerprint` holds it. `backward` counts the gradients of one forward
    record from 0, and is 0 for any other record.
    """

    name: str
    value: Any
    mode: str
    step: int
    epoch: int | None
    replica: int
    call: int
    worker: int
    attempt: int
    seq: int
    time: float
    train_step: int | None
    stats: dict[str, float] | None = None
    backward: int = 0
    fingerprint: int | None = None


class Unstacked(list[Array]):
    """Dense values of one dtype and shape that are so large that stacking them would cost more than a loop."""


@dataclass(frozen=True, eq=False)
class Block:
    """Records of one tap that share a dtype and a shape, so that no stage loops over records.

    It has `values`, `stats`, both, or `fingerprints`. Dense `values` is `Unstacked`, or else `(len(keys), *shape)`, and
    may then be a read-only, strided view of a drained buffer in which each record is contiguous. For a `Sparse`,
    `shape` is its dense shape; for a `Ragged`, that of its flat values.
    """

    name: str
    keys: Array
    dtype: str  # as TensorFlow names it: "float32", "bfloat16", "string"
    shape: tuple[int, ...]
    values: Array | Unstacked | Sequence[Ragged] | Sequence[Sparse] | None = None
    stats: Array | None = None  # of `statistics.STATS`
    histograms: Array | None = None  # `(len(keys), statistics.BINS)`, beside `stats`
    dims: tuple[str, ...] | None = None
    role: TapRole | None = None
    fingerprints: Array | None = None  # uint64

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        """The memory that the block's records take."""
        arrays = [a for a in (self.keys, self.stats, self.histograms, self.fingerprints) if a is not None]
        if isinstance(self.values, np.ndarray):
            arrays.append(self.values)
        elif isinstance(self.values, Unstacked):
            arrays += self.values
        else:
            for value in self.values or ():
                arrays += [
                    value.values,
                    *(value.row_splits if isinstance(value, Ragged) else [value.indices]),
                ]
        return sum(a.nbytes + (sum(map(len, a.flat)) if a.dtype == object else 0) for a in arrays)

    def take(self, rows: Array) -> Block:
        """A copy that holds the records at these positions."""
        values: Any = self.values
        if values is not None:
            values = (
                values[rows] if isinstance(values, np.ndarray) else type(values)(values[row] for row in rows)
            )
        return replace(
            self,
            keys=self.keys[rows],
            values=values,
            stats=None if self.stats is None else self.stats[rows],
            histograms=None if self.histograms is None else self.histograms[rows],
            fingerprints=None if self.fingerprints is None else self.fingerprints[rows],
        )

    def record(self, row: int, attempt: int) -> Record:
        """The record at one position."""
        key = dict(zip(KEYS.names or (), self.keys[row].item(), strict=True))
        del key["nonfinite"]
        key["mode"] = MODES[key["mode"]]
        key.update({column: None for column in ("epoch", "train_step") if key[column] == ABSENT})
        value: Any = None
        if self.values is not None:
            value = self.values[row, ...] if isinstance(self.values, np.ndarray) else self.values[row]
        stats = None
        if self.stats is not None:
            stats = dict(zip(self.stats.dtype.names or (), self.stats[row].item(), strict=True))
        digest = None if self.fingerprints is None else int(self.fingerprints[row])
        return Record(name=self.name, value=value, attempt=attempt, stats=stats, fingerprint=digest, **key)


@dataclass(frozen=True)
class Ledger:
    """What a worker says of its own records, so that a reader can tell whether the store has them all.

    The drain fills it in, the transport carries it behind the records that it covers, and the worker's status
    stores it.
    """

    #: The lowest training step that the worker has begun.
    first_step: int | None = None
    #: That step only follows the last attempt's. Nothing told its number, as `start_step` would have.
    continues: bool = False
    #: For each mode and `tap_counter`, the first step that has records which are neither stored nor in `dropped`.
    next_steps: Mapping[str, int] = field(default_factory=dict)
    #: By tap, the records that were to be stored. It is known once the worker has ended.
    made: Mapping[str, int] = field(default_factory=dict)


def tap_counter(name: str) -> str:
    """The key in `next_steps` of a tap outside any step, where it counts its own."""
    return f"other/{name}"
