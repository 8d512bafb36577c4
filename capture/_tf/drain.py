"""Moves what the replicas have written to the transport, in a thread of its own.

It keeps the session's ledger. Records are counted as they get their numbers, and again as the transport takes them.
What is in neither the transport nor a stage by the end of a drain is counted as lost, whatever the reason was.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from capture._core.errors import CaptureWarning
from capture._core.options import Options
from capture._core.record import Ledger
from capture._core.replay import HIDDEN
from capture._runtime.blocks import blocks_of, transformed_while_scaled
from capture._runtime.diagnostics import Diagnostics
from capture._runtime.sampler import Sampler
from capture._runtime.stages import Drained, Stage, TapBlock
from capture._runtime.steps import StepClock, StepId
from capture._runtime.writes import WriteBatch
from capture._tf import internals
from capture._tf.buffer_reader import Generation, GenerationLost
from capture._tf.gates import Gates
from capture._tf.queue import CAPACITY
from capture._tf.readback import FULL, UNACCOUNTED, Call, DrainResult, EagerWrite, Event, Outcome, Stream
from capture._tf.sizing import DRAIN_BYTES
from capture._transport.protocol import Transport

#: How often the thread looks at the queues, which can't tell it that they are filling.
_POLL_SECONDS = 0.025
#: Places in a queue that are worth draining.
_DRAIN_PLACES = 32
#: Eager code waits while the drain is this far behind. Each tap also counts for what Python's objects take.
_MOST_EAGER_BYTES, _EAGER_TAP_BYTES = 64 << 20, 4 << 10
_SCALED = (
    "The `transform` of {!r} got a gradient that held the loss scale, and its result was then divided by the scale. "
    "That is right for a slice, a mean or a norm, and wrong for a square, a logarithm or a threshold. Apply those "
    "when you read the run."
)


class Drain:
    def __init__(
        self,
        options: Options,
        sampler: Sampler,
        clock: StepClock,
        gates: Gates,
        stages: Sequence[Stage],
        transport: Transport,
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
        self._sampler, self._clock, self._gates, self._stages = sampler, clock, gates, stages
        self._transport, self._diagnostics = transport, diagnostics
        self._interval = options.flush_every / 2  # the transport has the other half
        self._streams: dict[tuple[int, int], Stream] = {}
        self._generations: deque[Generation] = deque()  # that have ended, and are still on their devices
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
        return self._streams.get(key) or self._streams.setdefault(
            key, Stream(self._sampler.wants, self._transport.next_steps)
        )

    def add_eager(self, stream: Stream, event: EagerWrite) -> None:
        with self._progress:
            self._eager_bytes += event.nbytes + _EAGER_TAP_BYTES
            stream.events.append(event)
        if self._eager_bytes >= DRAIN_BYTES:
            self.wake()
        if self._eager_bytes > _MOST_EAGER_BYTES + event.nbytes:
            self._wait_until(lambda: self._eager_bytes <= _MOST_EAGER_BYTES)

    def lose(self, counts: Mapping[str, int], cause: str) -> None:
        """Counts records that were lost before they got their numbers."""
        if counts := _visible(counts):
            with self._progress:
                self.recorded.update(counts)
            self._count_lost(counts, cause)

    def fetch_soon(self, generation: Generation, *, urgently: bool = False) -> None:
        """`urgently` also drains the calls that are running, or their generations would pile up on the host."""
        self._generations.append(generation)
        self._urged |= urgently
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
        for stage in self._stages:
            stage.after_drain()  # outside the lock, since a callback may sit in a debugger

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
                        self.lose(Counter(stream.unwritten(event)), UNACCOUNTED)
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
                holding = any(stage.holding for stage in self._stages)
                if woken or late or places >= _DRAIN_PLACES or self.each_step or holding:
                    self._drain(force=late or urged or behind)
            except Exception as error:
                behind = False
                self._diagnostics.report(("drain", type(error).__name__), error, self._diagnostics.on_error)

    def _fullest_queue(self) -> int:
        queues = {queue for event in self._waiting() if isinstance(event, Call) for queue in event.queues}
        return max((queue.size_if_reachable() for queue in queues), default=0)

    def _waiting(self) -> list[Event]:
        return [event for stream in list(self._streams.values()) for event in stream.events.copy()]

    def _drain(self, *, force: bool, everything: bool = False, last: bool = False) -> None:
        ledger = None
        # The user's thread may have `enable_check_numerics` on, and the values that we fetch may hold NaN.
        with self.lock, internals.without_op_callbacks(), self._settling() as errors:
            ledger = self._ledger_of_ended_steps() if force else None
            while self._generations:
                # The calls that wrote to a lost one will count their records as lost.
                with contextlib.suppress(GenerationLost):
                    self._generations.popleft().fetch(peek=None)
            drained = Drained(set if last else self._unfinished_steps, everything)
            # All at one moment, so that no replica gets ahead of another in the flight recorder.
            waiting = [
                (key, stream, stream.ready(force=force)) for key, stream in list(self._streams.items())
            ]
            for (worker, replica), stream, events in waiting:
                if events:
                    result = DrainResult(self._sampler.sampling, object() if force else None)
                    with _noting(errors):
                        stream.drain(events, result)
                    self._account(result)
                    drained.scaler_events += [((worker, replica), one) for one in result.notes.scaler_events]
                    for batch in result.batches.values():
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

    @contextlib.contextmanager
    def _settling(self) -> Iterator[list[Exception]]:
        """Around a drain, however it ends. An error in the block or in the list is given as the cause of a loss."""
        errors: list[Exception] = []
        try:
            with _noting(errors):
                yield errors
        finally:
            missing = +self._unsent
            for stage in self._stages if missing else ():
                missing -= stage.withheld()
            self._unsent.subtract(missing)
            if missing:
                self._count_lost(
                    missing, f"the session's drain raised {errors[0]!r}." if errors else UNACCOUNTED
                )
            for error in () if missing else errors:
                self._diagnostics.report(("drain", type(error).__name__), error, self._diagnostics.on_error)

    def _count_lost(self, counts: Mapping[str, int], cause: str) -> None:
        self._transport.lose(counts)
        self._diagnostics.lost(counts, cause)

    def _ledger(self) -> Ledger:
        ledger = self._clock.ledger()
        return replace(ledger, next_steps={**ledger.next_steps, **self._gates.next_steps()})

    def _ledger_of_ended_steps(self) -> Ledger:
        ledger = self._ledger()
        next_steps = dict(ledger.next_steps)
        for steps in self._clock.running():
            next_steps[steps.mode] = min(steps.first, next_steps.get(steps.mode, steps.first))
        return replace(ledger, next_steps=next_steps)

    def _account(self, drained: DrainResult) -> None:
        self.unwanted |= drained.notes.unwanted
        made = _visible(drained.notes.made())
        self._unsent.update(made)
        for cause, counts in (drained.lost | {FULL: drained.notes.lost}).items():
            self.lose(counts, cause)
        with self._progress:
            self.recorded.update(made)
            for event in drained.finished:
                if isinstance(event, EagerWrite):
                    self._eager_bytes -= event.nbytes + _EAGER_TAP_BYTES
                else:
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
