"""Runs the callbacks of taps, in a thread that waits for them and never in the drain's."""

from __future__ import annotations

import bdb
import copy
import dataclasses
import threading
import traceback
from collections import Counter, defaultdict

from capture._core.errors import CaptureError
from capture._core.record import Record
from capture._core.spec import CallbackGroup
from capture._runtime.stages import Drained, Stage, StageContext


class Callbacks(Stage):
    order = 10  # they get values, whatever is kept

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._diagnostics = context.diagnostics
        self._due: list[tuple[CallbackGroup, list[Record]]] = []
        self._lock = threading.Lock()

    def process(self, drained: Drained) -> None:
        """Each write gets one call."""
        writes, rows = defaultdict(list), Counter[tuple[int, str]]()
        for block, _, group, batch in drained.blocks:
            for row in range(len(block)) if group is not None else ():
                writes[group, batch, rows[batch, block.name]].append(block.record(row, self.context.attempt))
                rows[batch, block.name] += 1
        with self._lock:
            self._due += [(group, records) for (group, *_), records in writes.items() if group is not None]

    def after_drain(self) -> None:
        with self._lock:
            due, self._due = self._due, []
        for group, records in sorted(due, key=lambda call: _order(call[1][0])):
            self._call(group, records)

    def _call(self, group: CallbackGroup, records: list[Record]) -> None:
        # Copies, so that the callback can't change what is being stored.
        value = group.assemble({record.name: copy.deepcopy(record.value) for record in records})
        try:
            group.callback(dataclasses.replace(records[0], name=group.name, value=value))
        except (bdb.BdbQuit, KeyboardInterrupt, SystemExit) as stop:
            self._diagnostics.defer(stop)
        except Exception as cause:
            error = CaptureError(
                f"The callback of the tap {group.name!r} raised {cause!r}. Its records are still stored. "
                'Fix the callback, or pass on_error="raise" to see the traceback.'
            )
            # A note, since TensorFlow strips the cause from errors that pass through it.
            error.add_note("".join(traceback.format_exception(cause)))
            self._diagnostics.report(("callback", group.name), error, self._diagnostics.on_error)


def _order(record: Record) -> tuple[float, int, int]:
    return record.time, record.replica, record.seq
