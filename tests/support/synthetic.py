"""Writes runs from made-up blocks, with no TensorFlow.

with writing(tmp_path / "run") as run:
    run.tap("loss", np.float32(0.5), step=0)               # one record
    run.taps("weights", np.zeros((100, 8, 4), "f4"))       # steps 0 to 99
    run.taps("big", values, stats=True, replica=1)         # as keep="stats" stores them
"""

from __future__ import annotations

import contextlib
import time

import numpy as np

from capture._core.record import ABSENT, KEYS, MODES, Block, NonFinite, Sparse
from capture._core.statistics import histograms, statistics
from capture._store.codec import stored_elements
from capture._transport.local import LocalTransport
from capture._transport.protocol import Destination


def block(name, values, *, step=None, seq=None, mode="train", stats=False, dims=None, role=None, **columns):
    """A block of `values[0]`, `values[1]`, ...; any column of `KEYS` can be given, for all or for each."""
    first = values[0, ...] if isinstance(values, np.ndarray) else values[0]
    items = stored_elements(first)
    keys = np.zeros(len(values), KEYS)
    keys["step"] = np.arange(len(values)) if step is None else step
    keys["seq"] = keys["step"] if seq is None else seq
    keys["mode"], keys["time"], keys["epoch"] = MODES.index(mode), time.time(), ABSENT
    keys["train_step"] = keys["step"] if mode == "train" else ABSENT
    if "nonfinite" not in columns and items.dtype != object:
        if isinstance(values, np.ndarray):
            finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        else:
            finite = [np.isfinite(value.values).all() for value in values]
        keys["nonfinite"] = np.where(finite, NonFinite.NO, NonFinite.FOUND)
    for column, value in columns.items():
        keys[column] = ABSENT if value is None else value
    dtype = "string" if items.dtype == object else items.dtype.name
    shape = first.dense_shape if isinstance(first, Sparse) else items.shape
    if stats:
        return Block(name, keys, dtype, shape, None, statistics(values), histograms(values), dims, role)
    return Block(name, keys, dtype, shape, values, dims=dims, role=role)


class Recorder:
    """Numbers `seq` in the order of its calls, unless it is given."""

    def __init__(self, transport):
        self.transport, self._seq = transport, 0
        self.flush = transport.flush

    def tap(self, name, value, *, step=0, **columns):
        values = [value] if hasattr(value, "values") else np.asarray(value)[None]
        self.taps(name, values, step=step, **columns)

    def taps(self, name, values, **columns):
        columns.setdefault("seq", self._seq + np.arange(len(values)))
        self._seq += len(values)
        self.transport.send([block(name, values, **columns)])


@contextlib.contextmanager
def writing(path, *, clean=True, **destination):
    """A `Recorder` on a new attempt. The keywords are those of `Destination`. A loss fails the test."""
    losses = []
    transport = LocalTransport(Destination(path, **destination), lambda *loss: losses.append(loss))
    try:
        yield Recorder(transport)
    finally:
        transport.close(clean=clean)
    assert not losses, losses
