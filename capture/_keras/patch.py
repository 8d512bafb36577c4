"""`capture.patch`: an interceptor that changes values, in one model or function and for one thread.

Here is which values are changed. Eager code needs no more. For compiled functions, the back end makes a patched trace
of each one that the patch reaches, and leaves the function's own trace as it is.
"""

from __future__ import annotations

import contextlib
import fnmatch
import inspect
import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from capture._core.errors import CaptureWarning
from capture._core.nests import Nest, map_leaves, named_leaves
from capture._core.record import TapRole
from capture._core.text import nearest
from capture._hooks.attributes import Hooks
from capture._keras import Layer, Model, interception, internals, structure, tap_layers
from capture._keras.interception import NO_POINTS, UNFUSED, Interceptor, Points
from capture._keras.plan import offers
from capture._keras.tap import tap_names
from capture._runtime import active, backend
from capture._runtime.backend import Function
from capture._runtime.notices import Notices

#: A function of the value, or an array, a tensor or a variable to put in its place.
Change = Callable[[Nest], Nest] | Nest

_CHANGEABLE = {
    "input": "input",
    "output": "output",
    "preactivation": "preactivation",
    "attention": "attention",
    "output_grad": "output/grad",
}


@contextlib.contextmanager
def patch(target: Model | Layer | Function, changes: Mapping[str, Change]) -> Iterator[None]:
    """Replaces values inside a model while the `with` block runs, in eager, graph and XLA code alike.

    Only the target is changed, and only for this thread. Gradients flow through a change. To vary it with no retrace,
    have it read a `tf.Variable`.

    Args:
        target: A Keras model, a `tf.Module` or a `tf.function`.
        changes: For each name, a function of the value, or an array or a variable to use in its place. A name is that
            of a tap, or a layer's path followed by `/output`, `/input`, `/preactivation`, `/attention` or
            `/output/grad`. It may be a glob.

    Returns:
        A context manager. When its block ends, everything is as it was.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.ReLU(name="relu"), keras.layers.Rescaling(10)])
        >>> with capture.patch(model, {"relu/output": lambda h: h * [1, 0]}):
        ...     model.predict(np.ones((1, 2)), verbose=0).tolist()
        [[10.0, 0.0]]
    """
    patching = Patch(target, changes)
    with Hooks() as hooks:
        patching.start(hooks)
        yield
    patching.check_used()


class Patch(Interceptor):
    needs_real_scores = True

    def __init__(self, target: Model | Layer | Function, changes: Mapping[str, Change]) -> None:
        if not isinstance(changes, Mapping) or not all(isinstance(name, str) for name in changes):
            raise TypeError(
                '`changes` must be a dict from names to changes, such as {"dense/output": tf.zeros_like}.'
            )
        self._changes, self.changes = dict(changes), tuple(changes)
        model = structure.model_of(target, "capture.patch")
        self.is_function = model is None and backend.current().is_function(target)
        self.target, self.thread = target if model is None else model, threading.current_thread()
        self._layers = {} if self.is_function else offers(self.target, "capture.patch")
        self._names = _names_of(self._layers)
        self._of_taps = [name for name in self.changes if not any(_reaches(name, own) for own in self._names)]
        for name in self._of_taps:
            of_layer = (
                name.endswith(tuple(f"/{end}" for end in _CHANGEABLE.values())) and not self.is_function
            )
            if of_layer and not any(_reaches(name, tap) for tap in tap_names):
                raise self._unmatched(name, set())
        self._parts = [] if self.is_function else structure.nested_layers(self.target)
        self._points = self._choose_points()
        #: The layers whose calls it changes.
        self.layers = [part for part in self._parts if id(part) in self._points or self._is_wanted_tap(part)]
        #: The outermost layers that have been called with it, by their `id`. They need not be the target's.
        self.callers: dict[int, Layer] = {}
        #: How often it has changed something. The back end tells from this whether a trace has any part in it.
        self.uses = 0
        #: The target has run in a thread that is not patched.
        self.ran_elsewhere = False
        self._ran = False
        self._used: set[str] = set()
        self._seen: set[str] = set()  # the names of the tensors that have come by

    def start(self, hooks: Hooks) -> None:
        what = set[str]().union(*(points.what for points in self._points.values()))
        internals.require(*what, *(["state"] if UNFUSED in what else []))
        interception.hook_modules(hooks, filter(structure.is_module, self._parts))
        backend.current().apply_patch(hooks, self)
        interception.add(hooks, self)
        if (notices := active.get(Notices)) is not None:
            notices.mark_patched(list(self.changes))

    def is_active(self) -> bool:
        self.ran_elsewhere = self.ran_elsewhere or self.thread not in active.threads()
        return backend.current().is_patched(self)

    def begin(self, layer: Layer, x: Nest) -> Points:
        self._ran = self._ran or layer is self.target
        if len(interception.here.layers) == 1 and backend.current().is_tracing():
            self.callers[id(layer)] = layer
        return self._points.get(id(layer), NO_POINTS)

    def visit(self, name: str, value: Nest, role: TapRole) -> Nest:
        """A name that is that of several tensors together gives its change them all."""
        whole = [pattern for pattern in self.changes if _matches(pattern, name)]
        value = self._changed(name, value, whole)

        def change(own: str, leaf: Nest) -> Nest:
            self._seen.add(own)
            return self._changed(own, leaf, [n for n in self.changes if n not in whole and _matches(n, own)])

        is_nested = isinstance(value, Mapping | list | tuple)
        return map_leaves(name, value, change) if is_nested and len(whole) < len(self.changes) else value

    def visit_tap(self, name: str, value: Nest, when: Any) -> Nest:
        return self.visit(name, value, "tap") if self._is_its_tap(name, value) else value

    def follow(self, name: str, value: Nest, *, of_tap: bool, grad: bool) -> Nest:
        def change_gradient(own: str, leaf: Nest) -> Nest:
            patterns = [n for n in self.changes if _matches(n, f"{own}/grad") or _matches(n, f"{name}/grad")]
            if not patterns:
                return leaf
            new = backend.current().on_gradient(
                leaf, lambda g: self._changed(f"{own}/grad", g, patterns), changes=True
            )
            if new is not leaf:
                self._used.update(patterns)
                self.uses += 1
            return new

        wanted = any(n.endswith(("grad", "*")) for n in self.changes) and (
            not of_tap or self._is_its_tap(name, value)
        )
        return map_leaves(name, value, change_gradient) if wanted else value

    def wants_tap(self, name: str) -> bool:
        """Whether it may change the tapped tensor of this name, what that is a part of, or their gradients."""
        stems = itertools.accumulate(name.split("/"), lambda stem, part: f"{stem}/{part}")
        return any(_matches(n, stem + end) for stem in stems for end in ("", "/grad") for n in self.changes)

    def owns_taps(self) -> bool:
        """Whether a tap that runs now is the target's.

        A function's are those that run during its call. A tap in a method of a layer, at any depth, belongs to the
        innermost such layer. One that is in no layer at all, as in a hand-written loss, goes with any model.
        """
        code = getattr(inspect.unwrap(self.target), "__code__", None) if self.is_function else None
        for frame in _frames():
            owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
            if owner is self.target or frame.f_code is code:
                return True
            if not self.is_function and (structure.is_layer(owner) or structure.is_module(owner)):
                return any(owner is part for part in structure.nested_layers(self.target))
        return not self.is_function

    def check_used(self) -> None:
        for name in (name for name in self.changes if name not in self._used):
            if self.ran_elsewhere and not self._ran:
                _warn(
                    f"{name!r} was not changed. A patch holds only for the thread that opens it, so if another thread "
                    "ran the model, open the patch there."
                )
            elif name in self._of_taps or (self._ran and not any(_matches(name, own) for own in self._names)):
                raise self._unmatched(name, self._seen)
            elif self._ran:
                _warn(
                    f"The model ran, and never computed {name!r} by calling its layer, so nothing was changed."
                )
        now = offers(self.target, "capture.patch") if self._layers else {}
        for path in now.keys() - self._layers.keys():
            if any(_matches(name, own) for name in self.changes for own in _names_of({path: now[path]})):
                _warn(
                    f"The layer {path!r} was made inside the block, so it was not changed. Build the model first."
                )
                break

    def _choose_points(self) -> dict[int, Points]:
        cells, points = structure.rnn_cells(self._parts), {}
        paths = {id(layer): path for path, (layer, _) in self._layers.items()}
        for path, (layer, whats) in self._layers.items():
            names = list(self.changes)
            # As for a watch, a name that takes in a recurrent layer leaves out its cell.
            if id(layer) in cells and (rnn := paths.get(id(cells[id(layer)][1]))):
                names = [name for name in names if not _whats_reached([name], rnn)]
            if chosen := _whats_reached(names, path).intersection(whats):
                points[id(layer)] = Points(path, chosen)
        for rnn in (cells[key][1] for key in points.keys() & cells.keys()):
            stem, what = points.get(id(rnn), NO_POINTS)
            points[id(rnn)] = Points(stem, {*what, UNFUSED})
        return points

    def _is_wanted_tap(self, layer: Layer) -> bool:
        return (tap := tap_layers.recognize(layer)) is not None and self.wants_tap(tap[0].name)

    def _is_its_tap(self, name: str, value: Nest) -> bool:
        names = [own for own, _ in named_leaves(name, value)]
        self._seen.update(names)
        return any(map(self.wants_tap, names)) and self.owns_taps()

    def _changed(self, name: str, value: Nest, patterns: list[str]) -> Nest:
        framework = backend.current()
        for pattern in patterns if value is not None else ():
            self._used.add(pattern)
            self.uses += 1
            change = self._changes[pattern]
            is_function = callable(change) and not framework.is_variable(change)
            value = framework.replace(name, value, change if is_function else lambda _, new=change: new)  # type: ignore[misc]
        return value

    def _unmatched(self, name: str, seen: set[str]) -> ValueError:
        known = sorted({*self._names, *seen, *tap_names})
        fix = (
            "capture.layers(model) lists the layers"
            if self._layers
            else "to change a layer's value, give its model"
        )
        return ValueError(
            f"{name!r} matches no value of a layer, and no tap that ran in the target. The nearest names are "
            f"{nearest(name, known)}; {fix}."
        )


def _frames() -> Iterator[FrameType]:
    """Those that are running, innermost first. A replica's thread goes on with its caller's."""
    for thread in active.threads():
        top = (
            sys._getframe()
            if thread is threading.current_thread()
            else sys._current_frames()[thread.ident or 0]
        )
        yield from (frame for frame, _ in traceback.walk_stack(top))


def _names_of(layers: Mapping[str, tuple[Layer, list[str]]]) -> list[str]:
    return [
        f"{path}/{end}"
        for path, (_, whats) in layers.items()
        for what, end in _CHANGEABLE.items()
        if what in whats
    ]


def _whats_reached(patterns: list[str], path: str) -> set[str]:
    return {
        what for what, end in _CHANGEABLE.items() if any(_reaches(one, f"{path}/{end}") for one in patterns)
    }


def _warn(message: str) -> None:
    warnings.warn(message, CaptureWarning, 5)


def _matches(pattern: str, name: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _reaches(pattern: str, name: str) -> bool:
    """Whether it matches the name, or one of the tensors of a value of that name, such as `name/0`."""
    if _matches(pattern, name):
        return True
    end = "/grad" if pattern.endswith("/grad") else ""
    if name.endswith("/grad") != bool(end):
        return False
    parts = pattern.removesuffix(end).split("/")
    # Only what follows "input" or "output" is a key: "*/attention" is no part of every value.
    stems = ("/".join(parts[:n]) for n in range(1, len(parts)) if parts[n - 1] in ("input", "output"))
    return any(_matches(stem + end, name) for stem in stems)
