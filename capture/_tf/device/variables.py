"""The variables of one replica's buffer.

They outlive a session, shrunk to nothing, because a function traced in one session records in the next.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from capture._record import Array
from capture._sampling import Rule
from capture._tf import internals
from capture._tf.device.words import PAGE

# The cursor's fields. HEAD counts every page ever written, and the next write goes to row HEAD - BASE; the
# host empties the buffer by moving BASE up. TICK counts the steps within one call, LOST the pages that found
# no room, and KEY tells Python callbacks which buffer they serve.
HEAD, BASE, TICK, CAPACITY, LOST, KEY = range(6)
CURSOR = 6


class Cell:
    """One variable, which the host reads and assigns eagerly or through a v1 Session."""

    def __init__(self, dtype: Any, shape: tuple[int | None, ...], idle: Array) -> None:
        self.dtype, self.shape, self.idle = dtype, shape, idle
        self.handle = internals.new_handle(dtype, shape)
        if tf.executing_eagerly():
            self.assign(idle, None)
        else:  # built now, since the graph may be finalized before it runs
            self._feed = tf.compat.v1.placeholder(dtype, shape)
            self._assign = tf.raw_ops.AssignVariableOp(resource=self.handle, value=self._feed)
            self._read = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=dtype)

    def assign(self, value: Array, session: Any) -> None:
        if session is None:
            tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)
        else:
            session.run(self._assign, {self._feed: value})

    def read(self, session: Any) -> Any:
        if session is None:
            return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype).numpy()
        return session.run(self._read)


class Pages(Cell):
    """The rows that hold the records."""

    def __init__(self, word: Any) -> None:
        super().__init__(word, (None, PAGE), np.zeros((1, PAGE), word.as_numpy_dtype))
        if not tf.executing_eagerly():
            self._span = tf.compat.v1.placeholder(tf.int32, [2])
            self._allocation = self._allocate(self._span[1])
            self._rows = self._gather(tf.range(self._span[0], self._span[1]))

    def allocate(self, rows: int, session: Any) -> None:
        if session is None:
            self.assign(self.idle, None)  # frees the old rows first
            with tf.device(self.handle.device):
                self._allocate(rows)
        else:
            session.run(self._allocation, {self._span: (0, rows)})

    def rows(self, start: int, stop: int, session: Any) -> Array:
        """A copy of these rows on the host. Slicing would first copy the whole variable."""
        if session is not None:
            return np.asarray(session.run(self._rows, {self._span: (start, stop)}))
        indices = np.arange(start, stop, dtype=np.int32)
        if "TPU" in self.handle.device:  # which compiles a gather for each length
            indices = np.pad(indices, (0, (1 << (stop - start).bit_length()) - len(indices)))
        return np.asarray(memoryview(self._gather(indices)))[: stop - start]

    def _allocate(self, rows: Any) -> Any:
        return tf.raw_ops.AssignVariableOp(resource=self.handle, value=tf.zeros([rows, PAGE], self.dtype))

    def _gather(self, indices: Any) -> Any:
        with internals.without_op_callbacks():
            return tf.raw_ops.ResourceGather(resource=self.handle, indices=indices, dtype=self.dtype)


class Variables:
    """Make one under `tf.init_scope`, on the device where it is to live."""

    def __init__(self, replica: int, word: Any) -> None:
        self.replica, self.word = replica, word
        self.graph = None if tf.executing_eagerly() else internals.default_graph()
        self.pages = Pages(word)
        self.cursor = Cell(tf.int64, (CURSOR,), np.zeros(CURSOR, np.int64))
        #: For each site, how often it found no room.
        self.misses = Cell(tf.int64, (None,), np.zeros(1, np.int64))
        #: For each rule, whether each step of the running call is recorded.
        self.gates: dict[Rule, Cell] = {}
        self.device: str = self.pages.handle.device
        #: XLA has freed their memory, and any use of them would crash the process.
        self.ruined = False
        self.mutex = internals.new_mutex()

    @property
    def handles(self) -> list[Any]:
        return [
            self.mutex,
            *(cell.handle for cell in (self.pages, self.cursor, self.misses, *self.gates.values())),
        ]

    def ruin(self) -> None:
        self.ruined = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # never freed, not even at exit

    def gate(self, rule: Rule) -> Cell:
        if rule not in self.gates:
            with outside_traces(self.device):
                self.gates[rule] = Cell(tf.bool, (None,), np.zeros(1, bool))
        return self.gates[rule]

    def twin(self, device: str) -> Variables:
        with outside_traces(device):
            return Variables(self.replica, self.word)

    def stand_ins(self, twin: Variables) -> dict[int, Any]:
        """The twin's handles, by the `id` of those they replace in a call."""
        pairs = [(self.pages, twin.pages), (self.cursor, twin.cursor), (self.misses, twin.misses)]
        pairs += [(gate, twin.gate(rule)) for rule, gate in list(self.gates.items())]
        return {id(ours.handle): theirs.handle for ours, theirs in pairs}


@contextlib.contextmanager
def outside_traces(device: str | None) -> Iterator[None]:
    with tf.init_scope(), tf.name_scope("capture/"), contextlib.ExitStack() as stack:
        if device is not None:
            stack.enter_context(tf.device(None))
            stack.enter_context(tf.device(device or None))
        yield


_eager: dict[tuple[Any, ...], Variables] = {}


def variables_for(replica: int, device: str | None, word: Any) -> Variables:
    """The variables of `replica` on `device`, or with `None`, wherever a variable made here would go."""
    with outside_traces(device):
        if tf.executing_eagerly():
            known, where = _eager, (internals.eager_context_id(), internals.new_handle(word, ()).device)
        else:
            known, where = internals.notes(internals.default_graph()).setdefault("variables", {}), (0, device)
        key = (replica, word, *where)
        if key not in known or known[key].ruined:
            known[key] = Variables(replica, word)
        return known[key]
