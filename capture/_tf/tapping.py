"""What a tap does in an open session: it records now if it is eager, and else has a write traced.

This is where `capture.tap` and the watches enter the back end. An eager value goes straight to the drain. A traced one
is left with `pending`, and its gradient is caught by `gradients`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._core.spec import CallbackGroup, CaptureMode, TapSpec
from capture._hooks import features
from capture._hooks.features import Feature
from capture._runtime import Runtime, active
from capture._runtime.backend import TappedValue
from capture._runtime.expected import Progress
from capture._runtime.writes import EntryType, GradientLink
from capture._tf import gradients, internals, pending, queue_ops, values
from capture._tf.calls import Calls
from capture._tf.frames import FrameClassifier, TraceContext
from capture._tf.internals import Purpose, Tensor, Value
from capture._tf.payload import Payload, PendingTap, lay_out
from capture._tf.trace import INCOMPLETE, Target, Trace, current_target, note, note_left_out

if TYPE_CHECKING:
    from capture._strategies.replicas import Placement

_EXCLUDED = (
    "it is in a graph that an earlier session built with that tap excluded. Build it again in this session."
)
_POSTPONED = (
    "it is under XLA in a function that a coordinator ran without the session seeing it being scheduled."
)
_CONDITION = "it is in the condition of a loop, where XLA allows no write. Tap it in the loop's body."
_TPU_V1 = "it is on a TPU in a v1 graph, whose variables can't be resized. Run the step in a tf.function."
_VECTORIZED = (
    "it is inside tf.vectorized_map or a jacobian, which can't write to a buffer. "
    "Tap the result, or use tf.map_fn."
)


class Tapper:
    def __init__(
        self, runtime: Runtime, *, placement: Callable[[], Placement], frames: FrameClassifier, calls: Calls
    ) -> None:
        #: Tells which replica this thread is working for.
        self.placement = placement
        self._runtime, self._frames, self._calls = runtime, frames, calls
        self._options, self._sampler, self._expected = runtime.options, runtime.sampler, runtime.expected

    def tap(
        self,
        leaves: Sequence[TappedValue],
        when: bool | Tensor | None = True,
        callback_group: CallbackGroup | None = None,
    ) -> list[Any]:
        """Records the leaves, and returns what is to be used in place of each. `when` is a bool or a graph's."""
        results = [leaf.value for leaf in leaves]
        kind = self._frames.current()
        if kind is TraceContext.IDLE:
            return results
        eager = tf.executing_eagerly()
        items = self._items(leaves, when, callback_group, kind)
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
        if not eager and placement.dispatched and internals.in_xla() and Purpose.USER in internals.purposes():
            # XLA can't reach a buffer on another machine, and only a session gives each worker its own. So the
            # user's trace, which must run after the session too, gets no taps, and a second trace does.
            note(Trace(missed={item.spec.name: _POSTPONED for item in items.values()}, marks={INCOMPLETE}))
            return results
        if placement.replicated and not tf.compat.v1.executing_eagerly_outside_functions():
            note(Trace(missed={item.spec.name: _TPU_V1 for item in items.values()}))
            return results
        target = None if eager else current_target(placement)
        forward = [] if kind is TraceContext.RECOMPUTED else list(items.values())
        linked = [index for index, item in items.items() if item.link is not None]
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
                    results[index] = gradients.after(done, source)

        for index in linked:
            features.need(Feature.GRADIENTS)
            item = items[index]
            if target is not None:
                pending.prepare_gradient(target, tf.as_dtype(leaves[index].value.dtype))
            gradient = PendingTap(
                item.spec.gradient(),
                item.form,
                EntryType.GRADIENT,
                when=item.when,
                link=item.link,
                token=token,
            )
            backward = self._backward(gradient, target, placement.homes[0].replica)
            results[index] = gradients.intercept(
                values.snapshot(leaves[index].spec, results[index]), backward
            )
        return results

    def signal(self, role: EntryType, value: Value) -> None:
        """Puts a scalar that is no record into this replica's stream."""
        if self._frames.current() in (TraceContext.REAL, TraceContext.RECOMPUTED):
            item = _signal(role, value)
            if tf.executing_eagerly():
                self._now(self.placement().homes[0].replica, [item])
            else:
                pending.add(current_target(self.placement()), [item])

    def follow_scale(self, scaled_loss: Tensor, scale: Tensor) -> Any:
        """`scaled_loss`, such that a backward pass through it first tells the host its scale."""
        if not isinstance(scaled_loss, tf.Tensor):
            return scaled_loss
        gradients.Tapes.any_loss_scaled = True
        # A loop's gradient can use only the gates that its body has used.
        self.signal(EntryType.LOSS_SCALE, 0)
        placement = self.placement()
        target = None if tf.executing_eagerly() else current_target(placement)
        announce = self._backward(_signal(EntryType.LOSS_SCALE, scale), target, placement.homes[0].replica)
        return gradients.intercept(scaled_loss, announce)

    def written_before(self, data: Nest) -> Any:
        """`data`, which can't be used until the taps so far are written, in case it makes the step fail."""
        if tf.executing_eagerly() or internals.in_xla():
            return data
        with tf.control_dependencies(pending.flush(internals.default_graph())):
            return tf.nest.map_structure(lambda t: tf.identity(t) if isinstance(t, tf.Tensor) else t, data)

    def _items(
        self,
        leaves: Sequence[TappedValue],
        when: bool | Tensor | None,
        callback_group: CallbackGroup | None,
        kind: TraceContext,
    ) -> dict[int, PendingTap]:
        """The item of each leaf that is wanted at all, by the leaf's index."""
        items = {}
        for index, leaf in enumerate(leaves):
            spec, form = leaf.spec, leaf.spec.form(self._options)
            value = values.snapshot(spec, leaf.value)
            differentiable = value.dtype.is_floating or value.dtype.is_complex
            kept = not leaf.gradient_only and self._wanted(spec, leaf.optional)
            followed = spec.grad and differentiable and not isinstance(value, tf.IndexedSlices)
            # A loss need not use all the outputs of a watched layer.
            one_of_several = leaf.optional and len(leaves) > 1
            followed = followed and self._wanted(spec.gradient(), one_of_several, gradient=True)
            if not kept and not followed:
                continue
            if not form.reduced and spec.transform is None:
                values.check_size(spec, value, form.examples)
            if when is False:
                items[index] = PendingTap(spec, form, EntryType.UNWANTED)
                continue
            link = GradientLink(spec.name) if followed else None
            item = PendingTap(spec, form, EntryType.UNKEPT, when=None if when is True else when, link=link)
            if kept:
                item = dataclasses.replace(
                    item,
                    role=EntryType.VALUE,
                    value=value,
                    transform=leaf.transform,
                    callback_group=callback_group,
                )
            items[index] = item
        return items

    def _wanted(self, spec: TapSpec, optional: bool, *, gradient: bool = False) -> bool:
        eager = tf.executing_eagerly()
        self._expected.offer(spec.name)
        if not self._sampler.wants(spec.name):
            if not eager:
                note_left_out(spec.name, _EXCLUDED)
            return False
        if not optional:
            in_v1 = not tf.compat.v1.executing_eagerly_outside_functions()
            stage = Progress.RAN if eager else Progress.IN_V1_GRAPH if in_v1 else Progress.TRACED
            self._expected.expect(spec.name, stage, gradient=gradient)
        if gradient and not eager:  # so that it counts as run, even if no backward pass is traced
            note(Trace(taps={spec: spec.form(self._options)}))
        return True

    def _now(self, replica: int, items: list[PendingTap]) -> None:
        steps = self._runtime.clock.current()
        self._sampler.rules.update(item.rule for item in items)
        if steps is not None:
            step = steps.number(steps.finished.get(replica, 0))
            items = [item for item in items if self._sampler.is_open(item.rule, steps.mode, step)]
        if items:
            payload = _payload(items)
            self._calls.hand(steps, replica, payload.group, payload.tensors)
        self._runtime.diagnostics.raise_pending()

    def _from_dataset(self, items: list[PendingTap]) -> None:
        """A dataset's threads belong to no call of ours, so each write goes to Python."""
        when, traced_with = items[0].when, self._options
        unwanted = [PendingTap(item.spec, item.form, EntryType.UNWANTED) for item in items]

        def send(items: list[PendingTap]) -> Any:
            # A transform belongs in the graph.
            if any(item.value is None or item.transform for item in items):
                payload = _payload(items)
                return queue_ops.hand_over(lambda *t: payload._replace(tensors=list(t)), payload.tensors)
            return queue_ops.hand_over(as_now_asked, [item.value for item in items])

        def as_now_asked(*given: Value) -> Payload:
            """A dataset can't be traced again, and a later session may want other `examples`."""
            tapper = active.get(Tapper)
            options = traced_with if tapper is None else tapper._options
            pairs = zip(items, given, strict=True)
            return _payload([dataclasses.replace(i, value=v, form=i.spec.form(options)) for i, v in pairs])

        for item in items:
            self._expected.advance(item.spec.name, Progress.RAN)
        if when is None:
            send(items)
        else:
            tf.cond(when, lambda: send(items), lambda: send(unwanted))

    def _backward(self, item: PendingTap, target: Target | None, replica: int) -> Callable[[Any], list[Any]]:
        """What writes `item` in a backward pass, with the gradient as its value if it has none."""

        def receive(gradient: Value) -> list[Any]:
            tapper = active.get(Tapper)  # which may be a later session's
            filled = item if item.value is not None else dataclasses.replace(item, value=gradient)
            kind = TraceContext.REAL if tapper is None else tapper._frames.current()
            if kind is TraceContext.IDLE:
                return []
            if tf.executing_eagerly():
                if tapper is not None:
                    tapper._now(replica, [filled])
            elif target is not None and kind is not TraceContext.VECTORIZED:
                return pending.add(target, [filled])[1]
            elif item.role is EntryType.GRADIENT:
                note(Trace(missed={item.spec.name: _VECTORIZED}))
            return []

        return receive


def _signal(role: EntryType, value: Value) -> PendingTap:
    return PendingTap(TapSpec(role.name), CaptureMode(), role, tf.cast(value, tf.float32))


def _payload(items: list[PendingTap]) -> Payload:
    with internals.stop_recording():
        return lay_out(items)


def _check_carried(target: Target, item: PendingTap) -> None:
    if item.is_text and target.compiled:
        raise TypeError(
            f"The tap {item.spec.name!r} holds strings, which can't be recorded under XLA. Tap their ids or hashes, "
            f"or leave this tap out with exclude={item.spec.name!r}."
        )
