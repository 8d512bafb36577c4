"""An open session's parts, and their life from entry to exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from capture import _active
from capture import _transport as _transports
from capture._core import siblings
from capture._core.errors import CaptureError, FindingError
from capture._core.options import Options
from capture._core.record import ABSENT
from capture._keras import internals as keras_internals
from capture._keras.hooks import KerasHooks
from capture._keras.watch.watchers import Watchers
from capture._runtime import forks
from capture._runtime.diagnostics import Diagnostics, listing
from capture._runtime.expected import Expected
from capture._runtime.patches import Patches
from capture._runtime.signals import DeferredSignals
from capture._runtime.steps import Clock, Steps
from capture._tf import internals
from capture._tf.device import pending, trace
from capture._tf.device.layout import Role
from capture._tf.gradients import Tapes
from capture._tf.host.calls import Calls
from capture._tf.host.drain import Drain
from capture._tf.host.gates import Gates
from capture._tf.host.retracing import Retraces
from capture._tf.op_watch import OpWatches
from capture._tf.tapping import Tapper
from capture._transport.protocol import Destination

_LISTEN_EVERY = 0.5  # seconds between looks for another worker's alarm


class Recording:
    def __init__(self, path: Any, options: Options) -> None:
        strategies = siblings.load("strategies")
        if options.worker is None or options.workers is None:
            self.worker, self.workers, job = strategies.identity()
        else:
            self.worker, self.workers, job = options.worker, options.workers, None
        if options.checks is not None:  # a bad one is refused before the run is touched
            siblings.load("analysis").live_check(path, options.checks, options.storage_options)

        self.options = options
        self.patches = Patches()
        self.problems = Diagnostics(options.on_error)
        self.clock = Clock(options.start_step or 0, tf.distribute.has_strategy)
        self.expected = Expected(options)
        self.shield = DeferredSignals()
        self.passes = internals.FrameClassifier(keras_internals.witness)
        #: Stand for this session and for each of its watches, in the traces that they have had a part in.
        self.marks = {object()}
        self.retraces = Retraces(self.problems, self.marks)
        #: This is a copy in a forked child, where the run is none of ours.
        self.forked = False
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []
        self._check: Callable[[], None] | None = None
        self._earlier_datasets = trace.taps_in_earlier_datasets()
        destination = Destination(
            path,
            via=options.via,
            if_exists=options.if_exists,
            flush_every=options.flush_every,
            stall_timeout=options.stall_timeout,
            compression=options.compression,
            storage_options=options.storage_options,
            worker=self.worker,
            workers=self.workers,
            job=options.job or job,
            description=options.describe(),
        )
        self.transport = _transports.connect(destination, self.problems.lost)
        try:
            self._assemble()
        except BaseException:  # Ctrl-C
            self.transport.close(clean=False)
            raise

    def _assemble(self) -> None:
        self.drain = Drain(self.options, self.transport, self.clock, self.problems, self.workers)
        self.gates = Gates(self.drain)
        self.calls = Calls(self)
        self.tapper = Tapper(self)
        self.tapes = Tapes(functools.partial(self.tapper.signal, Role.LOSS_SCALE, 0))
        self.op_watches = OpWatches(self)
        self.watchers = Watchers(self)
        self.keras = KerasHooks(self)

    def open(self) -> None:
        patches, calls, options = self.patches, self.calls, self.options
        forks.in_children(self._leave, patches)
        internals.hook_calls(patches, calls.function)
        internals.hook_trace_ends(patches, self._finish_trace)
        internals.hook_trace_keys(patches, self.passes.current)
        internals.hook_xla_contexts(patches)
        internals.hook_v1_runs(patches, calls.v1_run, self.op_watches.targets)
        internals.hook_dispatch(patches, calls.scheduled, calls.running)
        self.tapes.install(patches)
        self.keras.install(patches)
        abort = functools.partial(self.close, clean=False)
        self.shield.install(patches, self.flush, abort)
        atexit.register(abort)
        patches.on_restore(lambda: atexit.unregister(abort))

        self.drain.start()
        if options.flight is not None and self.workers > 1:
            self._repeat("capture-listen", _LISTEN_EVERY, self.drain.listen)
        if options.checks is not None and self.worker == 0:
            find = siblings.load("analysis").live_check(
                self.transport.path, options.checks, options.storage_options
            )
            self._check = functools.partial(self._report_findings, find)
            self._repeat("capture-check", options.flush_every, self._check)

    def end_steps(self, steps: Steps, error: BaseException | None) -> None:
        """Ends what `clock.begin` began: one marked step, or else as many as its replicas report, if any does."""
        if self.forked:
            return
        count = max(steps.finished.values(), default=0)
        if error is None or isinstance(error, CaptureError):  # ours are raised after the step, which counts
            count = count or steps.planned
        elif steps.began and not isinstance(error, StopIteration | tf.errors.OutOfRangeError):
            count = min(count + 1, steps.planned)  # the step that was cut short may have records
        self.clock.end(steps, 1 if steps.marked else count)
        if error is None:
            if self.drain.prompt:
                with self.shield:
                    self.drain.run()
            self.problems.raise_pending()

    def flush(self) -> None:
        if not (self.forked or self._closing.is_set()):
            with self.shield:
                self.drain.run(everything=True)
                self.transport.flush()

    def close(self, *, clean: bool) -> None:
        """Stores all that is left and undoes every hook, whichever of those steps fails."""
        if self.forked or self._closing.is_set():
            return
        with self.shield, contextlib.ExitStack() as last:
            last.callback(lambda: self._finish(clean))
            if clean:
                clean = False  # unless the scheduled work ends well
                self.calls.join()
                clean = True
        if clean:
            if self._check is not None:
                self._check()
            recorded = set(self.drain.recorded)
            if self._earlier_datasets:  # one that has been built again since is no cause for complaint
                earlier = (self._earlier_datasets - recorded) | trace.taps_in_earlier_datasets()
                self.expected.in_earlier_datasets |= earlier
            for message in self.expected.silences(recorded, self.drain.unwanted):
                self.problems.warn(message)

    def _leave(self) -> None:
        """In a forked child, which has none of the session's threads."""
        self.forked, _active.recording = True, None
        self.patches.restore()

    def _finish(self, clean: bool) -> None:
        self._closing.set()
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, _active, "recording", None)
            stack.callback(self.patches.restore)
            stack.callback(self.transport.close, clean=clean)
            stack.callback(self.calls.release)
            stack.callback(self.drain.run, everything=not clean)
            self.drain.stop()
            for thread in self._threads:
                thread.join()
            self.drain.listen()
            if not clean and self.options.flight and self.workers > 1 and self.clock.train_step != ABSENT:
                self.drain.alert_peers("train", self.clock.train_step)

    def _finish_trace(self, graph: Any) -> None:
        self.op_watches.finish_trace(graph)
        pending.flush(graph)
        trace.note_seen(graph)

    def _report_findings(self, find: Callable[[], Any]) -> None:
        by_rule = defaultdict(list)
        for finding in find():
            by_rule[finding.rule].append(finding)
        for first, *others in by_rule.values():  # one fault often shows in dozens of taps
            error = FindingError(first, f" Also in {listing(one.name for one in others)}." if others else "")
            self.problems.report((first.rule, first.name), error, self.options.on_finding)

    def _repeat(self, name: str, seconds: float, work: Callable[[], None]) -> None:
        def loop() -> None:
            while not self._closing.wait(seconds):
                try:
                    work()
                except Exception as error:
                    self.problems.report((name, type(error).__name__), error, self.options.on_error)

        self._threads.append(threading.Thread(target=loop, name=name, daemon=True))
        self._threads[-1].start()
