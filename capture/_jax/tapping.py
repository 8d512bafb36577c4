"""What a tap does in an open session: it leaves a `Site` in the trace, which runs at once outside `jit`."""

from __future__ import annotations

import functools
import threading
import traceback
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from capture._core.spec import CallbackGroup, CaptureMode, TapSpec
from capture._hooks.attributes import Original
from capture._jax import internals, primitives, retracing, values
from capture._jax.internals import Array
from capture._jax.primitives import Site
from capture._keras import internals as keras_internals
from capture._runtime import Runtime
from capture._runtime.backend import TappedValue
from capture._runtime.expected import Progress
from capture._runtime.writes import Entry, EntryType, GradientLink, ValueKind


class _Thread(threading.local):
    def __init__(self) -> None:
        #: The names of the weights that have been tapped in this Keras step, or else in this call of a model.
        self.weights: set[str] = set()
        self.in_keras_step = False


class Tapper:
    def __init__(self, runtime: Runtime, differentiated: Callable[[Array], Array]) -> None:
        self._differentiated = differentiated
        self._options, self._sampler, self._expected = runtime.options, runtime.sampler, runtime.expected
        #: Another process may be the one that writes a tap's records.
        self._expects = runtime.worker == 0 or internals.processes()[1] == 1
        self.has_gradient_taps = False
        self.here = _Thread()

    def tap(
        self, leaves: Sequence[TappedValue], when: bool | Array, callback_group: CallbackGroup | None
    ) -> list[Array]:
        """Records the leaves, and returns what is to be used in place of each."""
        results = [leaf.value for leaf in leaves]
        if is_idle():
            return results
        entries: list[Entry] = []
        operands = [] if isinstance(when, bool) else [when]
        for index, leaf in enumerate(leaves):
            spec, form, value = leaf.spec, leaf.spec.form(self._options), values.as_tensor(leaf.value)
            kept = not leaf.gradient_only and self._wanted(spec, leaf.optional)
            # A loss need not use all the outputs of a watched layer.
            one_of_several = leaf.optional and len(leaves) > 1
            followed = spec.grad and values.has_gradient(value)
            followed = followed and self._wanted(spec.gradient(), one_of_several, gradient=True)
            if when is False:
                entries += [Entry(spec, form, EntryType.UNWANTED)] * (kept or followed)
                continue
            link = GradientLink(spec.name) if followed else None
            if kept:
                own = value if leaf.transform is None else leaf.transform(value)
                operands.append(values.recorded(spec, form, own))
                entries.append(_entry(spec, form, EntryType.VALUE, operands, link))
            elif followed:
                entries.append(Entry(spec, form, EntryType.UNKEPT, link))
            if link is not None:
                results[index] = values.carry_over(leaf.value, self._follow(value, spec, form, link, when))
        if entries:
            site = Site(tuple(entries), None if isinstance(when, bool) else 0, callback_group)
            primitives.tap(site, *operands)
        return results

    def once_a_step(self, names: frozenset[str], tap: Callable[[AbstractSet[str]], None]) -> None:
        if (missing := names - self.here.weights) and not is_idle():
            self.here.weights |= missing
            tap(missing)

    def _follow(
        self, value: Array, spec: TapSpec, form: CaptureMode, link: GradientLink, when: bool | Array
    ) -> Array:
        own, self.has_gradient_taps = spec.gradient(), True

        def record(gradient: Array, *condition: Array) -> Array:
            operands = [*condition, values.recorded(own, form, gradient)]
            entry = _entry(own, form, EntryType.GRADIENT, operands, link)
            primitives.tap(Site((entry,), 0 if condition else None), *operands)
            return gradient

        return primitives.on_gradient(self._differentiated(value), record, *([] if when is True else [when]))

    def _wanted(self, spec: TapSpec, optional: bool, *, gradient: bool = False) -> bool:
        self._expected.offer(spec.name)
        wanted = self._sampler.wants(spec.name)
        if wanted and not optional and self._expects:
            self._expected.expect(spec.name, Progress.TRACED, gradient=gradient)
        return wanted


def tap_hidden(specs: Sequence[TapSpec], arrays: Sequence[Array], role: EntryType = EntryType.VALUE) -> None:
    """Writes what is no record of the user's."""
    entries = (_entry(spec, CaptureMode(), role, arrays[: place + 1]) for place, spec in enumerate(specs))
    primitives.tap(Site(tuple(entries), averaged=True), *arrays)


def signal(role: EntryType, value: Array) -> None:
    """Tells the host a scalar about a loss scaler."""
    if not is_idle():
        tap_hidden([TapSpec(role.name)], [jnp.asarray(internals.primal(value), jnp.float32)], role)


def _entry(
    spec: TapSpec,
    form: CaptureMode,
    role: EntryType,
    operands: Sequence[Array],
    link: GradientLink | None = None,
) -> Entry:
    """For the last of the operands. It outlives the trace, so it drops a `transform`, which may hold tracers."""
    spec = replace(spec, transform=_applied) if spec.transform else spec
    return Entry(spec, form, role, link, ValueKind.DENSE, operands[-1].dtype.name, (len(operands) - 1,))


def _applied(value: Array) -> Array:
    """Stands for a `transform` that has been applied."""
    return value


def apart_when_idle(trace: Any) -> Original:
    """In place of `internals.BODY_TRACING`. A trace that idle code leaves without its taps is cached apart."""

    @functools.wraps(trace)
    def apart(*args: object, **kwargs: object) -> Any:
        with retracing.UNRECORDED(is_idle()):
            return trace(*args, **kwargs)

    vars(apart)["evict_weakref"] = trace.evict_weakref  # for a compiled function's `clear_cache`
    return apart


def is_idle() -> bool:
    """Whether nothing is to be recorded of this code, as when Keras runs it only for a shape.

    A function whose trace JAX caches gets its taps all the same, since a real step may use that trace later.
    """
    if retracing.UNRECORDED.value:
        return True
    for frame, _ in traceback.walk_stack(None):
        module = str(frame.f_globals.get("__name__"))
        if (module, frame.f_code.co_name) in internals.CACHING_FRAMES:
            return False
        if (test := keras_internals.idle_test(module, frame.f_code)) is not None and test(frame):
            return True
    return False
