"""Around each call of a layer: runs it if it stands for a tap, and else tells the watches."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Original
from capture._keras import internals, symbolic
from capture._keras.internals import KerasFlavor
from capture._keras.tap import tap_spec
from capture._keras.types import Layer, Model
from capture._keras.watch.watchers import Watchers
from capture._runtime.expected import ExpectedTaps, Progress


@dataclass(frozen=True)
class LayerCalls:
    _watchers: Watchers
    _expected: ExpectedTaps
    _searched: weakref.WeakValueDictionary[int, Model] = field(default_factory=weakref.WeakValueDictionary)

    def call(self, flavor: KerasFlavor, call: Original, layer: Layer, /, *args: Nest, **kwargs: Nest) -> Nest:
        if isinstance(layer, flavor.api.Model) and id(layer) not in self._searched:
            self._searched[id(layer)] = layer
            for spec, _ in filter(None, map(symbolic.recognize, internals.layers_downstream(layer))):
                if spec.callback is None:
                    self._expected.expect(spec.name, Progress.IN_MODEL)
        tap = symbolic.recognize(layer)
        if tap is None:
            return self._watchers.call(call, layer, args, kwargs)
        output = call(layer, *args, **kwargs)
        if any(map(internals.is_symbolic, tf.nest.flatten(output))):
            return output
        spec, when = tap
        if when == "input":
            return [tap_spec(spec, output[0], output[1]), output[1]]
        return tap_spec(spec, output, when is None)
