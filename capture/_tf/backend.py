"""TensorFlow as a back end: `_runtime/backend.py`'s two protocols, put together from the rest of this package.

`_Recorder.start` and `hook_keras` list all that a session hooks for TensorFlow's sake, each with its feature.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from functools import partial
from typing import Any

import tensorflow as tf

from capture import _strategies
from capture._core.nests import Nest, leaves
from capture._core.spec import CallbackGroup
from capture._hooks import features as all_features
from capture._hooks.attributes import Hooks
from capture._hooks.features import Feature, Features, when_imported
from capture._keras import PHASES, structure
from capture._keras import internals as keras_internals
from capture._keras.watch import Watchers
from capture._replay.keeper import StepKeeper
from capture._runtime import Runtime, active
from capture._runtime.backend import Backend, Op, TappedValue
from capture._runtime.checkpoints import Checkpoints
from capture._runtime.steps import Stepper
from capture._runtime.writes import EntryType
from capture._tf import (
    gradients,
    inlining,
    internals,
    keras_values,
    keras_watches,
    losses,
    multi_worker,
    patching,
    values,
)
from capture._tf import hooks as tf_hooks
from capture._tf.calls import Calls
from capture._tf.frames import FrameClassifier, unrecorded
from capture._tf.internals import Purpose, Tensor
from capture._tf.keras_retracing import EarlierTraces
from capture._tf.keras_steps import StepFunctions, is_loss_scale
from capture._tf.makers import Makers
from capture._tf.op_watch import OpWatches
from capture._tf.queue_ops import HostCallbacks
from capture._tf.rerun import Rerun
from capture._tf.retracing import Retraces, allow_export
from capture._tf.script_loops import ScriptLoops
from capture._tf.snapshots import Snapshots
from capture._tf.tapping import Tapper
from capture._tf.trace import (
    Rewrite,
    Trace,
    is_plain,
    note,
    note_left_out,
    note_seen,
    taps_in_earlier_datasets,
)


class _Recorder:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._frames = runtime, FrameClassifier(keras_internals.idle_test)
        frames, placement = self._frames, _strategies.placement
        self._retraces = Retraces(runtime.options, runtime.sampler, frames)
        self._calls = Calls(runtime, frames=frames, retraces=self._retraces)
        self._tapper = Tapper(runtime, placement=placement, frames=frames, calls=self._calls)
        self._weights = keras_watches.OnceAStep(placement=placement, frames=frames, clock=runtime.clock)
        self._makers = Makers()
        self._earlier_datasets = taps_in_earlier_datasets()

    def start(
        self,
        *,
        hooks: Hooks,
        features: Features,
        stepper: Stepper,
        watchers: Watchers,
        keeper: StepKeeper | None,
        checkpoints: Checkpoints,
    ) -> None:
        runtime, frames, retraces, calls, tapper = (
            self._runtime,
            self._frames,
            self._retraces,
            self._calls,
            self._tapper,
        )
        self._hooks, self._features = hooks, features
        ops = OpWatches(tapper, retraces, runtime.expected)
        retraces.common = EarlierTraces(watchers=watchers, op_watches=ops, warn=runtime.diagnostics.warn)
        self._functions = StepFunctions(
            stepper=stepper,
            retraces=retraces,
            watchers=watchers,
            op_watches=ops,
            tapper=tapper,
            replay=keeper,
        )
        loops = self._loops = ScriptLoops(
            in_keras_step=lambda: self._weights.here.in_step is not None,
            watchers=watchers,
            stepper=stepper,
            expected=runtime.expected,
        )
        tapes = gradients.Tapes(partial(tapper.signal, EntryType.LOSS_SCALE, 0))
        host = HostCallbacks(partial(calls.hand, None, 0), runtime.drain.run, calls.reservations.before_run)
        active.publish(hooks, tapper, ops, host)

        differentiate = partial(losses.announce_loss, watchers.differentiated)
        hooks.on_restore(self._makers.stop)
        table: list[tuple[Feature, Callable[[], None]]] = [
            # These must be in place before a function's first tap is reached.
            (Feature.ALWAYS, partial(tf_hooks.hook_calls, hooks, calls.function)),
            (Feature.ALWAYS, partial(tf_hooks.hook_trace_ends, hooks, ops.finish_trace)),
            (Feature.ALWAYS, partial(tf_hooks.hook_trace_keys, hooks, frames.current, is_plain)),
            (Feature.ALWAYS, partial(tf_hooks.hook_new_traces, hooks, allow_export)),
            (Feature.ALWAYS, partial(tf_hooks.hook_xla_contexts, hooks)),
            (Feature.ALWAYS, partial(tf_hooks.hook_tapes, hooks, gradients.watch_probe)),
            (
                Feature.ALWAYS,
                partial(tf_hooks.hook_checkpoints, hooks, checkpoints.save, checkpoints.restore),
            ),
            (Feature.TRACED_TAPS, partial(tf_hooks.hook_dispatch, hooks, calls.scheduled, calls.running)),
            (Feature.V1_GRAPH, partial(tf_hooks.hook_v1_runs, hooks, calls.v1_run, ops.targets)),
            (Feature.GRADIENTS, partial(hooks.wrap, tf.GradientTape, "gradient", tapes.gradient)),
            (Feature.WATCH_HEALTH, partial(hooks.wrap, tf.GradientTape, "gradient", differentiate)),
            (Feature.SCRIPT_LOOPS, partial(tf_hooks.hook_calls, hooks, loops.function)),
            (Feature.SCRIPT_LOOPS, partial(hooks.wrap, tf.GradientTape, "gradient", loops.gradient)),
            (Feature.SCRIPT_LOOPS, partial(hooks.wrap, tf.GradientTape, "__enter__", loops.tape)),
        ]
        if keeper is not None:
            snapshots = Snapshots(
                runtime,
                keeper=keeper,
                frames=frames,
                placement=tapper.placement,
                calls=calls,
                retraces=retraces,
                is_loss_scale=is_loss_scale,
            )
            table.append((Feature.ALWAYS, partial(tf_hooks.hook_calls, hooks, snapshots.call)))
            table.append((Feature.ALWAYS, partial(tf_hooks.hook_variable_writes, hooks, snapshots.write)))
            find_loss = partial(losses.gradient, snapshots.tap_loss)
            table.append((Feature.ALWAYS, partial(hooks.wrap, tf.GradientTape, "gradient", find_loss)))
        for row in table:
            features.when(*row)
        hooks.on_restore(self._functions.restore)

    def hook_keras(self, name: str) -> None:
        keras, hooks, loops = keras_internals.flavor(name), self._hooks, self._loops
        assert keras is not None
        for phase in PHASES:
            hooks.wrap(keras.trainer, f"make_{phase}_function", partial(self._functions.make, phase))
        for attributes, around in (
            ([(keras.api.layers.Layer, "__call__")], loops.layer),
            ([(keras.api.losses.Loss, "__call__")], loops.loss),
            (keras.loss_scalers, loops.within_step),
            ([*keras.optimizers, *keras.scaling_optimizers], loops.apply),
        ):
            for attribute in attributes:
                self._features.when(Feature.SCRIPT_LOOPS, partial(hooks.wrap, *attribute, around))
        if not keras.is_legacy:
            multi_worker.fix_build(hooks)
            self._features.when(Feature.MULTI_WORKER, partial(multi_worker.fix_steps, hooks))

    def join(self) -> None:
        self._calls.join()

    def close(self) -> None:
        self._calls.leases.release()

    def finish(self, recorded: set[str]) -> None:
        if self._earlier_datasets:  # one that has been built again since is no cause for complaint
            missed = (self._earlier_datasets - recorded) | taps_in_earlier_datasets()
            self._runtime.expected.in_earlier_datasets |= missed

    def add_watch(self, mark: object) -> None:
        self._retraces.marks.add(mark)
        self._retraces.reconsider()

    def wants_watches(self) -> bool:
        return not internals.is_traced_for(Purpose.COMPARISON)

    def begin_model_call(self) -> None:
        self._weights.here.in_call = set()
        if not tf.executing_eagerly():  # for `wrap_function`, which doesn't announce the end of its trace
            note_seen(internals.default_graph(), self._retraces.marks)

    def once_a_step(self, names: frozenset[str], tap: Callable[[AbstractSet[str]], None]) -> None:
        self._weights.tap(names, tap)

    def keras_step(self) -> contextlib.AbstractContextManager[object]:
        return self._weights.keras_step()

    def written_before(self, data: Nest) -> Nest:
        return self._tapper.written_before(data)

    def set_origin(self, output: Nest, model: object | None) -> None:
        keras_watches.set_origin(output, model)
        if tf.executing_eagerly():
            tf_hooks.hook_eager_ops(self._hooks, keras_watches.pass_on)

    def origin_of(self, value: Nest) -> int | None:
        return keras_watches.origin_of(value)

    def follow_ops(self) -> None:
        self._makers.follow()

    def stop_following_ops(self) -> None:
        self._makers.stop()

    def maker_of(self, value: Tensor) -> Op | None:
        return self._makers.of(value)

    def in_replica(self) -> bool:
        return not tf.distribute.in_cross_replica_context()

    def scaled(
        self, loss: Tensor, scaled: Tensor, scale: Callable[[], Tensor | None], *, dynamic: bool
    ) -> Tensor:
        # A scaler skips a step for a NaN of the forward pass too, and only the loss tells that from an overflow.
        if dynamic and isinstance(loss, tf.Tensor):
            with internals.own_ops():
                total = tf.reduce_sum(tf.cast(loss, tf.float32))
            self._tapper.signal(EntryType.LOSS, total)
        if isinstance(scaled, tf.Tensor):
            inlining.note_scaled(scaled, scale)
        if Feature.GRADIENTS in all_features.lasting and (found := scale()) is not None:
            scaled = self._tapper.follow_scale(scaled, found)
        return losses.note_scaled(loss, scaled)

    def skipped(self, overflowed: Tensor) -> None:
        self._tapper.signal(EntryType.SKIPPED, overflowed)


class _TensorFlow:
    end_of_data: type[Exception] = tf.errors.OutOfRangeError
    fuses_softmax = False

    is_tensor = staticmethod(values.is_recordable)
    is_variable = staticmethod(values.is_variable)
    dense_shape = staticmethod(keras_values.dense_shape)
    sample = staticmethod(keras_values.sample)
    sample_weights = staticmethod(keras_values.sample_weights)
    projections = staticmethod(keras_values.projections)
    is_taping = staticmethod(internals.is_taping)
    variable = staticmethod(keras_values.unwrapped)
    as_tensor = staticmethod(keras_values.as_tensor)
    as_array = staticmethod(keras_values.as_array)
    when_computed = staticmethod(keras_values.when_computed)
    condition = staticmethod(keras_values.condition)
    replace = staticmethod(keras_values.replace)
    on_gradient = staticmethod(keras_values.on_gradient)
    unscaled = staticmethod(gradients.unscaled)
    example_losses = staticmethod(keras_values.example_losses)
    rnn_with_states = staticmethod(keras_values.rnn_with_states)
    is_tracing = staticmethod(tf.inside_function)
    as_users = staticmethod(internals.as_users)
    no_gradient = staticmethod(internals.stop_recording)
    unrecorded = staticmethod(unrecorded)
    run_eagerly = staticmethod(tf_hooks.run_eagerly)
    apply_patch = staticmethod(patching.apply_patch)
    is_patched = staticmethod(patching.is_patched)
    identity = staticmethod(_strategies.identity)
    in_strategy = staticmethod(tf.distribute.has_strategy)
    recorder = staticmethod(_Recorder)
    rerun = staticmethod(Rerun)

    def tap(
        self, tapped: Sequence[TappedValue], when: bool | Tensor, group: CallbackGroup | None, *, nested: bool
    ) -> list[Tensor]:
        for one in tapped:
            if not one.optional:
                values.check(one.spec, one.value, alone=not nested)
        if (tapper := active.get(Tapper)) is None:
            for one in () if tf.executing_eagerly() else tapped:
                note_left_out(one.spec.name)
            return [one.value for one in tapped]
        pairs = zip(tapped, tapper.tap(tapped, when, group), strict=True)
        return [new if new is one.value else keras_values.carry_over(one.value, new) for one, new in pairs]

    def primal(self, value: Any) -> Any:
        return value

    def is_unconnected(self, gradient: object) -> bool:
        return gradient is None

    def softmaxes(self) -> list[tuple[object, str]]:
        return [(module, "softmax") for module in {tf.nn, tf.compat.v2.nn}]  # tf-keras uses the second

    def is_generated(self, file: str) -> bool:
        return "__autograph_generated_file" in file

    def is_module(self, thing: object) -> bool:
        return isinstance(thing, tf.Module)

    def members(self, module: tf.Module) -> list[Any]:
        own = [
            value
            for name, value in vars(module).items()
            if name not in tf.Module._TF_MODULE_IGNORED_PROPERTIES
        ]
        return list({id(member): member for member in leaves(own)}.values())

    def is_function(self, target: object) -> bool:
        return isinstance(target, tf.types.experimental.PolymorphicFunction)

    def owner_of(self, target: object, caller: str) -> object:
        loaded = hasattr(target, "tensorflow_version") and hasattr(target, "signatures")
        if loaded or isinstance(target, tf.types.experimental.ConcreteFunction):
            raise TypeError(
                f"{caller} can't reach inside a concrete function or a loaded SavedModel, which has only ops and no "
                "Python code. Give the model or the tf.function itself, or use capture.tensors and capture.watch_ops."
            )
        internals.require("methods")
        function = getattr(target, "python_function", target)
        weak = getattr(getattr(target, "__wrapped__", None), "__self__", None)  # as a `tf.function` holds it
        owners = getattr(function, "__self__", None), weak, getattr(weak, "target", None)
        return next((one for one in owners if structure.is_layer(one) or structure.is_module(one)), None)

    def note_rewrite(self, redo: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        if not tf.executing_eagerly():
            note(Trace(marks={Rewrite(redo)}))

    def hook_disabled(self, hooks: Hooks) -> None:
        def fix() -> None:
            multi_worker.fix_build(hooks)
            multi_worker.fix_steps(hooks)

        when_imported("keras", fix, hooks)


BACKEND: Backend = _TensorFlow()
