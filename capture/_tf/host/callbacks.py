"""Runs the callbacks of taps, in a thread that waits for them and never in the drain's."""

from __future__ import annotations

import bdb
import copy
import dataclasses
import threading
import traceback
from collections import defaultdict
from collections.abc import Sequence

from capture._core.errors import CaptureError
from capture._core.record import Block, Record
from capture._runtime.diagnostics import Diagnostics
from capture._tf.device.layout import Bundle


class Callbacks:
    def __init__(self, problems: Diagnostics, on_error: str) -> None:
        self._problems, self._on_error = problems, on_error
        self._due: list[tuple[Bundle, list[Record]]] = []
        self._lock = threading.Lock()

    def add(self, bundle: Bundle, blocks: Sequence[Block], attempt: int) -> None:
        """Takes the blocks of one batch of writes. Each write gets one call."""
        writes, rows = defaultdict(list), defaultdict[str, int](int)
        for block in blocks:
            for row in range(len(block)):
                writes[rows[block.name]].append(block.record(row, attempt))
                rows[block.name] += 1
        with self._lock:
            self._due += [(bundle, records) for records in writes.values()]

    def run(self) -> None:
        with self._lock:
            due, self._due = self._due, []
        for bundle, records in sorted(due, key=lambda call: _order(call[1][0])):
            self._call(bundle, records)

    def _call(self, bundle: Bundle, records: list[Record]) -> None:
        # Copies, so that the callback can't change what is being stored.
        value = bundle.assemble({record.name: copy.deepcopy(record.value) for record in records})
        try:
            bundle.callback(dataclasses.replace(records[0], name=bundle.name, value=value))
        except (bdb.BdbQuit, KeyboardInterrupt, SystemExit) as stop:
            self._problems.defer(stop)
        except Exception as cause:
            error = CaptureError(
                f"The callback of the tap {bundle.name!r} raised {cause!r}. Its records are still stored. "
                'Mend the callback, or pass on_error="raise" to see the traceback.'
            )
            # A note, since TensorFlow strips the cause from errors that pass through it.
            error.add_note("".join(traceback.format_exception(cause)))
            self._problems.report(("callback", bundle.name), error, self._on_error)


def _order(record: Record) -> tuple[float, int, int]:
    return record.time, record.replica, record.seq
