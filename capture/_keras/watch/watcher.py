"""One watched model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._core.record import TapRole
from capture._hooks.attributes import Original
from capture._keras import internals, modules
from capture._keras.overrides import wrapped
from capture._keras.tap import tap_spec
from capture._keras.types import Layer, Model, Optimizer
from capture._keras.watch.arguments import as_tensors, with_replaced
from capture._keras.watch.attention import at_softmax, returns_scores
from capture._keras.watch.plan import Plan
from capture._keras.watch.request import Request
from capture._keras.watch.states import step_by_step
from capture._tf import internals as tf_internals
from capture._tf.gradients import unscaled
from capture._tf.internals import Tensor


class Watcher:
    def __init__(self, model: Model, request: Request, warn: Callable[[str], None]) -> None:
        self.model, self.request, self._warn = model, request, warn
        self.plan = Plan(model, request)
        self._check(final=False)
        #: Whether the model has run, so that it has all its layers and variables.
        self.settled = False
        self.mark = object()

    def refresh(self, *, final: bool = False) -> None:
        """Follows a model that has yet to finish its first call."""
        if not self.settled:
            self.plan = Plan(self.model, self.request)
            self.settled = final
            if final:
                self._check(final=True)

    def follow_changes(self, layer: Layer) -> None:
        """As when LoRA is turned on or a layer is added. What is new may be built in the next call."""
        if self.settled and self.plan.is_outdated(layer):
            # The request was right for the model as it was, so from now on what it lacks must not end training.
            self.settled, self.request = False, dataclasses.replace(self.request, lenient=True)
        self.refresh()

    def tap(
        self,
        name: str,
        value: Nest,
        role: TapRole,
        *,
        grad: bool = False,
        dims: tuple[str, ...] | None = None,
        **how: Any,
    ) -> Any:
        spec, when = self.request.options.named(name), self.request.when
        fitting = dims if dims and not spec.transform and len(dims) == value.shape.rank else None
        watch = id(self.model), id(when), id(spec.callback), id(spec.transform)
        spec = dataclasses.replace(spec, grad=grad, dims=spec.dims or fitting, role=role, watch=watch)
        return tap_spec(spec, value, when, lenient=True, **how)

    def call(self, run: Callable[[Nest], Nest], layer: Layer, first_argument: Nest) -> Any:
        """Runs one call of a layer, with the taps that the plan has for it. `run` takes the first argument."""
        stem, what = self.plan.layers.get(id(layer), ("", ()))
        grad = self.request.options.grad
        if "input" in what:
            tensors = as_tensors(first_argument)
            tapped = self.tap(f"{stem}/input", tensors, "input", grad=grad)
            first_argument = with_replaced(first_argument, tensors, tapped)
        with contextlib.ExitStack() as stack:
            if "preactivation" in what:
                before = functools.partial(self._before_activation, f"{stem}/preactivation")
                stack.enter_context(wrapped(layer, "activation", before))
            # No gradient flows into the scores that a layer returns beside its output.
            if "attention" in what and (grad or not returns_scores(layer)):
                visit = functools.partial(self.tap, f"{stem}/attention", role="attention", grad=grad)
                stack.enter_context(at_softmax(layer, visit))
            elif "attention" in what:
                at_scores = functools.partial(self._at_scores, layer, f"{stem}/attention")
                stack.enter_context(wrapped(layer, internals.attention_method(layer) or "", at_scores))
            if id(layer) in self.plan.unfused:
                stack.enter_context(step_by_step(layer, with_states="state" in what))
            output = run(first_argument)
        if "output" in what or "output_grad" in what:
            grad = "output_grad" in what
            return self.tap(f"{stem}/output", output, "output", grad=grad, gradient_only="output" not in what)
        return output

    @contextlib.contextmanager
    def applying(
        self, optimizer: Optimizer, pairs: list[tuple[Any, Any]], loss_scale: Tensor | None
    ) -> Iterator[None]:
        """Around an optimizer's step on these gradients and variables."""
        what, known = self.request.what, self.plan.variables
        ours = [
            (*known[id(v)][:2], g)
            for g, v in ((g, internals.unwrapped(v)) for g, v in pairs)
            if id(v) in known and g is not None
        ]
        with tf_internals.stop_recording():
            for name, _, gradient in ours if "weight_grad" in what else ():
                self.tap(f"{name}/grad", unscaled(gradient, loss_scale), "weight_grad")
            before = [
                (name, variable, tf.identity(variable)) for name, variable, _ in ours if "update" in what
            ]
        yield
        with tf_internals.stop_recording():
            for name, variable, old in before:
                self.tap(
                    f"{name}/update", variable, "update", transform=functools.partial(tf.subtract, y=old)
                )
            slots = (
                internals.slots(optimizer, [variable for _, variable, _ in ours]) if "slot" in what else []
            )
            for (name, _, _), own in zip(ours, slots, strict=False):
                for slot, variable in own.items():
                    self.tap(f"{name}/slot/{slot}", variable, "slot")

    def tap_states(self, layer: Layer, states: list[Any]) -> None:
        stem, _ = self.plan.layers[id(layer)]
        numbered = len(states) > 2 or hasattr(layer.cell, "cells")
        for name, state in zip(itertools.count() if numbered else "hc", states, strict=False):
            role: TapRole = "state" if name in (0, "h") else "cell_state"
            self.tap(f"{stem}/state/{name}", state, role, dims=("example", "time", "unit"))

    def _check(self, *, final: bool) -> None:
        for fault in self.plan.faults(final=final):
            if not self.request.lenient:
                raise ValueError(fault)
            self._warn(f"In the model {modules.name_of(self.model)!r}: {fault} The rest is recorded.")

    def _before_activation(
        self, name: str, activation: Original, value: Nest, *args: object, **kwargs: object
    ) -> Any:
        tapped = self.tap(name, value, "preactivation", grad=self.request.options.grad)
        return activation(tapped, *args, **kwargs)

    def _at_scores(self, layer: Layer, name: str, method: Original, *args: object, **kwargs: object) -> Any:
        result = method(*args, **kwargs)
        with tf_internals.stop_recording():
            arguments = inspect.signature(method).bind(*args, **kwargs)
            scores = internals.attention_scores(layer, method, arguments, result)
        self.tap(name, scores, "attention")
        return result
