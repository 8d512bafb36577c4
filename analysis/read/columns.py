"""The columns of an index table as NumPy arrays and DataFrames, and what a record's keys mean.

The keys give the order in which records were computed, and tell apart the gradients that several backward passes gave
one forward record. Everything here works on a table that `catalog` has read, and reads no file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import DTypeLike

from capture._core.record import ABSENT, MODES, Array
from capture._core.statistics import COUNTS
from capture._store.index import SCHEMA, STATISTICS, TEXT, codes
from capture._store.values import parse_shape

#: The fields of a `Record` that say when and where it was made.
KEY_COLUMNS = tuple(SCHEMA.names[: SCHEMA.names.index("nonfinite")])
INDEX_COLUMNS = (*KEY_COLUMNS, "nonfinite", "kind", "dtype", "shape", "fingerprint")


def numbers(table: pa.Table, name: str) -> Array:
    """A column of integers, with `ABSENT` for null."""
    column = table[name]
    found: Array = (column.fill_null(ABSENT) if column.null_count else column).to_numpy()
    return found


def of_text(table: pa.Table, name: str, function: Callable[[str], object], dtype: DTypeLike = bool) -> Array:
    """A function of a text column that has no nulls, computed once for each distinct value. Read-only."""
    positions, choices = codes(table[name])
    results = np.array([function(choice) for choice in choices], dtype)
    if _all_alike(positions):
        return np.broadcast_to(results[positions[:1]], len(positions))
    return results[positions]


def mode_numbers(table: pa.Table) -> Array:
    return of_text(table, "mode", MODES.index, np.int8)


def has_value(table: pa.Table) -> Array:
    """Which records have a value, and not only statistics or a fingerprint."""
    return of_text(table, "kind", "stats".__ne__)


def used(table: pa.Table, name: str) -> list[str]:
    """The distinct values of a text column, sorted."""
    positions, choices = codes(table[name])
    if _all_alike(positions):
        positions = positions[:1]
    return sorted(choices[code] for code in np.flatnonzero(np.bincount(positions + 1)[1:]))


def plain_fields(names: Iterable[str]) -> list[pa.Field]:
    """The index's fields as other tools get them, with text as plain strings."""
    fields = map(SCHEMA.field, names)
    return [field.with_type(pa.string()) if field.type == TEXT else field for field in fields]


def rows_by(key: Array) -> list[Array]:
    """The positions of each distinct key, by key, and within one key as they were."""
    order = np.argsort(key, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(key[order])) + 1) if len(key) else []


def to_frame(table: pa.Table, columns: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame({name: _series(table[name], name) for name in columns}, copy=False)


def _all_alike(positions: Array) -> bool:
    """As a tap's text columns mostly are. Finding that out is far quicker than looking each row up."""
    return bool(len(positions) and positions.min() == positions.max())


def _series(column: pa.ChunkedArray, name: str) -> object:
    if name == "shape":
        positions, shapes = codes(column)
        return np.fromiter(map(parse_shape, shapes), object, len(shapes))[positions]
    if column.type == TEXT:
        positions, choices = codes(column)
        present = sorted(np.flatnonzero(np.bincount(positions + 1)[1:]).tolist(), key=choices.__getitem__)
        ranks = np.full(len(choices) + 1, -1, np.int32)
        ranks[present] = np.arange(len(present))
        return pd.Categorical.from_codes(ranks[positions], pd.Index([choices[code] for code in present]))
    if name == "fingerprint":
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    if name in ("epoch", "train_step") or (name in COUNTS and column.null_count):
        return column.cast(pa.int64()).to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    if name in STATISTICS or name == "time":
        return np.require(column.to_numpy(), requirements="W")
    return column.to_numpy().astype(np.int64)


ORDER_COLUMNS = ("name", "mode", "step", "replica", "call", "worker", "attempt", "seq", "train_step")

_TRAIN, _OTHER = MODES.index("train"), MODES.index("other")


def ordered(table: pa.Table, *, by_call: bool) -> pa.Table:
    """Sorts by step, in the order that the steps ran, then by replica, then by call or in program order."""
    if len(table) < 2:
        return table
    replica, worker, seq, call = (numbers(table, name) for name in ("replica", "worker", "seq", "call"))
    one_stream = all(c.min() == c.max() for c in (replica, worker, numbers(table, "attempt")))
    if by_call and one_stream and not call.any() and (np.diff(seq) > 0).all():
        return table
    within = (seq, call) if by_call else (seq,)
    return table.take(np.lexsort((*within, worker, replica, step_ranks(table))))


def streams(table: pa.Table) -> Array:
    """A number for each record's stream, which is one replica of one worker.

    `seq` orders the records within a stream exactly. Streams share only their step numbers.
    """
    return np.asarray(numbers(table, "replica").astype(np.int64) << 32 | numbers(table, "worker"))


def step_ranks(table: pa.Table) -> Array:
    """For each record, how many of the table's steps ran before its own."""
    attempt, step, seq = (numbers(table, name) for name in ("attempt", "step", "seq"))
    mode, stream = mode_numbers(table), streams(table)
    # In this mode each tap counts its own steps.
    counter = np.where(mode == _OTHER, codes(table["name"])[0], -1)
    keys = (step, counter, mode, attempt)
    order = np.lexsort((seq, stream, *keys))
    begins = np.ones(len(order), bool)
    begins[1:] = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    first = order[begins]  # of each step, its first record on its lowest stream

    attempt, step, seq, mode, stream = (column[first] for column in (attempt, step, seq, mode, stream))
    after = np.where(mode == _TRAIN, step, numbers(table, "train_step")[first])
    ranks = np.empty(len(first), np.int64)
    for number in np.unique(attempt):
        steps = np.flatnonzero(attempt == number)
        if (stream[steps] == stream[steps[0]]).all():
            earlier = np.argsort(seq[steps], kind="stable")
        else:
            late = np.where(mode == _OTHER, seq, step)[steps]
            earlier = np.lexsort((late, mode[steps], after[steps]))
        ranks[steps[earlier]] = steps
    found = np.empty(len(order), np.int64)
    found[order] = ranks[np.cumsum(begins) - 1]
    return found


#: Checks and the report keep this many passes apart. The last of them also takes all further ones.
PASSES = 4


def label(name: str, backward: int) -> str:
    """What a chart calls one pass of a tap. The first has the tap's own name."""
    return f"{name} (backward {backward})" if backward else name


def pairing_keys(keys: pd.DataFrame, column: str | None, holder: str, example: str) -> pd.MultiIndex:
    """Unique keys that leave out `column`, the number of the pass. Raises if two rows differ only in that."""
    if column and keys[column].any() and keys.drop_duplicates().drop(columns=column).duplicated().any():
        passes = sorted(keys[column].unique().tolist())
        raise ValueError(
            f"{holder} holds several backward passes of one forward record, numbered {passes[0]} to "
            f"{passes[-1]}. Choose one with the filter `backward`, as in `{example}`."
        )
    keys = keys.drop(columns=column or [])
    # The rows of one record share its keys, so they are numbered too.
    return pd.MultiIndex.from_frame(keys.assign(_=keys.groupby(list(keys), sort=False).cumcount()))
