"""Makes the parts of an open session, hands each what it needs, and closes them in order.

Records flow from the back end's `Recorder` to the `Drain`, through the stages, to the transport. The parts are made in
the reverse of that order, and closed in it, so that each has somewhere to put what it holds.
"""

from __future__ import annotations

import atexit
import contextlib
import os
from functools import partial

from capture._core.options import Options
from capture._core.record import ABSENT
from capture._hooks.attributes import Hooks
from capture._hooks.features import Features, when_imported
from capture._keras import interception, internals
from capture._keras.batch import Batches
from capture._keras.epochs import Epochs
from capture._keras.optimizers import Optimizers
from capture._keras.tap import tap_spec
from capture._keras.tap_layers import TapLayers
from capture._keras.watch import Watchers
from capture._replay.keeper import StepKeeper
from capture._runtime import Runtime, active
from capture._runtime.backend import Backend
from capture._runtime.checkpoints import Checkpoints
from capture._runtime.diagnostics import Diagnostics
from capture._runtime.drain import Drain
from capture._runtime.expected import ExpectedTaps
from capture._runtime.notices import Notices
from capture._runtime.sampler import Sampler
from capture._runtime.signals import DeferredSignals, in_children
from capture._runtime.stages import Stage, StageContext, create_stages
from capture._runtime.steps import StepClock, Stepper
from capture._session.hook_table import KerasHooks
from capture._transport import connect
from capture._transport.protocol import Destination


class Recording:
    """Only `Session` holds this."""

    def __init__(self, options: Options, backend: Backend) -> None:
        self._backend, self.signals = backend, DeferredSignals()
        self.diagnostics, self.sampler = Diagnostics(options.on_error), Sampler(options)
        #: It has begun to close, or it is a copy in a forked child, where the run is none of ours.
        self.ended = False
        self._options, self.expected = options, ExpectedTaps(options)
        self._hooks, self._closers = Hooks(), contextlib.ExitStack()
        self._stages: list[Stage] = []
        self._clean = False
        self.replay: StepKeeper | None = None

    def open(self, path: str | os.PathLike[str] | None) -> None:
        """If it raises, as Ctrl-C may at any point, `close` undoes all that it has done."""
        options, sampler, diagnostics, closers = self._options, self.sampler, self.diagnostics, self._closers
        closers.callback(self._hooks.restore)
        active.publish(self._hooks, self)
        if options.worker is None or options.workers is None:
            worker, workers, job = self._backend.identity()
        else:
            worker, workers, job = options.worker, options.workers, None
        if options.checks is not None:  # a bad one is refused before the run is touched
            from capture._analysis.checks import LiveCheck

            LiveCheck(path or "", options.checks, options.storage_options)
        names = ("via", "if_exists", "flush_every", "stall_timeout", "compression", "storage_options")
        settings = {name: getattr(options, name) for name in (*names, "max_size", "durable")}
        destination = Destination(
            path,
            worker=worker,
            workers=workers,
            job=options.job or job,
            description=options.describe(),
            keeps_values=options.flight is not None,
            **settings,
        )
        transport = self.transport = connect(destination, diagnostics.lost)
        closers.callback(self._tell_stages_of_close)
        closers.callback(lambda: transport.close(clean=self._clean))

        clock = self.clock = StepClock(transport.next_steps, self._backend.in_strategy)
        notices = Notices(transport, workers=workers, options=options, diagnostics=diagnostics)
        if options.start_step is not None:
            clock.move_to({"train": options.start_step})
        drain = self.drain = Drain(
            options=options,
            worker=worker,
            sampler=sampler,
            clock=clock,
            stages=self._stages,
            transport=transport,
            signals=self.signals,
            diagnostics=diagnostics,
        )
        runtime = Runtime(
            options=options,
            worker=worker,
            sampler=sampler,
            clock=clock,
            drain=drain,
            signals=self.signals,
            expected=self.expected,
            diagnostics=diagnostics,
        )
        self._recorder = self._backend.recorder(runtime)
        closers.callback(self._recorder.close)
        closers.callback(lambda: drain.close(clean=self._clean))
        context = StageContext(
            options=options,
            sampler=sampler,
            diagnostics=diagnostics,
            notices=notices,
            path=transport.path,
            attempt=transport.attempt,
            worker=worker,
            workers=workers,
            lose=drain.lose,
            caught_up=drain.caught_up,
        )
        for stage in create_stages(context):
            closers.callback(self._stop_stage, stage, clock)
            self._stages.append(stage)
            stage.start()
        closers.callback(drain.stop)
        abort = partial(self.close, clean=False)
        self.signals.install(self._hooks, self.flush, abort)
        with self.signals:  # or Ctrl-C could come between a hook and its undoing
            atexit.register(abort)
            self._hooks.on_restore(lambda: atexit.unregister(abort))
            self._install(runtime, notices, workers)
            drain.start()

    def flush(self, *, everything: bool = True) -> None:
        if not self.ended:
            with self.signals:
                self.drain.flush(everything=everything)
                self.transport.flush()

    def close(self, *, clean: bool) -> None:
        """Stores all that is left and undoes every hook, whichever of those steps fails."""
        if self.ended:
            return
        with self.signals, self._closers:
            self._closers.callback(setattr, self, "ended", True)
            if clean:
                self._recorder.join()
                self._clean = True
                self.drain.run()  # so that the stages have seen every step when they stop
        if clean:
            for stage in self._stages:
                stage.finish()
            recorded = set(self.drain.recorded)
            self._recorder.finish(recorded)
            for message in self.expected.silences(recorded, self.drain.unwanted):
                self.diagnostics.warn(message)

    def _install(self, runtime: Runtime, notices: Notices, workers: int) -> None:
        """Makes the parts that the user's code reaches, and hooks Keras and the framework."""
        hooks, recorder, drain, features = self._hooks, self._recorder, self.drain, Features(self._hooks)
        stepper = Stepper(
            clock=runtime.clock,
            diagnostics=self.diagnostics,
            drain=drain.run if drain.prompt else None,
        )
        batches = Batches(recorder=recorder, warn=self.diagnostics.warn)
        watchers = Watchers(runtime, hooks=hooks, recorder=recorder, batches=batches, notices=notices)
        tap_layers = TapLayers(record=tap_spec, expected=self.expected)
        epochs = Epochs(
            clock=runtime.clock,
            watchers=watchers,
            notices=notices,
            is_chief=runtime.worker == 0,
            resumed=bool(self.transport.attempt) and self._options.start_step is None,
        )
        checkpoints = Checkpoints(
            clock=runtime.clock,
            notices=notices,
            store_records=partial(self.flush, everything=self._options.flight is None),
            store_notices=self.transport.flush,
            worker=runtime.worker,
            workers=workers,
        )
        active.publish(hooks, stepper, watchers, tap_layers, self.expected, notices)
        notices.mark_patched([name for one in interception.interceptors for name in one.changes])
        in_children(self._leave, hooks)
        self.replay = next((stage for stage in self._stages if isinstance(stage, StepKeeper)), None)
        if self.replay is not None:
            self.expected.reporters.append(self.replay.silences)
            self.expected.checked = self.replay.checked
        recorder.start(
            hooks=hooks,
            features=features,
            stepper=stepper,
            watchers=watchers,
            keeper=self.replay,
            checkpoints=checkpoints,
        )
        keras_hooks = KerasHooks(
            hooks=hooks,
            features=features,
            recorder=recorder,
            epochs=epochs,
            tap_layers=tap_layers,
            optimizers=Optimizers(
                recorder=recorder, applying=watchers.applying, on_scaled=watchers.losses.scaled
            ),
            watchers=watchers,
            batches=batches,
            checkpoints=checkpoints,
            keeper=self.replay,
        )
        for name in internals.FLAVORS:
            when_imported(name, partial(keras_hooks.install, name), hooks)

    def _stop_stage(self, stage: Stage, clock: StepClock) -> None:
        stage.stop(None if self._clean or clock.train_step == ABSENT else ("train", clock.train_step))

    def _tell_stages_of_close(self) -> None:
        for stage in self._stages:
            stage.closed()

    def _leave(self) -> None:
        """In a forked child, which has none of the session's threads."""
        self.ended = True
        self._hooks.restore()
