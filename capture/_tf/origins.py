"""Follows each NaN and Inf of an eager step from the op that made it to the loss and the variables.

An op callback sees every op of the step. Each tensor that is not finite carries its `Origin`, which the next op either
passes on or replaces. The call stack tells the layer, the line and the pass. `_replay/explain.py` chooses the cause.
"""

from __future__ import annotations

import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Literal

import numpy as np
import tensorflow as tf

from capture._core.nests import Nest
from capture._core.record import Array
from capture._hooks.attributes import Original
from capture._keras import Layer, structure
from capture._keras import internals as keras_internals
from capture._replay.backend import Location, Origin, Origins
from capture._runtime.source import Place, is_users
from capture._store.replay import Share
from capture._tf import internals
from capture._tf.internals import Tensor
from capture._tf.shares import decode, keyed
from capture._tf.snapshots import is_number, numbers_in

_ORIGIN, _OF_WEIGHTS = "_capture_origin", "_capture_of_weights"
_IN_METRIC = object()
_LIBRARIES = {"tensorflow", "keras", "tf_keras", "sonnet", "capture"}
_LIBRARIES |= {"wrapt", "contextlib", "threading", "functools", "optree", "numpy"}


class Follower:
    def __init__(self, shares: Sequence[Share]) -> None:
        internals.require("explain")
        self.replica = 0  # where the shares are run in turn
        self.found = Origins()
        #: For each layer that has run, the layers down to it.
        self.layers: dict[int, tuple[Layer, ...]] = {}
        self._order = itertools.count()
        self._forward: dict[int, tuple[object, Location, bool]] = {}
        self._by_content: dict[tuple[object, ...], Origin] = {}
        self._after_backward: set[int] = set()  # replicas
        for share in shares:
            keys = [key for key, spec in keyed(decode(share.structure)) if isinstance(spec, tf.TensorSpec)]
            for key, array in zip(keys, share.tensors, strict=True):
                if _is_bad(array):
                    origin = Origin(-1, "Input", Location("input"), [array], False, _kind(array), key=key)
                    self._by_content.setdefault(_content(array), origin)

    def of(self, value: Nest) -> list[Origin]:
        """Those of the bad tensors in a nest."""
        return [origin for tensor in numbers_in(value) if (origin := self._origin(tensor))]

    def after_op(
        self, op: str, inputs: Sequence[Nest], attrs: object, outputs: Nest, *_: object, **__: object
    ) -> None:
        """An op callback."""
        if not tf.executing_eagerly():
            return
        op, outputs = tf.compat.as_str(op), [t for t in tf.nest.flatten(outputs) if isinstance(t, tf.Tensor)]
        if op.startswith("__"):  # a graph that has no Python code, or was rewritten
            op = "PartitionedCall"
        given = [t if isinstance(t, tf.Tensor) else _as_tensor(t) for t in inputs]
        location, of_weights = self._locate(traceback.walk_stack(sys._getframe(1)))
        if location.phase != "backward":
            of_weights = op == "ReadVariableOp" or all(
                hasattr(t, _OF_WEIGHTS) or not t.shape.rank for t in given
            )
        self._forward[id(attrs)] = attrs, location, of_weights
        for tensor in outputs if of_weights else ():
            setattr(tensor, _OF_WEIGHTS, True)
        handles = [id(t) for t in given if t.dtype == tf.resource and op != "PartitionedCall"]
        if op.startswith(internals.RESOURCE_WRITES):
            self._after_write(op, given, location)
        for tensor in filter(lambda t: is_number(t.dtype), outputs):
            array = internals.as_array(tensor)
            if not _is_bad(array):
                if location.phase == "forward" and location.layers and not of_weights:
                    self._note_largest(location, array)
                continue
            origin = self.found.in_variables.get(handles[0]) if handles else self._passed_on(op, given, array)
            if origin is None:
                origin = self._new(op, location, given, of_weights, _kind(array))
                held = bool(handles) or op in ("_EagerConst", "Const")
                origin = replace(
                    origin, given=held and origin.kind == "Inf", variable=next(iter(handles), None)
                )
            elif location.phase == "backward" and origin.location.phase != "backward" and not origin.leak:
                origin = replace(origin, leak=location)
            setattr(tensor, _ORIGIN, origin)
            if op != "_EagerConst":
                self._by_content[_content(array)] = origin

    def _note_largest(self, location: Location, array: Array) -> None:
        layer = location.layers[-1]
        if array.ndim and array.size and not hasattr(layer, "train_step"):
            _, largest = self.found.largest.get(id(layer), (None, 0.0))
            self.found.largest[id(layer)] = location, max(largest, float(np.abs(array).max()))

    def gradient(
        self, original: Original, tape: tf.GradientTape, target: Nest, *args: Nest, **kwargs: Nest
    ) -> Nest:
        """Around `GradientTape.gradient`, whose target is the loss."""
        self.found.in_losses += self.of(target)
        gradients = original(tape, target, *args, **kwargs)
        self.found.in_gradients += self.of(gradients)
        self._after_backward.add(self._replica())
        return gradients

    def custom_gradient(self, backward: Original) -> Original:
        return functools.partial(_in_backward, _locate(traceback.walk_stack(None))[0], backward)

    def begin(self, replica: int) -> None:
        self.replica, self._after_backward = replica, set()

    def of_error(self, error: tf.errors.OpError) -> Origin:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        op, arguments = internals.failed_op(error, [frame for frame, _ in frames])
        inputs = [internals.as_array(value) for value in arguments.values()]
        if earlier := self.of(list(arguments.values())):  # as when `check_numerics` raises
            return earlier[0]
        kind = internals.plain_message(error)
        # By now the tapes have stopped.
        location = self._locate(frames, running=False)[0]
        return Origin(next(self._order), op, location, inputs, False, kind)

    def _locate(
        self, frames: Iterable[tuple[FrameType, int]], *, running: bool = True
    ) -> tuple[Location, bool]:
        """Also whether a backward op's forward op had only weights as its inputs."""
        location, attributes = _locate(frames)
        if location.phase == "backward" and id(attributes) in self._forward:
            _, forward, of_weights = self._forward[id(attributes)]
            return Location("backward", forward.layers, forward.source), of_weights
        if location.layers:
            self.layers[id(location.layers[-1])] = location.layers
        elif (
            location.phase == "forward"
            and running
            and attributes is not _IN_METRIC
            and not internals.is_taping()
            and self._replica() in self._after_backward
        ):
            location = location._replace(phase="update")
        return location, False

    def _after_write(self, op: str, inputs: list[Tensor], location: Location) -> None:
        for handle in (t for t in inputs if t.dtype == tf.resource):
            spec = internals.variable_spec(handle)
            if spec is None or not is_number(spec.dtype):
                continue
            with internals.without_op_callbacks(), internals.stop_recording():
                array = np.array(internals.read(handle, spec.dtype))
            earlier = self.found.in_variables.pop(id(handle), None)
            if _is_bad(array):
                origin = self._passed_on(op, inputs, array) or self._new(
                    op, location, inputs, True, _kind(array)
                )
                if earlier and op != "AssignVariableOp" and earlier.order < origin.order:
                    origin = earlier
                self.found.in_variables[id(handle)] = origin

    def _origin(self, tensor: Tensor) -> Origin | None:
        """A tensor that no op gave, such as an eager copy, is known by its elements."""
        if not is_number(tensor.dtype) or hasattr(tensor, _ORIGIN):
            return getattr(tensor, _ORIGIN, None)
        array = internals.as_array(tensor)
        if not _is_bad(array):
            return None
        if (known := self._by_content.get(_content(array))) is not None:
            return known
        location = self._locate(traceback.walk_stack(sys._getframe(1)))[0]
        return replace(
            self._new("Const", location, [tensor], False, _kind(array)), given=_kind(array) == "Inf"
        )

    def _passed_on(self, op: str, inputs: list[Tensor], result: Array) -> Origin | None:
        """The origin of the inputs that explain a bad result, or `None` if the op itself is to blame."""
        found = [(origin, internals.as_array(t)) for t in inputs if (origin := self._origin(t))]
        if op in ("Select", "SelectV2") and len(found) == 2:
            condition = internals.as_array(inputs[0])
            condition = condition.reshape(
                condition.shape + (1,) * (result.ndim - condition.ndim) * (op == "Select")
            )
            pairs = zip(found, (condition, ~condition), strict=True)
            found = [pair for pair, taken in pairs if (taken & ~np.isfinite(pair[1])).any()]
        if _kind(result) == "NaN":
            with_nan = [pair for pair in found if _kind(pair[1]) == "NaN"]
            # An Inf in a mask, or -Inf before a softmax, is harmless until an op makes a NaN of it.
            harmless = all(o.given or (op.endswith("Softmax") and not np.isposinf(a).any()) for o, a in found)
            found = with_nan or ([] if harmless else found)
        return min((o for o, _ in found), key=Origin.blame, default=None)

    def _new(self, op: str, location: Location, inputs: list[Tensor], of_state: bool, kind: str) -> Origin:
        arrays = [np.array(internals.as_array(t)) for t in inputs if t.dtype not in (tf.resource, tf.variant)]
        return Origin(next(self._order), op, location, arrays, of_state, kind)

    def _replica(self) -> int:
        context = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
        with internals.without_op_callbacks():
            return self.replica if context is None else int(context.replica_id_in_sync_group)


def in_step(step: Callable[[], Nest]) -> Nest:
    """Runs a step under a frame that tells where it begins."""
    return step()


def _locate(frames: Iterable[tuple[FrameType, int]]) -> tuple[Location, object]:
    """`frames` are the innermost first, each with its line. Those outside the step are ignored.

    In a backward pass it also gives the attributes of the forward op, which are the same object for as long as a tape
    has them. In a Keras metric, which runs after the update and is no part of it, it gives `_IN_METRIC`.
    """
    phase: Literal["forward", "backward", "update"] = "forward"
    layers: list[Layer] = []
    places: list[Place] = []
    forward: object = None
    for frame, line in itertools.takewhile(lambda pair: pair[0].f_code is not in_step.__code__, frames):
        module, name = internals.function_of(frame)
        package = module.partition(".")[0]
        if name == "__call__" and structure.is_module(owner := frame.f_locals.get("self")):
            layers += [] if any(owner is layer for layer in layers) else [owner]
        if package not in _LIBRARIES:
            places.append((frame.f_code.co_filename, line))
        elif frame.f_code is _in_backward.__code__ and forward is None:
            outer: Location = frame.f_locals["forward"]
            return Location(
                "backward", (*outer.layers, *reversed(layers)), _users(places) or outer.source
            ), None
        elif (module, name) == internals.GRADIENT_FRAME:
            forward = frame.f_locals["attr_tuple"]
        elif (module, name) == internals.BACKWARD_FRAME:
            # The rest of the stack leads only to `tape.gradient`.
            return Location("backward", tuple(reversed(layers)), _users(places)), forward
        elif package in keras_internals.FLAVORS and name in ("update_state", "get_metrics_result"):
            forward = _IN_METRIC
        elif package in keras_internals.FLAVORS and name in ("__call__", "apply", "apply_gradients"):
            owner = frame.f_locals.get("self")
            if name != "__call__":
                phase = "update" if hasattr(owner, "apply_gradients") else phase
            elif structure.is_layer(owner) and not any(owner is layer for layer in layers):
                layers.append(owner)
    return Location(phase, tuple(reversed(layers)), _users(places)), forward


def _users(places: list[Place]) -> Place | None:
    """The innermost that is in no installed package, unless the user's own code is installed too."""
    return next(filter(is_users, places), places[-1] if places else None)


def _in_backward(forward: Location, backward: Original, *gradients: Nest) -> Nest:
    """Runs a custom gradient under a frame that tells where its forward function ran."""
    return backward(*gradients)


def _as_tensor(value: object) -> Tensor:
    with internals.without_op_callbacks(), internals.stop_recording():
        return tf.convert_to_tensor(value)


def _is_bad(array: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return array.dtype.kind not in "biuOSU" and not np.isfinite(array).all()


def _kind(array: Array) -> str:
    with np.errstate(invalid="ignore"):
        return "NaN" if np.isnan(array).any() else "Inf"


def _content(array: Array) -> tuple[object, ...]:
    return array.dtype, array.shape, hash(array.tobytes())
