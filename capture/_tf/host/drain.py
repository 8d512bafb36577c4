"""Moves what the replicas have written to the transport."""

from __future__ import annotations

import bdb
import copy
import dataclasses
import functools
import threading
import time
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence

from capture._errors import CaptureError
from capture._options import Options
from capture._record import Block, Record
from capture._runtime import nonfinite
from capture._runtime.flight import Flight
from capture._runtime.notices import Notices
from capture._runtime.problems import Problems
from capture._runtime.steps import Clock, Steps
from capture._spec import Spec
from capture._tf.device.site import Bundle
from capture._tf.host.blocks import blocks_of, in_form
from capture._tf.host.buffer import Buffer
from capture._tf.host.stream import Event, Handed, Moment, Stream, Written
from capture._transports.protocol import Transport

#: A worker, a replica, and what happened there.
Addressed = tuple[int, int, Event]

_FULL = (
    'the buffer was full, and a step that is compiled or runs on a remote worker can\'t empty it. buffer="auto" '
    'grows after such a step, up to 1 GiB. Pass a larger buffer=, or record less with examples= or keep="stats".'
)


class Drain:
    def __init__(
        self, options: Options, transport: Transport, clock: Clock, problems: Problems, workers: int
    ) -> None:
        self.sampling = options.sampling
        #: Held while events are added or drained.
        self.lock = threading.RLock()
        #: Whether each step must be drained as it ends, so that the step at fault is the last, and is in hand.
        self.prompt = options.on_nonfinite == "raise" or options.flight is not None
        #: The records of each tap so far, lost ones too.
        self.recorded: Counter[str] = Counter()
        self.unwanted: set[str] = set()
        self.notices = Notices(transport)
        self.wants = functools.cache(options.wants)
        self._options, self._transport, self._clock, self._problems = options, transport, clock, problems
        self._streams: dict[tuple[int, int], Stream] = {}
        self._suspects = nonfinite.Suspects()
        self._flight = options.flight and Flight(options.flight, has_peers=workers > 1)
        self._has_peers = workers > 1
        self._alarmed = False
        self._heard: set[tuple[str, int]] = set()
        self._allowed = functools.cache(
            lambda name: any(s.matches(name, None) for s in options.allow_nonfinite)
        )

    @property
    def holding(self) -> bool:
        return bool(self._suspects.held)

    def stream(self, worker: int, replica: int) -> Stream:
        key = (worker, replica)
        return self._streams.get(key) or self._streams.setdefault(key, Stream(self.wants))

    def moment(self, steps: Steps | None, offset: int) -> Moment:
        return Moment(steps, offset, self._clock.train_step, time.time())

    def add(self, *events: Addressed) -> None:
        with self.lock:
            for worker, replica, event in events:
                self.stream(worker, replica).events.append(event)

    def lose(self, counts: Mapping[str, int], cause: str) -> None:
        self.recorded.update(counts)
        self._transport.lose(counts)
        self._problems.lost(counts, cause)

    def abandon(self, buffer: Buffer) -> None:
        """Gives up a buffer that can no longer be read."""
        with self.lock:
            buffer.variables.ruin()
            stream = self.stream(buffer.worker, buffer.variables.replica)
            gone = [event for event in stream.events if isinstance(event, Written) and event.buffer is buffer]
            stream.events = [event for event in stream.events if not any(event is other for other in gone)]
            self._write_off(gone, "a compiled function failed, and XLA may have freed the buffer.")

    def run(self, *events: Addressed, everything: bool = False, rewind: Sequence[Buffer] = ()) -> None:
        """Adds the events and drains every stream, so that their callbacks run in this thread.

        With `everything` it holds nothing back, not even the flight recorder's steps. The buffers to `rewind`
        are the caller's own.
        """
        calls: dict[tuple[Bundle, int, int], dict[str, Record]] = {}
        with self.lock:
            self.add(*events)
            blocks, suspects, skipped = self._collect(calls)
            for buffer in rewind:  # before the writer wakes, and takes the interpreter for a while
                buffer.rewind()
            if suspects or skipped or self.holding:
                is_running = (lambda *_: False) if everything else self._clock.is_running
                settled, first = self._suspects.settle(suspects, skipped, is_running)
                blocks += settled
                if first is not None and not self._alarmed:
                    self._raise_alarm(first)
            if self._flight:
                blocks = self._flight.hold(blocks) + (self._flight.release() if everything else [])
            if blocks:
                self._transport.send(blocks)
        # Outside the lock, since a callback may sit in a debugger.
        for (bundle, *_), records in sorted(calls.items(), key=lambda call: _order(call[1])):
            self._call_back(bundle, records)

    def alert_peers(self, mode: str, step: int) -> None:
        """Has the other workers' flight recorders write, unless one of them has asked for that first."""
        if self._has_peers and not self._heard:
            self.notices.raise_alarm(mode, step)

    def listen(self) -> None:
        """Has the flight recorder answer the alarms of other workers."""
        if self._flight and self._has_peers:
            alarms = self.notices.alarms() - self._heard
            with self.lock:
                for alarm in alarms:
                    self._flight.alarm(*alarm)
                self._heard |= alarms

    def _collect(
        self, calls: dict[tuple[Bundle, int, int], dict[str, Record]]
    ) -> tuple[list[Block], list[Block], list[tuple[str, int]]]:
        finite: list[Block] = []
        suspects: list[Block] = []
        skipped = []
        for (worker, replica), stream in list(self._streams.items()):
            if not stream.events:
                continue
            waiting = stream.events
            try:
                drained = stream.drain(self.sampling)
            except Exception as error:  # a device that has failed, for one
                self._write_off(waiting, f"they could not be read back from the device ({error!r}).")
                continue
            skipped += drained.skipped
            self.unwanted |= drained.unwanted
            if drained.lost:
                self.lose(drained.lost, _FULL)
            for pile in drained.piles.values():
                for entry, whole in blocks_of(pile, worker, replica):
                    self.recorded[whole.name] += len(whole)
                    if pile.firing.bundle is not None:
                        for row in range(len(whole)):
                            call = calls.setdefault((pile.firing.bundle, id(pile), row), {})
                            call[whole.name] = whole.record(row, self._transport.attempt)
                    for block in in_form(whole, entry.spec.form(self._options), self.sampling):
                        (suspects if nonfinite.flag(block, self._allows(entry.spec)) else finite).append(
                            block
                        )
        return finite, suspects, skipped

    def _write_off(self, events: Sequence[Event], cause: str) -> None:
        """Counts one record for each tap of each event, since their true number is lost with them."""
        counts: Counter[str] = Counter()
        for event in events:
            if isinstance(event, Written):
                event.buffer.drained = max(event.buffer.drained, event.head)
                counts.update(spec.name for spec in (event.trace.taps if event.trace else ()))
            elif isinstance(event, Handed):
                counts.update(entry.spec.name for entry in event.firing.entries)
        if events:
            self.lose(counts or {"(unknown)": 1}, cause)

    def _allows(self, spec: Spec) -> bool:
        return spec.allow_nonfinite or self._allowed(spec.name)

    def _raise_alarm(self, first: Record) -> None:
        self._alarmed = True
        if self._flight:
            self._flight.alarm(first.mode, first.step)
            self.alert_peers(first.mode, first.step)
        error = nonfinite.describe(first, self._transport.path, self._options.flight)
        self._problems.report("nonfinite", error, self._options.on_nonfinite)

    def _call_back(self, bundle: Bundle, records: dict[str, Record]) -> None:
        # Copies, so that the callback can't change what is being stored.
        value = bundle.assemble({name: copy.deepcopy(record.value) for name, record in records.items()})
        try:
            bundle.callback(dataclasses.replace(next(iter(records.values())), name=bundle.name, value=value))
        except (bdb.BdbQuit, KeyboardInterrupt, SystemExit) as stop:
            self._problems.defer(stop)
        except Exception as cause:
            error = CaptureError(
                f"The callback of the tap {bundle.name!r} raised {cause!r}. Its records are still stored. "
                'Mend the callback, or pass on_error="raise" to see the traceback.'
            )
            # A note, since TensorFlow strips the cause from errors that pass through it.
            error.add_note("".join(traceback.format_exception(cause)))
            self._problems.report(("callback", bundle.name), error, self._options.on_error)


def _order(records: dict[str, Record]) -> tuple[float, int, int]:
    first = next(iter(records.values()))
    return first.time, first.replica, first.seq
