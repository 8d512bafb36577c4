"""Moves what the replicas have written to the transport, in a thread of its own.

A back end that has a write's tensors calls `Drain.write`, and the records are numbered and stored. One whose writes
wait elsewhere, as in a queue or a buffer, adds an `Event` of its own kind to a `Stream`. Either way the training thread
goes on at once, and waits only when the drain is far behind.

The drain keeps the session's ledger. Records are counted as they get their numbers, and again as the transport takes
them. What is in neither the transport nor a stage by the end of a drain is counted as lost, whatever the reason was.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from capture._core.errors import CaptureWarning
from capture._core.options import Options
from capture._core.record import HIDDEN, Array, Ledger
from capture._runtime.blocks import blocks_of, transformed_while_scaled
from capture._runtime.diagnostics import Diagnostics
from capture._runtime.numbering import Numbering, ScalerEvent, WriteNotes, WriteTime
from capture._runtime.sampler import Sampler
from capture._runtime.signals import DeferredSignals
from capture._runtime.stages import Drained, Stage, TapBlock
from capture._runtime.steps import StepClock, StepId, StepSpan
from capture._runtime.writes import Batches, WriteBatch, WriteGroup, add_write
from capture._transport.protocol import Transport

#: How often the thread looks at the queues, which can't tell it that they are filling.
_POLL_SECONDS = 0.025
#: While they fill slowly it looks less often, since each look takes an op and the GIL from the step.
_LONGEST_POLL_SECONDS = 0.2
#: This much is worth draining: of bytes, and as a share of a queue.
DRAIN_BYTES, _DRAIN_SHARE = 8 << 20, 1 / 32
#: `write` waits while the drain is this far behind. Each write also counts for what Python's objects take.
_MOST_HANDED_BYTES, _WRITE_BYTES = 64 << 20, 4 << 10
UNACCOUNTED = "they went missing on their way to the store. That is a fault in capture: please report it."
_FULL = (
    'the buffer was full, and a compiled step can\'t empty it. buffer="auto" grows after such a step, up to 1 GiB. '
    'Pass a larger buffer=, or record less with examples= or keep="stats".'
)
_SCALED = (
    "The `transform` of {!r} got a gradient that held the loss scale, and its result was then divided by the scale. "
    "That is right for a slice, a mean or a norm, and wrong for a square, a logarithm or a threshold. Apply those "
    "when you read the run."
)


class Outcome(enum.Enum):
    RUNNING = enum.auto()
    RETURNED = enum.auto()
    ENDED_EARLY = enum.auto()  # as when the data runs out, or unused work is skipped
    FAILED = enum.auto()  # so the taps that it didn't write are lost
    CANCELLED = enum.auto()  # what it wrote doesn't count


class Unreadable(Exception):
    """Writes can no longer be read. The message is the cause."""

    @classmethod
    def of(cls, error: Exception) -> Unreadable:
        return (
            error
            if isinstance(error, cls)
            else cls(f"they could not be read back from the device ({error!r}).")
        )


class Queue(Protocol):
    def fullness(self) -> float:
        """From 0 to 1. A step that writes to a full one waits for the drain."""


@dataclass(eq=False, slots=True, kw_only=True)
class Event:
    """One replica's part in something that writes, such as a call of a traced step."""

    moment: WriteTime
    outcome: Outcome = Outcome.RUNNING
    queues: Sequence[Queue] = ()
    nbytes: int = 0  # that it holds until it is drained
    unreadable: str | None = None  # why, if it is
    drained: bool = False
    polled: bool = False  # its queues have been looked at since it ended

    def read(self, outcome: Outcome, reading: Reading) -> bool:
        """Has its new writes numbered, in their order. Returns whether it got to the end of those so far."""
        raise NotImplementedError

    def discard(self, outcome: Outcome) -> None:
        """In place of `read`, once its writes can't be read or don't count."""

    def unread(self) -> Iterable[str]:
        """A name for each of its records that is known not to have been read."""
        raise NotImplementedError


@dataclass(eq=False, slots=True, kw_only=True)
class _HandedWrite(Event):
    group: WriteGroup
    fetch: Callable[[], Sequence[Array]]

    def read(self, outcome: Outcome, reading: Reading) -> bool:
        batch = add_write(reading.batches, self.group, self.fetch())
        reading.numbering.number(batch, self.moment, 0, None, reading.notes)
        return True

    def unread(self) -> Iterable[str]:
        return self.group.names


@dataclass
class Reading:
    """What one drain gets from one replica."""

    numbering: Numbering
    #: If even a buffer that is in use is to be read, an object that stands for this drain.
    peek: object | None
    batches: Batches = field(default_factory=dict)
    notes: WriteNotes = field(default_factory=WriteNotes)
    #: By cause, a name for each record that is gone.
    lost: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    finished: list[Event] = field(default_factory=list)


@dataclass(eq=False)
class Stream:
    """All that one replica does, in program order."""

    numbering: Numbering
    #: Any thread may append to it.
    events: deque[Event] = field(default_factory=deque)

    def ready(self, *, force: bool) -> list[tuple[Event, Outcome]]:
        """The events that can be drained now. Without `force` they end before the first call that is running.

        Each comes with its present outcome: only of a call that has ended by now will a fetch have everything.
        """
        pairs = ((event, event.outcome) for event in self.events.copy())
        return list(itertools.takewhile(lambda pair: force or pair[1] is not Outcome.RUNNING, pairs))

    def read(self, events: Sequence[tuple[Event, Outcome]], reading: Reading) -> None:
        """Fetches and numbers the events, up to the first that has to wait."""
        for event, outcome in events:
            try:
                if event.unreadable or outcome is Outcome.CANCELLED:
                    event.discard(outcome)
                elif not event.read(outcome, reading):
                    break
            except Exception as error:  # a device or a worker that has failed, for one
                event.unreadable = str(Unreadable.of(error))
                reading.batches = {key: batch for key, batch in reading.batches.items() if batch.is_numbered}
                event.discard(outcome)
            if outcome is not Outcome.RUNNING:
                self.events.remove(event)
                reading.finished.append(event)
                if event.unreadable and outcome is not Outcome.CANCELLED:
                    reading.lost[event.unreadable] += event.unread()


class Drain:
    def __init__(
        self,
        *,
        options: Options,
        worker: int,
        sampler: Sampler,
        clock: StepClock,
        stages: Sequence[Stage],
        transport: Transport,
        signals: DeferredSignals,
        diagnostics: Diagnostics,
    ) -> None:
        #: Held while anything is drained. The training thread adds events without it.
        self.lock = threading.RLock()
        #: Whether training waits for each step to be drained, so that the step at fault is the last.
        self.prompt = options.on_nonfinite == "raise"
        #: Whether each step leaves the device as it ends.
        self.each_step = self.prompt or options.flight is not None
        #: The records of each tap so far, lost ones too.
        self.recorded: Counter[str] = Counter()
        self.unwanted: set[str] = set()
        #: Those that have a number, and have been neither sent nor counted as lost.
        self._unsent: Counter[str] = Counter()
        self._worker, self._sampler, self._clock, self._stages = worker, sampler, clock, stages
        self._transport, self._signals, self._diagnostics = transport, signals, diagnostics
        self._interval = options.flush_every / 2  # the transport has the other half
        self._streams: dict[tuple[int, int], Stream] = {}
        #: By stream, the writes that have been numbered and are not yet blocks, and what loss scalers did in them.
        self._batches: dict[tuple[int, int], Batches] = {}
        self._scaler_events: list[tuple[tuple[int, int], ScalerEvent]] = []
        self._fetches: deque[Callable[[], object]] = deque()
        self._progress = threading.Condition()  # guards the next two
        self._handed_bytes = 0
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
        return self._streams.get(key) or self._streams.setdefault(
            key, Stream(Numbering(self._sampler, self._transport.next_steps))
        )

    def write(
        self,
        steps: StepSpan | None,
        replica: int,
        group: WriteGroup,
        fetch: Callable[[], Sequence[Array]],
        nbytes: int,
    ) -> None:
        """Takes a write of `nbytes` that a replica has just made. The drain calls `fetch` for its tensors."""
        self.add(
            steps,
            replica,
            functools.partial(_HandedWrite, group=group, fetch=fetch),
            nbytes=nbytes,
            names=(entry.spec.name for entry in group.entries),
            has_callbacks=group.callback_group is not None,
        )

    def add(
        self,
        steps: StepSpan | None,
        replica: int,
        make_event: Callable[..., Event],
        *,
        nbytes: int,
        names: Iterable[str],
        has_callbacks: bool,
    ) -> Event:
        """Takes all that a replica has just written of these taps, as an event that has ended."""
        stream, offset = self.stream(self._worker, replica), 0
        with self._signals:
            if steps is None:
                stream.numbering.count_as_read(names)
            else:
                steps.began, offset = True, steps.finished.get(replica, 0)
            moment = WriteTime(steps, offset, self._clock.train_step, time.time())
            event = make_event(moment=moment, outcome=Outcome.RETURNED, nbytes=nbytes + _WRITE_BYTES)
            with self._progress:
                self._handed_bytes += event.nbytes
                stream.events.append(event)
            if self._handed_bytes >= DRAIN_BYTES:
                self.wake()
            if self._handed_bytes > _MOST_HANDED_BYTES + nbytes:
                self._wait_until(lambda: self._handed_bytes <= _MOST_HANDED_BYTES)
            if has_callbacks or (self.prompt and steps is None):
                self.run()
        return event

    def lose(self, counts: Mapping[str, int], cause: str) -> None:
        """Counts records that were lost before they got their numbers."""
        if counts := _visible(counts):
            with self._progress:
                self.recorded.update(counts)
            self._count_lost(counts, cause)

    def fetch_soon(self, fetch: Callable[[], object], *, urgently: bool = False) -> None:
        """Has the drain call `fetch`, which brings a filled buffer to the host, before it reads any event.

        `urgently` also drains the calls that are running, or their buffers would pile up on the host.
        """
        self._fetches.append(fetch)
        self._urged |= urgently
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def wait(self, attempt: Callable[[float], bool]) -> None:
        """Backpressure: repeats `attempt(seconds to wait)` until the drain's progress lets it succeed."""
        while not attempt(_POLL_SECONDS) and not self._stopping:
            self._urged = True
            self.wake()

    def wait_for(self, events: Sequence[Event]) -> None:
        """Returns once the events have been numbered, though their records may not be sent yet."""
        self._wait_until(lambda: all(event.drained for event in events))

    def run(self, *, force: bool = True, everything: bool = False) -> None:
        """Drains in this thread, and runs the callbacks that are due.

        With `everything` it holds nothing back, not even the flight recorder's steps.
        """
        with self._signals:
            self._drain(force=force, everything=everything)
            for stage in self._stages:
                stage.after_drain()  # outside the lock, since a callback may sit in a debugger

    @contextlib.contextmanager
    def caught_up(self) -> Iterator[None]:
        """In the block the stages have seen all that was written before it, and get nothing more."""
        with self._signals, self.lock:
            self.run()
            yield

    def flush(self, *, everything: bool) -> None:
        """As `run`, but the ledger takes the running steps for ended, since a checkpoint may be saved inside one."""
        ledger = self._ledger()
        self.run(everything=everything)
        self._transport.account(ledger)

    def close(self, *, clean: bool) -> None:
        """The last drain, once the thread has stopped. The ledger then says how many records there were."""
        try:
            self._drain(force=True, everything=not clean, last=clean)
            for stream in self._streams.values():
                for event in stream.events.copy():
                    if event.outcome is not Outcome.RUNNING:
                        self._lose_wanted(event.unread(), UNACCOUNTED)
            for stage in self._stages:
                stage.after_drain()
        finally:
            unwanted = sum((stage.withheld() for stage in self._stages if not stage.holding), Counter[str]())
            self._transport.account(replace(self._ledger(), made=dict(self.recorded - unwanted)))

    def _wait_until(self, done: Callable[[], bool]) -> None:
        def attempt(seconds: float) -> bool:
            with self._progress:
                return self._progress.wait_for(done, seconds)

        self.wait(attempt)

    def _serve(self) -> None:
        interval = self._interval
        emptied = time.monotonic()
        deadline, behind, pause = emptied + interval, False, _POLL_SECONDS
        while not self._stopping:
            woken = behind or self._woken.wait(min(pause, deadline - time.monotonic()))
            self._woken.clear()
            urged, self._urged = self._urged, False
            if late := time.monotonic() >= deadline:
                deadline = time.monotonic() + interval
            try:
                fullness = self._poll_queues()
                behind = fullness >= 0.5
                prompt = self.each_step or any(stage.holding for stage in self._stages)
                now, due = time.monotonic(), late or prompt
                # How long a share takes to fill, at the rate since the last drain.
                filling = (now - emptied) * _DRAIN_SHARE / fullness if fullness else math.inf
                if due or woken or fullness >= _DRAIN_SHARE:
                    emptied = now
                    self._drain(force=late or urged or behind, for_room=not due)
                left = 0 if prompt or woken else emptied + filling - time.monotonic()
                pause = min(max(left, _POLL_SECONDS), 2 * pause, _LONGEST_POLL_SECONDS)
            except Exception as error:
                behind = False
                self._diagnostics.report(("drain", type(error).__name__), error, self._diagnostics.on_error)

    def _poll_queues(self) -> float:
        """How full the fullest is. Asking one takes an op, and it has gained nothing if its calls had all ended."""
        fresh = [event for event in self._waiting() if not event.polled]
        for event in fresh:
            event.polled = event.outcome is not Outcome.RUNNING
        return max((queue.fullness() for queue in {q for event in fresh for q in event.queues}), default=0)

    def _waiting(self) -> list[Event]:
        return [event for stream in list(self._streams.values()) for event in stream.events.copy()]

    def _drain(
        self, *, force: bool, everything: bool = False, last: bool = False, for_room: bool = False
    ) -> None:
        """With `for_room`, it stops once it has read the writes, if they then take little memory.

        Values that are reduced as they are read must leave the queue at every step. Making a block of each tap that
        often would take longer than reducing them.
        """
        ledger = None
        with self.lock, self._settling() as errors:
            ledger = self._ledger_of_ended_steps() if force else None
            self._read(errors, force=force)
            held = (batch.nbytes for batches in self._batches.values() for batch in batches.values())
            if for_room and not errors and sum(held) < DRAIN_BYTES // 2:
                return
            drained = Drained(set if last else self._unfinished_steps, everything)
            drained.scaler_events, self._scaler_events = self._scaler_events, []
            waiting, self._batches = self._batches, {}
            for (worker, replica), batches in waiting.items():
                for batch in batches.values():
                    with _noting(errors):
                        self._decode(batch, worker, replica, drained)
            for stage in self._stages:
                stage.process(drained)
            if drained.blocks:
                self._transport.send([one.block for one in drained.blocks])
            for one in drained.blocks:
                self._unsent[one.block.name] -= len(one.block)
        if ledger is not None:
            self._transport.account(ledger)

    def _read(self, errors: list[Exception], *, force: bool) -> None:
        while self._fetches:
            with contextlib.suppress(
                Unreadable
            ):  # the events that wrote there will count their records as lost
                self._fetches.popleft()()
        # All at one moment, so that no replica gets ahead of another in the flight recorder.
        waiting = [(key, stream, stream.ready(force=force)) for key, stream in list(self._streams.items())]
        for key, stream, events in waiting:
            if events:
                reading = Reading(stream.numbering, object() if force else None, self._batches.get(key, {}))
                with _noting(errors):
                    stream.read(events, reading)
                self._batches[key] = reading.batches
                self._account(reading)
                self._scaler_events += [(key, one) for one in reading.notes.scaler_events]

    @contextlib.contextmanager
    def _settling(self) -> Iterator[list[Exception]]:
        """Around a drain, however it ends. An error in the block or in the list is given as the cause of a loss."""
        errors: list[Exception] = []
        try:
            with _noting(errors):
                yield errors
        finally:
            missing = Counter[str]() if self._batches else +self._unsent  # or a later drain will send them
            for stage in self._stages if missing else ():
                missing -= stage.withheld()
            self._unsent.subtract(missing)
            if missing:
                self._count_lost(
                    missing, f"the session's drain raised {errors[0]!r}." if errors else UNACCOUNTED
                )
            for error in () if missing else errors:
                self._diagnostics.report(("drain", type(error).__name__), error, self._diagnostics.on_error)

    def _lose_wanted(self, names: Iterable[str], cause: str) -> None:
        self.lose(Counter(filter(self._sampler.wants, names)), cause)

    def _count_lost(self, counts: Mapping[str, int], cause: str) -> None:
        self._transport.lose(counts)
        self._diagnostics.lost(counts, cause)

    def _ledger(self) -> Ledger:
        ledger = self._clock.ledger()
        of_taps = Counter[str]()
        for stream in list(self._streams.values()):
            of_taps |= Counter(stream.numbering.next_steps())
        return replace(ledger, next_steps={**ledger.next_steps, **of_taps})

    def _ledger_of_ended_steps(self) -> Ledger:
        ledger = self._ledger()
        next_steps = dict(ledger.next_steps)
        for steps in self._clock.running():
            next_steps[steps.mode] = min(steps.first, next_steps.get(steps.mode, steps.first))
        return replace(ledger, next_steps=next_steps)

    def _account(self, reading: Reading) -> None:
        self.unwanted |= reading.notes.unwanted
        made = _visible(reading.notes.made())
        self._unsent.update(made)
        for cause, names in reading.lost.items():
            self._lose_wanted(names, cause)
        self.lose(reading.notes.lost, _FULL)
        with self._progress:
            self.recorded.update(made)
            for event in reading.finished:
                self._handed_bytes -= event.nbytes
                event.drained = True
            self._progress.notify_all()

    def _decode(self, batch: WriteBatch, worker: int, replica: int, drained: Drained) -> None:
        number = len(drained.blocks)
        for name in transformed_while_scaled(batch)[:1]:
            self._diagnostics.report("transform", CaptureWarning(_SCALED.format(name)), "warn")
        for entry, block in blocks_of(batch, worker, replica):
            drained.blocks.append(TapBlock(block, entry.spec, batch.group.callback_group, number))

    def _unfinished_steps(self) -> set[StepId]:
        running = self._clock.running()
        steps = {*running, *(event.moment.steps for event in self._waiting())}
        return {(one.mode, one.number(n)) for one in steps if one is not None for n in range(one.planned)}


def _visible(counts: Mapping[str, int]) -> dict[str, int]:
    """Hidden taps give no records. A missing batch is told of only if a step that needs it is to be kept."""
    return {name: count for name, count in counts.items() if not name.startswith(HIDDEN)}


@contextlib.contextmanager
def _noting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)
