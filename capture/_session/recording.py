"""Makes the parts of an open session, hands each what it needs, and closes them in order."""

from __future__ import annotations

import atexit
import contextlib
import os
from functools import partial

import tensorflow as tf

from capture import _strategies
from capture._core.options import Options
from capture._core.record import ABSENT
from capture._hooks.attributes import Hooks, Original
from capture._hooks.features import Features, when_imported
from capture._keras import internals as keras_internals
from capture._keras.earlier_traces import EarlierTraces
from capture._keras.layer_calls import LayerCalls
from capture._keras.optimizers import Optimizers
from capture._keras.retracing import StepTaps
from capture._keras.script_loops import ScriptLoops
from capture._keras.step_function import StepFunction
from capture._keras.training import Epochs, StepFunctions
from capture._keras.watch.losses import Losses
from capture._keras.watch.thread_state import KerasState
from capture._keras.watch.watchers import Watchers
from capture._keras.watch.weights import Weights
from capture._replay.keeper import StepKeeper
from capture._runtime import Runtime, active, interventions
from capture._runtime.diagnostics import Diagnostics
from capture._runtime.drain import Drain
from capture._runtime.expected import ExpectedTaps
from capture._runtime.notices import Notices
from capture._runtime.sampler import Sampler
from capture._runtime.signals import DeferredSignals, in_children
from capture._runtime.stages import Stage, StageContext, create_stages
from capture._runtime.steps import StepClock, Stepper
from capture._runtime.writes import EntryType
from capture._session.hook_table import hook_keras, hook_tensorflow
from capture._tf.calls import Calls
from capture._tf.frames import FrameClassifier
from capture._tf.gradients import Tapes
from capture._tf.op_watch import OpWatches
from capture._tf.queue_ops import HostCallbacks
from capture._tf.retracing import Retraces
from capture._tf.snapshots import Snapshots
from capture._tf.tapping import Tapper
from capture._tf.trace import taps_in_earlier_datasets
from capture._transport import connect
from capture._transport.protocol import Destination


class Recording:
    """Only `Session` holds this."""

    def __init__(self, options: Options) -> None:
        self.diagnostics, self.sampler, self.signals = (
            Diagnostics(options.on_error),
            Sampler(options),
            DeferredSignals(),
        )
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
            worker, workers, job = _strategies.identity()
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

        clock = StepClock(transport.next_steps, tf.distribute.has_strategy)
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
        frames = FrameClassifier(keras_internals.frame_test)
        retraces = Retraces(options, sampler, frames)
        calls = self._calls = Calls(runtime, frames=frames, retraces=retraces)
        closers.callback(calls.leases.release)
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
            self._install(runtime, frames, retraces, notices)
            drain.start()

    def flush(self, *, everything: bool = True) -> None:
        if not self.ended:
            with self.signals:
                self.drain.flush(everything=everything)
                self.transport.flush()

    def _save_checkpoint(self, save: Original, /, *args: object, **kwargs: object) -> object:
        """A job that restarts from a checkpoint doesn't repeat the steps before it, so they are stored first."""
        if not tf.inside_function():
            self.flush(everything=self._options.flight is None)
        return save(*args, **kwargs)

    def close(self, *, clean: bool) -> None:
        """Stores all that is left and undoes every hook, whichever of those steps fails."""
        if self.ended:
            return
        with self.signals, self._closers:
            self._closers.callback(setattr, self, "ended", True)
            if clean:
                self._calls.join()
                self._clean = True
                self.drain.run()  # so that the stages have seen every step when they stop
        if clean:
            for stage in self._stages:
                stage.finish()
            recorded = set(self.drain.recorded)
            if self._earlier_datasets:  # one that has been built again since is no cause for complaint
                self.expected.in_earlier_datasets |= (
                    self._earlier_datasets - recorded
                ) | taps_in_earlier_datasets()
            for message in self.expected.silences(recorded, self.drain.unwanted):
                self.diagnostics.warn(message)

    def _install(
        self, runtime: Runtime, frames: FrameClassifier, retraces: Retraces, notices: Notices
    ) -> None:
        options, sampler, expected, diagnostics = (
            self._options,
            self.sampler,
            self.expected,
            self.diagnostics,
        )
        hooks, drain, transport, calls = self._hooks, self.drain, self.transport, self._calls
        features, placement, worker, clock = (
            Features(hooks),
            _strategies.placement,
            runtime.worker,
            runtime.clock,
        )
        tapper = Tapper(runtime, placement=placement, frames=frames, calls=calls)
        stepper = Stepper(
            clock=clock,
            diagnostics=diagnostics,
            drain=drain.run if drain.prompt else None,
            is_tracing=tf.inside_function,
            end_of_data=tf.errors.OutOfRangeError,
        )
        op_watches = OpWatches(tapper, retraces, expected)
        tapes = Tapes(partial(tapper.signal, EntryType.LOSS_SCALE, 0))
        self._earlier_datasets = taps_in_earlier_datasets()

        snapshots = None
        for keeper in (stage for stage in self._stages if isinstance(stage, StepKeeper)):
            self.replay = keeper
            snapshots = Snapshots(
                runtime,
                keeper=keeper,
                frames=frames,
                calls=calls,
                retraces=retraces,
                is_loss_scale=keras_internals.is_loss_scale,
            )
            expected.reporters.append(keeper.silences)

        state = KerasState()
        weights, losses = Weights(state, placement, frames, clock), Losses(state, hooks, diagnostics.warn)
        watchers = Watchers(
            state, weights, losses, tapper, retraces, sampler, expected, diagnostics.warn, hooks
        )
        taps = partial(StepTaps, options, retraces, watchers, op_watches)
        functions = StepFunctions(
            partial(StepFunction, stepper, retraces, watchers, op_watches, tapper, self.replay, taps)
        )
        retraces.common = EarlierTraces(watchers, op_watches, diagnostics.warn)
        loops = ScriptLoops(state, watchers, stepper, expected)
        resumed = bool(transport.attempt) and options.start_step is None
        epochs = Epochs(clock, watchers, notices, worker == 0, resumed)
        keras_parts = (
            functions,
            epochs,
            LayerCalls(watchers, expected),
            Optimizers(state, watchers, tapper),
            watchers,
            losses,
            loops,
            self._save_checkpoint,
        )

        host = HostCallbacks(partial(calls.hand, None, 0), drain.run, calls.reservations.before_run)
        active.publish(hooks, tapper, stepper, op_watches, watchers, expected, host, notices)
        notices.mark_patched([name for one in interventions.current for name in one.names])
        in_children(self._leave, hooks)
        hook_tensorflow(
            hooks, features, calls, frames, tapes, op_watches, snapshots, loops, self._save_checkpoint
        )
        hooks.on_restore(functions.restore)
        for name in keras_internals.FLAVORS:
            when_imported(name, partial(hook_keras, name, hooks, features, *keras_parts), hooks)

    def _stop_stage(self, stage: Stage, clock: StepClock) -> None:
        stage.stop(None if self._clean or clock.train_step == ABSENT else ("train", clock.train_step))

    def _tell_stages_of_close(self) -> None:
        for stage in self._stages:
            stage.closed()

    def _leave(self) -> None:
        """In a forked child, which has none of the session's threads."""
        self.ended = True
        self._hooks.restore()
