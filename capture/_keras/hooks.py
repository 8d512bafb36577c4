"""What a session hooks in each Keras line, from whenever that line is imported."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture._core.record import ABSENT
from capture._keras import internals, symbolic
from capture._keras.internals import KerasFlavor
from capture._keras.step_function import PHASES, StepFunction
from capture._keras.tap import tap_spec
from capture._runtime.expected import Stage
from capture._runtime.imports import when_imported
from capture._runtime.patches import Patches
from capture._tf.device.layout import Role

if TYPE_CHECKING:
    from capture._recording import Recording


class _Here(threading.local):
    applying = False


def mend_multi_worker_fit(patches: Patches) -> None:
    """A program that needs this must also run when recording is turned off."""
    when_imported("keras", functools.partial(internals.mend_multi_worker_fit, patches), patches)


class KerasHooks:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._functions: weakref.WeakSet[StepFunction] = weakref.WeakSet()
        self._searched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._here = _Here()

    def install(self, patches: Patches) -> None:
        patches.on_restore(self._give_functions_back)
        mend_multi_worker_fit(patches)
        for name in internals.LINES:
            when_imported(name, functools.partial(self._install, name, patches), patches)

    def _install(self, name: str, patches: Patches) -> None:
        line = internals.line(name)
        if line is None:
            return
        for phase in PHASES:
            patches.wrap(
                line.trainer, f"make_{phase}_function", functools.partial(self._make_function, phase)
            )
        patches.wrap(line.trainer, "fit", self._fit)
        patches.wrap(line.api.callbacks.CallbackList, "on_epoch_begin", self._epoch_begins)
        patches.wrap(line.api.callbacks.CallbackList, "on_epoch_end", self._epoch_ends)
        patches.wrap(line.api.layers.Layer, "__call__", functools.partial(self._call_layer, line))
        for place in line.loss_scalers:
            patches.wrap(*place, self._scale_loss)
        for place in line.optimizers:
            patches.wrap(*place, functools.partial(self._apply, line))
        self._recording.watchers.install(line, patches)

    def _make_function(self, phase: str, make: Any, model: Any, force: bool = False) -> StepFunction:
        current = getattr(model, f"{phase}_function")
        if isinstance(current, StepFunction) and not force:
            return current
        make(model, force=force)
        function = StepFunction(self._recording, model, phase)
        self._functions.add(function)
        return function

    def _give_functions_back(self) -> None:
        for function in list(self._functions):
            function.restore()

    def _fit(self, fit: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._recording.watchers.fitting(model)
        here = self._recording.clock.here
        outer = here.epoch
        try:
            return fit(model, *args, **kwargs)
        finally:
            here.epoch = outer

    def _epoch_begins(self, original: Any, callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
        recording, clock = self._recording, self._recording.clock
        resumed = recording.transport.attempt > 0 and recording.options.start_step is None
        if resumed and epoch and clock.here.epoch == ABSENT and clock.train_step == ABSENT:
            first = recording.drain.notices.steps_at(epoch)
            if first is None:  # that attempt never got there, or was not recorded
                length = callbacks.params.get("steps")
                first = {"train": int(epoch) * length} if length else recording.transport.next_steps
            dict.update(clock.next, first)
        clock.here.epoch = int(epoch)
        return original(callbacks, epoch, *args, **kwargs)

    def _epoch_ends(self, original: Any, callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
        if self._recording.worker == 0:  # before any callback can make a checkpoint
            self._recording.drain.notices.mark_epoch(epoch + 1, self._recording.clock.next)
        return original(callbacks, epoch, *args, **kwargs)

    def _call_layer(self, line: KerasFlavor, call: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, line.api.Model) and id(layer) not in self._searched:
            self._expect_taps_of(layer)
        tap = symbolic.recognize(layer)
        if tap is None:
            return self._recording.watchers.call(call, layer, args, kwargs)
        output = call(layer, *args, **kwargs)
        if any(map(internals.is_symbolic, tf.nest.flatten(output))):
            return output
        spec, when = tap
        if when == "input":
            return [tap_spec(spec, output[0], output[1]), output[1]]
        return tap_spec(spec, output, when is None)

    def _expect_taps_of(self, model: Any) -> None:
        self._searched[id(model)] = model
        for layer in internals.layers_downstream(model):
            tap = symbolic.recognize(layer)
            if tap is not None and tap[0].callback is None:
                self._recording.expected.expect(tap[0].name, Stage.IN_MODEL)

    def _scale_loss(self, scale_loss: Any, optimizer: Any, loss: Any) -> Any:
        scaled, scale = scale_loss(optimizer, loss), internals.loss_scale(optimizer)
        return scaled if scale is None else self._recording.tapper.follow_scale(scaled, scale)

    def _apply(self, line: KerasFlavor, apply: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Around the outermost call that hands gradients to an optimizer."""
        if self._here.applying or tf.distribute.in_cross_replica_context() or _inside_loss_scaler(optimizer):
            return apply(optimizer, *args, **kwargs)
        if line.is_legacy:
            pairs = list(args[0] if args else kwargs.pop("grads_and_vars"))
            args = (pairs, *args[1:])
        else:
            given = dict(zip(("grads", "trainable_variables"), args, strict=False)) | kwargs
            variables = given.get("trainable_variables")
            variables = None if variables is None else list(variables)
            args, kwargs = (given["grads"], variables), {}
            pairs = list(zip(given["grads"], variables or internals.optimized(optimizer), strict=False))

        scale = internals.loss_scale(optimizer)
        dynamic = hasattr(optimizer, "inner_optimizer")
        if dynamic:
            object.__setattr__(optimizer.inner_optimizer, "_capture_inner", True)
        self._here.applying = True
        try:
            # tf-keras has taken the scale out already.
            with self._recording.watchers.applying(pairs, None if line.is_legacy else scale):
                result = apply(optimizer, *args, **kwargs)
        finally:
            self._here.applying = False
            if dynamic:
                vars(optimizer.inner_optimizer).pop("_capture_inner", None)
        if dynamic:
            # At a scale of 1 or less the scale is not to blame, and the NaN is real.
            self._recording.tapper.signal(
                Role.SKIPPED, (internals.loss_scale(optimizer) < scale) & (scale > 1)
            )
        return result


def _inside_loss_scaler(optimizer: Any) -> bool:
    """Under a strategy, a loss scaler calls its inner optimizer from new threads."""
    return "_capture_inner" in vars(optimizer)
