"""Everything that a session replaces in TensorFlow and Keras, with the feature that needs it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from capture._hooks.attributes import Hooks, Original
from capture._hooks.features import Feature, Features
from capture._keras import backends, internals, multi_worker
from capture._keras.layer_calls import LayerCalls
from capture._keras.optimizers import Optimizers
from capture._keras.script_loops import ScriptLoops
from capture._keras.step_function import PHASES
from capture._keras.training import Epochs, StepFunctions
from capture._keras.watch import ids
from capture._keras.watch.losses import Losses, attribute_of_metric
from capture._keras.watch.watchers import Watchers
from capture._tf.calls import Calls
from capture._tf.frames import FrameClassifier
from capture._tf.gradients import Tapes, watch_probe
from capture._tf.hooks import (
    hook_calls,
    hook_checkpoints,
    hook_dispatch,
    hook_new_traces,
    hook_tapes,
    hook_trace_ends,
    hook_trace_keys,
    hook_v1_runs,
    hook_variable_writes,
    hook_xla_contexts,
)
from capture._tf.op_watch import OpWatches
from capture._tf.retracing import allow_export
from capture._tf.snapshots import Snapshots
from capture._tf.trace import is_plain


def hook_tensorflow(
    hooks: Hooks,
    features: Features,
    calls: Calls,
    frames: FrameClassifier,
    tapes: Tapes,
    ops: OpWatches,
    replay: Snapshots | None,
    loops: ScriptLoops,
    save_checkpoint: Original,
) -> None:
    table: list[tuple[Feature, Callable[[], None]]] = [
        # These must be in place before a function's first tap is reached.
        (Feature.ALWAYS, partial(hook_calls, hooks, calls.function)),
        (Feature.ALWAYS, partial(hook_trace_ends, hooks, ops.finish_trace)),
        (Feature.ALWAYS, partial(hook_trace_keys, hooks, frames.current, is_plain)),
        (Feature.ALWAYS, partial(hook_new_traces, hooks, allow_export)),
        (Feature.ALWAYS, partial(hook_xla_contexts, hooks)),
        (Feature.ALWAYS, partial(hook_tapes, hooks, watch_probe)),
        (Feature.ALWAYS, partial(hook_checkpoints, hooks, save_checkpoint)),
        (Feature.TRACED_TAPS, partial(hook_dispatch, hooks, calls.scheduled, calls.running)),
        (Feature.V1_GRAPH, partial(hook_v1_runs, hooks, calls.v1_run, ops.targets)),
        (Feature.GRADIENTS, partial(hooks.wrap, tf.GradientTape, "gradient", tapes.gradient)),
    ]
    if replay is not None:
        table.append((Feature.ALWAYS, partial(hook_calls, hooks, replay.call)))
        table.append((Feature.ALWAYS, partial(hook_variable_writes, hooks, replay.write)))
    table.append((Feature.SCRIPT_LOOPS, partial(hook_calls, hooks, loops.function)))
    table.append((Feature.SCRIPT_LOOPS, partial(hooks.wrap, tf.GradientTape, "gradient", loops.gradient)))
    table.append((Feature.SCRIPT_LOOPS, partial(hooks.wrap, tf.GradientTape, "__enter__", loops.tape)))
    for row in table:
        features.when(*row)


def hook_keras(
    name: str,
    hooks: Hooks,
    features: Features,
    functions: StepFunctions,
    epochs: Epochs,
    layers: LayerCalls,
    optimizers: Optimizers,
    watchers: Watchers,
    losses: Losses,
    loops: ScriptLoops,
    save_checkpoint: Original,
) -> None:
    """Once the Keras of this name has been imported."""
    if (keras := internals.flavor(name)) is None:
        if name == "keras":
            backends.refuse_models(hooks)
        return
    api, apply = keras.api, partial(optimizers.apply, keras)
    table: list[tuple[Feature, list[internals.Attribute], Original]] = [
        *(
            (Feature.ALWAYS, [(keras.trainer, f"make_{p}_function")], partial(functions.make, p))
            for p in PHASES
        ),
        (Feature.ALWAYS, [(keras.trainer, "fit")], partial(epochs.fit, keras)),
        (Feature.ALWAYS, [(api.layers.Layer, "__call__")], partial(layers.call, keras)),
        (Feature.ALWAYS, keras.scaling_optimizers, apply),
        (Feature.ALWAYS, keras.loss_scalers, optimizers.note_loss),
        (Feature.ALWAYS, internals.model_savers(keras), save_checkpoint),
        (Feature.GRADIENTS, keras.loss_scalers, optimizers.scale_loss),
        (Feature.WATCH, [keras.build], watchers.build),
        (
            Feature.WATCH,
            [] if keras.is_legacy else [(api.layers.TimeDistributed, "call")],
            watchers.time_distributed,
        ),
        (Feature.WATCH_OPTIMIZER, keras.optimizers, apply),
        (Feature.WATCH_STATE, [keras.rnn], watchers.rnn),
        (Feature.WATCH_BATCH, [(api.losses.Loss, "__call__")], losses.call),
        (Feature.WATCH_BATCH, [(api.metrics.Metric, "__getattribute__")], attribute_of_metric),
        (Feature.WATCH_BATCH, [keras.loss_reduction], partial(losses.reduce, keras)),
        (
            Feature.WATCH_ID,
            [(keras.trainer, name) for name in ("evaluate", "predict")],
            partial(ids.add_ids, watchers.wants_ids),
        ),
        (
            Feature.WATCH_ID,
            [] if keras.is_legacy else [(keras.trainer, "_symbolic_build")],
            ids.build_without_ids,
        ),
        (Feature.SCRIPT_LOOPS, [(api.layers.Layer, "__call__")], loops.layer),
        (Feature.SCRIPT_LOOPS, [(api.losses.Loss, "__call__")], loops.loss),
        (Feature.SCRIPT_LOOPS, keras.loss_scalers, loops.within_step),
        (Feature.SCRIPT_LOOPS, [*keras.optimizers, *keras.scaling_optimizers], loops.apply),
    ]
    for feature, attributes, around in table:
        for attribute in attributes:
            features.when(feature, partial(hooks.wrap, *attribute, around))
    if not keras.is_legacy:
        multi_worker.fix_build(hooks)
        features.when(Feature.MULTI_WORKER, partial(multi_worker.fix_steps, hooks))
