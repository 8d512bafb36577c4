"""The order in which records were computed.

`seq` gives it exactly within a stream, which is one replica of one worker. Streams share only step numbers.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from capture._analysis._columns import mode_numbers, numbers
from capture._core.record import MODES, Array
from capture._store.index import codes

COLUMNS = ("name", "mode", "step", "replica", "call", "worker", "attempt", "seq", "train_step")

_TRAIN, _OTHER = MODES.index("train"), MODES.index("other")


def ordered(table: pa.Table, *, by_call: bool) -> pa.Table:
    """RecordedSteps as they ran, then by replica, then by call or in program order."""
    if len(table) < 2:
        return table
    replica, worker, seq, call = (numbers(table, name) for name in ("replica", "worker", "seq", "call"))
    one_stream = all(c.min() == c.max() for c in (replica, worker, numbers(table, "attempt")))
    if by_call and one_stream and not call.any() and (np.diff(seq) > 0).all():
        return table
    within = (seq, call) if by_call else (seq,)
    return table.take(np.lexsort((*within, worker, replica, step_ranks(table))))


def streams(table: pa.Table) -> Array:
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
