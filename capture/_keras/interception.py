"""The one place where `watch`, `peek` and `patch` get at the values inside a model.

Each of them is an `Interceptor`. At each call of a layer, and at each tap, the value passes all interceptors that are
active there: first those that change it, and then those that look. Its gradient passes them in the same order. So
what is recorded is always what the model goes on with, whichever of them began first.

Keras's layers share one `__call__`, which is hooked. The values that lie deeper, such as a preactivation, are hooked on
the layer itself, for the length of one call and for its thread alone.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

from capture._core.nests import Nest
from capture._core.record import TapRole
from capture._hooks.attributes import Hooks, Original
from capture._keras import Layer, attention, internals, recurrent, structure, tap_layers
from capture._keras.internals import KerasFlavor
from capture._keras.tap_layers import TapLayers
from capture._runtime import active, backend

#: Stands, among the `what`s of a recurrent layer, for running its cell where it would run a fused kernel.
UNFUSED = "unfused"


class Points(NamedTuple):
    """The values of one layer that an interceptor wants."""

    stem: str  # of their names
    what: AbstractSet[str]


NO_POINTS = Points("", frozenset())


class Interceptor:
    #: The names whose values it changes. With none, it only looks.
    changes: tuple[str, ...] = ()
    #: It needs the attention scores that the layer goes on with, and not an equal tensor beside them.
    needs_real_scores = False

    def is_active(self) -> bool:
        """Whether it has a part in the code that this thread is now running or tracing."""
        return True

    def begin(self, layer: Layer, x: Nest) -> Points:
        """As any layer is called, with its first argument."""
        return NO_POINTS

    def visit(self, name: str, value: Nest, role: TapRole) -> Nest:
        """What to go on with, in place of one of its points."""
        return value

    def visit_tap(self, name: str, value: Nest, when: Any) -> Nest:
        return value

    def follow(self, name: str, value: Nest, *, of_tap: bool, grad: bool) -> Nest:
        """Gets an output or a tap's value again after all visits, to reach its gradient. `grad` is the tap's own."""
        return value

    def end(self, layer: Layer, output: Nest) -> None:
        """As a layer's call returns."""

    def called(self, layer: Layer, args: Nest, kwargs: Nest, output: Nest) -> None:
        """After that, with all its arguments as the caller gave them."""


class _Thread(threading.local):
    def __init__(self) -> None:
        #: The layers whose calls it is in, outermost first. Only calls that an interceptor has seen count.
        self.layers: list[Layer] = []


here = _Thread()
_lock = threading.Lock()
#: In the order of their visits. It is replaced and never changed, so a call needs no lock to read it.
interceptors: tuple[Interceptor, ...] = ()
_modules: set[int] = set()  # the `id` of each that is intercepted


def add(hooks: Hooks, interceptor: Interceptor) -> None:
    """Until `hooks` is restored."""

    def update(*, without: object = None, more: Iterable[Interceptor] = ()) -> None:
        global interceptors
        with _lock:
            kept = (one for one in (*interceptors, *more) if one is not without)
            interceptors = tuple(sorted(kept, key=lambda one: not one.changes))

    for flavor in internals.flavors():
        hook_layers(hooks, flavor)
    hooks.on_restore(functools.partial(update, without=interceptor))
    update(more=[interceptor])


def hook_layers(hooks: Hooks, flavor: KerasFlavor) -> None:
    kind = flavor.api.layers.Layer

    def install(shared: Hooks) -> None:
        shared.wrap(kind, "__call__", _layer_call)
        if not flavor.is_legacy:
            shared.wrap(kind, "stateless_call", _stateless_call)

    hooks.share((__name__, kind), install)


def hook_modules(hooks: Hooks, modules: Iterable[Layer]) -> None:
    """Modules have no `__call__` in common, so that of each one's class is hooked."""

    def install(module: Layer, shared: Hooks) -> None:
        kind: Any = type(module)
        shared.share(
            (__name__, kind),
            lambda of_class: of_class.wrap(kind, "__call__", functools.partial(_module_call, kind)),
        )
        _modules.add(id(module))
        shared.on_restore(lambda: _modules.remove(id(module)))

    for module in filter(callable, modules):
        hooks.share((__name__, id(module)), functools.partial(install, module))


def around_tap(name: str, value: Nest, when: Any, grad: bool, record: Callable[[Nest], Nest]) -> Nest:
    """Passes a tap's value through the interceptors, with the session's `record` as the last to look."""
    present = [one for one in interceptors if one.is_active()] if interceptors else None
    if not present or internals.has_symbolic((value, when)):
        return record(value)
    for one in present:
        value = one.visit_tap(name, value, when)
    value = record(value)
    for one in reversed(present):
        value = one.follow(name, value, of_tap=True, grad=grad)
    return value


def _layer_call(call: Original, layer: Layer, /, *args: Nest, **kwargs: Nest) -> Nest:
    if (tap := tap_layers.recognize(layer)) is None:
        return _intercept(layer, functools.partial(call, layer), *args, **kwargs)
    (spec, when), output, session = tap, call(layer, *args, **kwargs), active.get(TapLayers)
    if internals.has_symbolic(output):
        return output
    value, condition = output if when == "input" else (output, when is None)
    value = around_tap(
        spec.name, value, condition, spec.grad, lambda v: session.record(spec, v, condition) if session else v
    )
    return [value, condition] if when == "input" else value


def _stateless_call(stateless_call: Original, layer: Layer, /, *args: Nest, **kwargs: Nest) -> Nest:
    """It goes straight to `call`, once the variables have their values. Every step on JAX calls its model so."""

    def inner_call(call: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        hooks.restore()
        return _intercept(layer, backend.current().as_users(call), *args, **kwargs)

    with Hooks() as hooks:
        if interceptors:
            hooks.wrap(
                layer, "quantized_call" if layer.quantization_mode else "call", inner_call, this_thread=True
            )
        return stateless_call(layer, *args, **kwargs)


def _module_call(kind: type, call: Original, module: Layer, /, *args: Nest, **kwargs: Nest) -> Nest:
    bound = functools.partial(backend.current().as_users(call), module)
    if id(module) in _modules and type(module) is kind:  # and not a subclass, on its way through `super()`
        return _intercept(module, bound, *args, **kwargs)
    return bound(*args, **kwargs)


def _intercept(layer: Layer, call: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
    present = [one for one in interceptors if one.is_active()] if interceptors else None
    layers = here.layers
    if not present or internals.has_symbolic((args, kwargs)):
        return call(*args, **kwargs)

    def run(x: Nest) -> Nest:
        return call(x, *args[1:], **kwargs) if args else call(**kwargs | dict.fromkeys(list(kwargs)[:1], x))

    layers.append(layer)
    try:
        output = _visit_call(layer, run, args[0] if args else next(iter(kwargs.values()), None), present)
        for one in present:
            one.called(layer, args, kwargs, output)
        return output
    finally:
        layers.pop()


_Wanted = list[tuple[Interceptor, Points]]


def _visit_call(layer: Layer, run: Callable[[Nest], Nest], x: Nest, present: list[Interceptor]) -> Nest:
    wanted: _Wanted = []
    for one in present:
        points = one.begin(layer, x)
        if points.what:
            wanted.append((one, points))
            x = _visit(wanted[-1:], "input", x)
    with Hooks() as hooks:
        later = _hook_inside(hooks, layer, wanted)
        output = _visit(later, "output", run(x))
    for one, (stem, what) in reversed(wanted):
        if "output_grad" in what:
            output = one.follow(f"{stem}/output", output, of_tap=False, grad=True)
    for one in present:
        one.end(layer, output)
    return output


def _visit(wanted: _Wanted, role: TapRole, value: Nest) -> Nest:
    for one, (stem, what) in wanted:
        if role in what or f"{role}_grad" in what:
            value = one.visit(f"{stem}/{role}", value, role)
    return value


def _hook_inside(hooks: Hooks, layer: Layer, wanted: _Wanted) -> _Wanted:
    """Hooks the points that lie inside one call of the layer. Returns those who have yet to visit its output."""
    framework, what = backend.current(), set[str]().union(*(points.what for _, points in wanted))
    if structure.is_a(layer, "TimeDistributed") and not internals.is_legacy(layer):

        def inner_call(call: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
            if here.layers[-1] is not layer:  # it has come through its `__call__`, as when it is built
                return call(*args, **kwargs)
            return _intercept(layer.layer, framework.as_users(call), *args, **kwargs)

        hooks.wrap(layer.layer, "call", inner_call, this_thread=True)  # Keras 3 goes straight there
    if "preactivation" in what:

        def activate(activation: Original, value: Nest, /, *args: Nest, **kwargs: Nest) -> Nest:
            return activation(_visit(wanted, "preactivation", value), *args, **kwargs)

        hooks.wrap(layer, "activation", activate, this_thread=True)
    if "attention" in what:
        real: _Wanted = []
        equal: _Wanted = []
        for one, points in wanted:
            if "attention" in points.what:
                (equal if attention.returns_scores(layer) and not one.needs_real_scores else real).append(
                    (one, points)
                )
        if real:
            attention.at_softmax(hooks, layer, functools.partial(_visit, real, "attention"))
        if equal:
            attention.beside_output(hooks, layer, functools.partial(_visit, equal, "attention"))
    if UNFUSED in what:
        framework.note_rewrite(functools.partial(_rewritten, weakref.ref(layer), what & {UNFUSED, "state"}))
        recurrent.unfuse(hooks, layer)
    if "state" in what:
        visit = functools.partial(_visit_states, layer, wanted)
        recurrent.at_states(hooks, layer, visit, when=lambda: here.layers[-1] is layer)

    changing = [pair for pair in wanted if pair[0].changes]
    if not changing or structure.is_module(layer) or not layer.activity_regularizer:
        return wanted

    def changed_call(call: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        """Keras regularizes an output before `__call__` returns it."""
        return _visit(changing, "output", framework.as_users(call)(*args, **kwargs))

    hooks.wrap(layer, "call", changed_call, this_thread=True)
    return wanted[len(changing) :]


def _visit_states(layer: Layer, wanted: _Wanted, states: list[Nest]) -> None:
    numbered = len(states) > 2 or hasattr(layer.cell, "cells")
    for one, (stem, what) in wanted:
        for name, state in zip(itertools.count() if numbered else "hc", states, strict=False):
            if "state" in what:
                one.visit(f"{stem}/state/{name}", state, "state" if name in (0, "h") else "cell_state")


@contextlib.contextmanager
def _rewritten(reference: weakref.ref[Layer], what: AbstractSet[str]) -> Iterator[None]:
    """Runs a recurrent layer as when its cell or its states are wanted, with nobody to look at them."""

    class Idle(Interceptor):
        def begin(self, layer: Layer, x: Nest) -> Points:
            return Points("", what) if layer is reference() else NO_POINTS

    with Hooks() as hooks:
        add(hooks, Idle())
        yield
