"""Moves what the replicas have written to the transport, in a thread of its own."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence

from capture._core.options import Options
from capture._core.record import Block, Record
from capture._core.spec import Spec
from capture._runtime import nonfinite
from capture._runtime.diagnostics import Diagnostics
from capture._runtime.flight import Flight
from capture._runtime.notices import Notices
from capture._runtime.steps import Clock
from capture._tf.device.host_queue import CAPACITY
from capture._tf.host.blocks import blocks_of, in_form
from capture._tf.host.callbacks import Callbacks
from capture._tf.host.events import Call, Event, Handed
from capture._tf.host.segment import Segment, SegmentLost
from capture._tf.host.sizing import DRAIN_BYTES
from capture._tf.host.stream import Drained, Stream
from capture._transport.protocol import Transport

#: How often the thread looks at the queues, which can't tell it that they are filling.
_POLL_SECONDS = 0.025
#: Places in a queue that are worth draining.
_DRAIN_PLACES = 32
#: Eager code waits while the drain is this far behind. Each tap also counts for what Python's objects take.
_MOST_EAGER_BYTES, _EAGER_TAP_BYTES = 64 << 20, 4 << 10


class Drain:
    def __init__(
        self, options: Options, transport: Transport, clock: Clock, problems: Diagnostics, workers: int
    ) -> None:
        self.sampling = options.sampling
        #: Held while anything is drained. The training thread adds events without it.
        self.lock = threading.RLock()
        #: Whether training waits for each step to be drained, so that the step at fault is the last.
        self.prompt = options.on_nonfinite == "raise"
        #: Whether each step leaves the device as it ends.
        self.each_step = self.prompt or options.flight is not None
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
        self._segments: deque[Segment] = deque()  # that have ended, and are still on their devices
        self._callbacks = Callbacks(problems, options.on_error)
        self._progress = threading.Condition()  # guards the next two
        self._eager_bytes = 0
        self._stopping = False
        self._woken, self._urged = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, name="capture-drain", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Ends the thread. What it has left waits for `run`."""
        self._stopping = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join()

    def stream(self, worker: int, replica: int) -> Stream:
        key = (worker, replica)
        return self._streams.get(key) or self._streams.setdefault(key, Stream(self.wants))

    def add_eager(self, stream: Stream, event: Handed) -> None:
        with self._progress:
            self._eager_bytes += event.nbytes + _EAGER_TAP_BYTES
            stream.events.append(event)
        if self._eager_bytes >= DRAIN_BYTES:
            self.wake()
        if self._eager_bytes > _MOST_EAGER_BYTES + event.nbytes:
            self._wait_until(lambda: self._eager_bytes <= _MOST_EAGER_BYTES)

    def lose(self, counts: Mapping[str, int], cause: str) -> None:
        with self._progress:
            self.recorded.update(counts)
        self._transport.lose(counts)
        self._problems.lost(counts, cause)

    def fetch_soon(self, segment: Segment) -> None:
        self._segments.append(segment)
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def wait(self, attempt: Callable[[float], bool]) -> None:
        """Backpressure: repeats `attempt(seconds to wait)` until the drain's progress lets it succeed."""
        while not attempt(_POLL_SECONDS) and not self._stopping:
            self._urged = True
            self.wake()

    def wait_for(self, calls: Sequence[Call]) -> None:
        """Returns once the calls have been numbered, though their records may not be sent yet."""
        self._wait_until(lambda: all(call.drained for call in calls))

    def run(self, *, force: bool = True, everything: bool = False) -> None:
        """Drains in this thread, and runs the callbacks that are due.

        With `everything` it holds nothing back, not even the flight recorder's steps.
        """
        self._drain(force=force, everything=everything)
        self._callbacks.run()  # outside the lock, since one may sit in a debugger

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

    def _wait_until(self, done: Callable[[], bool]) -> None:
        def attempt(seconds: float) -> bool:
            with self._progress:
                return self._progress.wait_for(done, seconds)

        self.wait(attempt)

    def _serve(self) -> None:
        # The transport has the other half of `flush_every`.
        interval = self._options.flush_every / 2
        deadline, behind = time.monotonic() + interval, False
        while not self._stopping:
            woken = behind or self._woken.wait(min(_POLL_SECONDS, interval))
            self._woken.clear()
            urged, self._urged = self._urged, False
            if late := time.monotonic() >= deadline:
                deadline = time.monotonic() + interval
            try:
                places = self._fullest_queue()
                behind = places >= CAPACITY // 2
                if woken or late or places >= _DRAIN_PLACES or self.each_step or self._suspects.held:
                    self._drain(force=late or urged or behind)
            except Exception as error:
                behind = False
                self._problems.report(("drain", type(error).__name__), error, self._options.on_error)

    def _fullest_queue(self) -> int:
        queues = {queue for event in self._waiting() if isinstance(event, Call) for queue in event.queues}
        return max((queue.size_if_reachable() for queue in queues), default=0)

    def _waiting(self) -> list[Event]:
        return [event for stream in list(self._streams.values()) for event in stream.events.copy()]

    def _drain(self, *, force: bool, everything: bool = False) -> None:
        with self.lock:
            while self._segments:
                with contextlib.suppress(
                    SegmentLost
                ):  # the calls that wrote to it will count their records as lost
                    self._segments.popleft().fetch(peek=None)
            blocks: list[Block] = []
            suspects: list[Block] = []
            skipped: list[tuple[str, int]] = []
            # All at one moment, so that no replica gets ahead of another in the flight recorder.
            waiting = [
                (key, stream, stream.ready(force=force)) for key, stream in list(self._streams.items())
            ]
            for (worker, replica), stream, events in waiting:
                if events:
                    drained = stream.drain(events, self.sampling, force=force)
                    self._account(drained)
                    skipped += drained.tally.skipped
                    self._decode(drained, worker, replica, blocks, suspects)
            if suspects or skipped or self._suspects.held:
                unfinished = set() if everything else self._unfinished_steps()
                settled, first = self._suspects.settle(suspects, skipped, unfinished)
                blocks += settled
                if first is not None and not self._alarmed:
                    self._raise_alarm(first)
            if self._flight:
                blocks = self._flight.hold(blocks) + (self._flight.release() if everything else [])
            if blocks:
                self._transport.send(blocks)

    def _account(self, drained: Drained) -> None:
        self.unwanted |= drained.tally.unwanted
        for cause, counts in drained.lost.items():
            if counts:
                self.lose(counts, cause)
        with self._progress:
            for event in drained.finished:
                if isinstance(event, Handed):
                    self._eager_bytes -= event.nbytes + _EAGER_TAP_BYTES
                else:
                    event.drained = True
            self._progress.notify_all()

    def _decode(
        self, drained: Drained, worker: int, replica: int, finite: list[Block], suspects: list[Block]
    ) -> None:
        counts: Counter[str] = Counter()
        for batch in drained.batches.values():
            pairs = list(blocks_of(batch, worker, replica))
            if batch.group.bundle is not None:
                self._callbacks.add(
                    batch.group.bundle, [block for _, block in pairs], self._transport.attempt
                )
            for entry, whole in pairs:
                counts[whole.name] += len(whole)
                for block in in_form(whole, entry.spec.form(self._options), self.sampling):
                    (suspects if nonfinite.flag(block, self._allows(entry.spec)) else finite).append(block)
        with self._progress:
            self.recorded.update(counts)

    def _unfinished_steps(self) -> set[tuple[str, int]]:
        """The modes and numbers of the steps that are running, or whose writes are not all drained."""
        running = self._clock.running()
        steps = {*running, *(event.moment.steps for event in self._waiting())}
        return {(one.mode, one.number(n)) for one in steps if one is not None for n in range(one.planned)}

    def _allows(self, spec: Spec) -> bool:
        return spec.allow_nonfinite or self._allowed(spec.name)

    def _raise_alarm(self, first: Record) -> None:
        self._alarmed = True
        if self._flight:
            self._flight.alarm(first.mode, first.step)
            self.alert_peers(first.mode, first.step)
        error = nonfinite.describe(first, self._transport.path, self._options.flight)
        self._problems.report("nonfinite", error, self._options.on_nonfinite)
