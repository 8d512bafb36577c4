"""What a tap does in an open session: records now if it is eager, and else has a write traced."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture import _active
from capture._core import siblings
from capture._core.spec import CaptureMode, Spec
from capture._runtime.expected import Stage
from capture._tf import gradients as _gradients
from capture._tf import internals
from capture._tf.device import host_callback, pending, values, write
from capture._tf.device.items import Item, Payload, lay_out
from capture._tf.device.layout import Anchor, Bundle, Role
from capture._tf.device.target import Target, current_target
from capture._tf.device.trace import Trace, note
from capture._tf.internals import TraceContext

if TYPE_CHECKING:
    from capture._recording import Recording

_EXCLUDED = (
    "it is in a function that an earlier session traced with that tap excluded. Make the tf.function again."
)
_CONDITION = "it is in the condition of a loop, where XLA allows no write. Tap it in the loop's body."
_VECTORIZED = (
    "it is inside tf.vectorized_map or a jacobian, which can't write to a buffer. "
    "Tap the result, or use tf.map_fn."
)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One tensor to tap."""

    spec: Spec
    value: Any
    minus: Any = None
    gradient_only: bool = False
    optional: bool = False  # no cause for complaint if it never gives a record


class Tapper:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.placement: Callable[[], Any] = siblings.load("strategies").placement

    def tap(self, leaves: Sequence[Leaf], when: Any = True, bundle: Bundle | None = None) -> list[Any]:
        """Records the leaves, and returns what is to be used in place of each. `when` is a bool or a graph's."""
        recording = self._recording
        results = [leaf.value for leaf in leaves]
        kind = recording.passes.current()
        if kind is TraceContext.IDLE:
            return results
        eager = tf.executing_eagerly()
        items = self._items(leaves, when, bundle, kind)
        if not items:
            return results
        if not eager and kind is TraceContext.VECTORIZED:
            note(Trace(missed={item.spec.name: _VECTORIZED for item in items.values()}))
            return results
        if not eager and internals.in_loop_condition(internals.default_graph()) and internals.in_xla():
            note(Trace(missed={item.spec.name: _CONDITION for item in items.values()}))
            return results
        if not eager and kind is TraceContext.DATASET:
            self._from_dataset(list(items.values()))
            return results

        placement = self.placement()
        target = None if eager else current_target(placement)
        forward = [] if kind is TraceContext.RECOMPUTED else list(items.values())
        anchored = [index for index, item in items.items() if item.anchor is not None]
        token = None
        if target is None:
            self._now(placement.homes[0].replica, forward)
        elif forward:
            for item in forward:
                _check_carried(target, item)
            token, done = pending.add(target, forward)
            if not internals.runs_in_order(internals.default_graph()):  # so only what is used gets run
                for index, item in items.items():
                    source = results[index] if item.value is None else item.value
                    results[index] = _gradients.after(done, source)

        for index in anchored:
            _gradients.Tapes.any_gradient_tapped = True
            item = items[index]
            if target is not None:
                write.prepare_gradient(target, tf.as_dtype(leaves[index].value.dtype))
            gradient = Item(
                item.spec.gradient(),
                item.form,
                Role.GRADIENT,
                when=item.when,
                anchor=item.anchor,
                token=token,
            )
            backward = self._backward(gradient, target, placement.homes[0].replica)
            results[index] = _gradients.intercept(
                values.snapshot(leaves[index].spec, results[index]), backward
            )
        return results

    def signal(self, role: Role, value: Any) -> None:
        """Puts a scalar that is no record into this replica's stream."""
        if self._recording.passes.current() in (TraceContext.REAL, TraceContext.RECOMPUTED):
            item = _signal(role, value)
            if tf.executing_eagerly():
                self._now(self.placement().homes[0].replica, [item])
            else:
                pending.add(current_target(self.placement()), [item])

    def follow_scale(self, scaled_loss: Any, scale: Any) -> Any:
        """`scaled_loss`, such that a backward pass through it first tells the host its scale."""
        if not _gradients.Tapes.any_gradient_tapped or not isinstance(scaled_loss, tf.Tensor):
            return scaled_loss
        _gradients.Tapes.any_loss_scaled = True
        self.signal(Role.LOSS_SCALE, 0)  # a loop's gradient can use only the gates that its body has used
        placement = self.placement()
        target = None if tf.executing_eagerly() else current_target(placement)
        announce = self._backward(_signal(Role.LOSS_SCALE, scale), target, placement.homes[0].replica)
        return _gradients.intercept(scaled_loss, announce)

    def written_before(self, data: Any) -> Any:
        """`data`, which can't be used until the taps so far are written, in case it makes the step fail."""
        if tf.executing_eagerly() or internals.in_xla():
            return data
        with tf.control_dependencies(pending.flush(internals.default_graph())):
            return tf.nest.map_structure(lambda t: tf.identity(t) if isinstance(t, tf.Tensor) else t, data)

    def _items(
        self, leaves: Sequence[Leaf], when: Any, bundle: Bundle | None, kind: TraceContext
    ) -> dict[int, Item]:
        """The item of each leaf that is wanted at all, by the leaf's index."""
        items = {}
        for index, leaf in enumerate(leaves):
            spec, form = leaf.spec, leaf.spec.form(self._recording.options)
            value = values.snapshot(spec, leaf.value)
            differentiable = value.dtype.is_floating or value.dtype.is_complex
            kept = not leaf.gradient_only and self._wanted(spec, leaf.optional)
            followed = spec.grad and differentiable and not isinstance(value, tf.IndexedSlices)
            # A loss need not use all the outputs of a watched layer.
            one_of_several = leaf.optional and len(leaves) > 1
            followed = followed and self._wanted(spec.gradient(), one_of_several, gradient=True)
            if not kept and not followed:
                continue
            if not form.stats:
                values.check_size(spec, value, form.examples)
            if when is False:
                items[index] = Item(spec, form, Role.UNWANTED)
                continue
            anchor = Anchor(spec.name) if followed else None
            item = Item(spec, form, Role.UNKEPT, when=None if when is True else when, anchor=anchor)
            if kept:
                item = dataclasses.replace(
                    item, role=Role.VALUE, value=value, minus=leaf.minus, bundle=bundle
                )
            items[index] = item
        return items

    def _wanted(self, spec: Spec, optional: bool, *, gradient: bool = False) -> bool:
        recording, eager = self._recording, tf.executing_eagerly()
        recording.expected.offer(spec.name)
        if not recording.drain.wants(spec.name):
            if not eager:
                note(Trace(missed={spec.name: _EXCLUDED}))
            return False
        if not optional:
            in_v1 = not tf.compat.v1.executing_eagerly_outside_functions()
            stage = Stage.RAN if eager else Stage.IN_V1_GRAPH if in_v1 else Stage.TRACED
            recording.expected.expect(spec.name, stage, gradient=gradient)
        if gradient and not eager:  # so that it counts as run, even if no backward pass is traced
            note(Trace(taps={spec: spec.form(recording.options)}))
        return True

    def _now(self, replica: int, items: list[Item]) -> None:
        recording = self._recording
        steps = recording.clock.current()
        recording.gates.rules.update(item.rule for item in items)
        if steps is not None:
            step = steps.number(steps.finished.get(replica, 0))
            items = [item for item in items if recording.gates.is_open(item.rule, steps.mode, step)]
        if items:
            payload = _payload(items)
            recording.calls.hand(steps, replica, payload.group, payload.tensors)
        recording.problems.raise_pending()

    def _from_dataset(self, items: list[Item]) -> None:
        """A dataset's threads belong to no call of ours, so each write goes to Python."""
        when = items[0].when
        unwanted = [Item(item.spec, item.form, Role.UNWANTED) for item in items]

        def send(items: list[Item]) -> Any:
            return host_callback.hand_over(_payload(items))

        for item in items:
            self._recording.expected.advance(item.spec.name, Stage.RAN)
        if when is None:
            send(items)
        else:
            tf.cond(when, lambda: send(items), lambda: send(unwanted))

    def _backward(self, item: Item, target: Target | None, replica: int) -> Callable[[Any], list[Any]]:
        """What writes `item` in a backward pass, with the gradient as its value if it has none."""

        def receive(gradient: Any) -> list[Any]:
            recording = _active.recording
            filled = item if item.value is not None else dataclasses.replace(item, value=gradient)
            kind = TraceContext.REAL if recording is None else recording.passes.current()
            if kind is TraceContext.IDLE:
                return []
            if tf.executing_eagerly():
                if recording is not None:
                    recording.tapper._now(replica, [filled])
            elif target is not None and kind is not TraceContext.VECTORIZED:
                return pending.add(target, [filled])[1]
            elif item.role is Role.GRADIENT:
                note(Trace(missed={item.spec.name: _VECTORIZED}))
            return []

        return receive


def _signal(role: Role, value: Any) -> Item:
    return Item(Spec(role.name), CaptureMode(), role, tf.cast(value, tf.float32))


def _payload(items: list[Item]) -> Payload:
    with internals.stop_recording():
        return lay_out(items)


def _check_carried(target: Target, item: Item) -> None:
    if item.is_text and target.compiled:
        raise TypeError(
            f"The tap {item.spec.name!r} holds strings, which can't be recorded under XLA. Tap their ids or hashes, "
            f"or leave this tap out with exclude={item.spec.name!r}."
        )
