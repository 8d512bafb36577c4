"""What a session hooks in Keras on any back end, each with the feature that needs it.

A back end has a list of its own, such as that in `_tf/backend.py`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from capture._hooks.attributes import Hooks, Original
from capture._hooks.features import Feature, Features
from capture._keras import batch, interception, internals, structure
from capture._keras.batch import Batches
from capture._keras.epochs import Epochs
from capture._keras.optimizers import Optimizers
from capture._keras.tap_layers import TapLayers
from capture._keras.watch import Watchers
from capture._replay.keeper import StepKeeper
from capture._runtime.backend import Recorder
from capture._runtime.checkpoints import Checkpoints


@dataclass(frozen=True, kw_only=True)
class KerasHooks:
    hooks: Hooks
    features: Features
    recorder: Recorder
    epochs: Epochs
    tap_layers: TapLayers
    optimizers: Optimizers
    watchers: Watchers
    batches: Batches
    checkpoints: Checkpoints
    keeper: StepKeeper | None

    def install(self, name: str) -> None:
        """Once the Keras of this name has been imported."""
        if (keras := internals.flavor(name)) is None:
            if name == "keras":
                internals.refuse_foreign_models(self.hooks)
            return
        keras.require("layers", "steps")
        interception.hook_layers(self.hooks, keras)
        api, trainer, apply = keras.api, keras.trainer, partial(self.optimizers.apply, keras)
        with_ids = partial(batch.add_ids, self.watchers.wants_ids)
        lines, calls = self.watchers.lines, ["__call__", *([] if keras.is_legacy else ["stateless_call"])]
        self.hooks.replace(api.layers.Layer, "__init__", partial(lines.noting, only_direct=False))
        for kind in (api.losses.Loss, *(kind for kind, _ in keras.optimizers)):
            self.hooks.replace(kind, "__init__", partial(lines.noting, only_direct=True))
        # Keras loads a model with no optimizer if its `compile` is not that of the class that defines it.
        compiler = next(kind for kind in trainer.__mro__ if "compile" in vars(kind))
        table: list[tuple[Feature, list[internals.Attribute], Original]] = [
            (Feature.ALWAYS, [(trainer, "fit")], partial(self.epochs.fit, keras)),
            (Feature.ALWAYS, [(compiler, "compile")], lines.compile),
            (Feature.ALWAYS, [(api.Model, name) for name in calls], self.tap_layers.expect),
            (Feature.ALWAYS, keras.scaling_optimizers, apply),
            (
                Feature.ALWAYS,
                [] if keras.is_legacy else [(api.optimizers.LossScaleOptimizer, "stateless_apply")],
                partial(self.optimizers.stateless_apply, keras),
            ),
            (Feature.ALWAYS, keras.loss_scalers, self.optimizers.scale_loss),
            (Feature.ALWAYS, keras.savers, self.checkpoints.save),
            (Feature.ALWAYS, keras.loaders, self.checkpoints.restore),
            (Feature.WATCH, [(api.layers.Layer, "_maybe_build")], self.watchers.build),
            (Feature.WATCH_OPTIMIZER, keras.optimizers, apply),
            (Feature.WATCH_BATCH, [(api.losses.Loss, "__call__")], self.batches.loss),
            (Feature.WATCH_BATCH, [(api.metrics.Metric, "__getattribute__")], batch.attribute_of_metric),
            (Feature.WATCH_BATCH, [keras.loss_reduction], partial(self.batches.reduce, keras)),
            (Feature.WATCH_HEALTH, [(api.losses.Loss, "__call__")], self.watchers.losses.call),
            (Feature.WATCH_ID, [(trainer, "evaluate"), (trainer, "predict")], with_ids),
            (
                Feature.WATCH_ID,
                [] if keras.is_legacy else [(trainer, "_symbolic_build")],
                batch.build_without_ids,
            ),
        ]
        if self.keeper is not None:
            noting = partial(self.keeper.compiles.compile, structure.nested_layers)
            table.append((Feature.ALWAYS, [(compiler, "compile")], noting))
        for feature, attributes, around in table:
            for attribute in attributes:
                self.features.when(feature, partial(self.hooks.wrap, *attribute, around))
        self.recorder.hook_keras(name)  # last, since it may mark the step that those above record in
