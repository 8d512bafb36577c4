"""Lists the tensors of a graph by TensorFlow's own names for them, and records those that match."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture import _active
from capture._core.options import disabled
from capture._core.selectors import Selector, nearest, selectors
from capture._core.spec import Spec, parse_spec
from capture._keras.tap import tap_spec
from capture._tf import internals
from capture._tf.computation import Computation
from capture._tf.device import values
from capture._tf.device.trace import Trace, note

if TYPE_CHECKING:
    import pandas as pd

    from capture._recording import Recording


_STRINGS = "they are strings, which can't be recorded under XLA. Leave them out with exclude=."


def tensors(target: Any, /, *args: Any, **kwargs: Any) -> pd.DataFrame:
    """A table of the tensors in a `tf.function`, traced for these arguments, or in a v1 graph.

    Its columns are `name`, `op`, `shape`, `dtype`, `source` (the line of your code that made it) and
    `reaches_output`. A v1 graph has no outputs of its own: give the tensors and ops that you fetch as `args`.
    """
    import pandas as pd

    if isinstance(target, tf.types.experimental.PolymorphicFunction):
        # A copy, since TensorFlow would keep this trace, which may lack its taps, for the real calls.
        graph, ends = (
            internals.copy_function(target, target.python_function)
            .get_concrete_function(*args, **kwargs)
            .graph,
            None,
        )
    elif isinstance(target, tf.types.experimental.ConcreteFunction):
        graph, ends = target.graph, None
    else:
        graph, ends = _graph(target), tf.nest.flatten(args)
    rows = list(_rows(graph, graph.outputs if ends is None else ends, True))
    return pd.DataFrame(rows, columns=["name", "op", "shape", "dtype", "source", "reaches_output"])


def watch_ops(target: Any, names: Any, prefix: str = "", **tap_options: Any) -> None:
    """Records the tensors of a `tf.function` or v1 graph whose names match, until the session ends.

    `names` is a glob such as `"*/MatMul:0"`, a compiled regex, or a list of them. `capture.tensors` lists the
    names. Each tap has its tensor's name, after `prefix`.
    """
    spec = parse_spec("watch_ops", tap_options, "capture.watch_ops")
    if spec.grad:
        raise ValueError(
            "capture.watch_ops can't record gradients, since it leaves the graph as it is. Use capture.tap."
        )
    chosen = selectors("names", names)
    if not chosen:
        raise ValueError('`names` is empty. Give at least one glob or regex, such as "*".')
    if not isinstance(prefix, str):
        raise TypeError(f"`prefix` must be a string, not {prefix!r}.")
    watch = _Watch(chosen, prefix, dataclasses.replace(spec, watch=(id(target), id(spec.callback))))
    if _active.recording is not None:
        _active.recording.op_watches.add(target, watch)
    elif not disabled():
        raise RuntimeError(
            "capture.watch_ops needs an open session. Call it inside `with capture.session(...):`."
        )


@dataclass
class _Watch:
    selectors: tuple[Selector, ...]
    prefix: str
    spec: Spec
    names: list[str] = field(default_factory=list)
    mark: object = field(default_factory=object)

    def matches(self, graph: Any) -> Iterator[tuple[Spec, Any]]:
        for tensor in _tensors(graph):
            self.names.append(tensor.name)
            if any(selector.matches(tensor.name, None) for selector in self.selectors):
                yield self.spec.named(self.prefix + tensor.name), tensor

    def complaints(self, recorded: set[str]) -> Iterator[str]:
        if not self.names:
            yield (
                f"capture.watch_ops({self.selectors[0].text!r}) gave no record, because its function was not called "
                "afterwards. For a method, watch `instance.method`, not the class's."
            )

    def check(self) -> None:
        for selector in self.selectors:
            if not any(selector.matches(name, None) for name in self.names):
                raise ValueError(
                    f"{selector.text!r} matches no tensor. The nearest names are {nearest(selector.text, self.names)}; "
                    "capture.tensors lists them all."
                )


class _FunctionTaps:
    """The `TapSource` of one watched `tf.function`."""

    always = False

    def __init__(self, tracing: weakref.WeakKeyDictionary[Any, list[_Watch]]) -> None:
        self.watches: list[_Watch] = []
        self._tracing = tracing

    def is_lacking(self, function: Any, trace: Trace) -> bool:
        return any(watch.mark not in trace.marks for watch in self.watches)

    def body(self, function: Any) -> Callable[..., Any]:
        @functools.wraps(function.python_function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            self._tracing[internals.default_graph()] = self.watches
            return function.python_function(*args, **kwargs)

        # Or AutoGraph might take it for a library's and not follow it, or look for the source of a lambda.
        del traced.__module__
        traced.__name__ = traced.__name__.strip("<>")
        return traced

    def states(self, function: Any, computation: Computation) -> list[contextlib.nullcontext[None]]:
        return [contextlib.nullcontext()]


class OpWatches:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.marks: set[object] = set()
        self._functions: dict[Any, _FunctionTaps] = {}
        self._tracing: weakref.WeakKeyDictionary[Any, list[_Watch]] = weakref.WeakKeyDictionary()
        #: For each v1 graph, its watched ops, each with what records it.
        self._writes: weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]] = weakref.WeakKeyDictionary()
        self._targets: dict[tuple[Any, ...], list[Any]] = {}

    def add(self, target: Any, watch: _Watch) -> None:
        if isinstance(target, tf.types.experimental.PolymorphicFunction):
            taps = self._functions.setdefault(target, _FunctionTaps(self._tracing))
            taps.watches.append(watch)
            self.marks.add(watch.mark)
            self._recording.marks.add(watch.mark)
            self._recording.expected.complaints.append(watch.complaints)
            self._recording.retraces.follow(target, taps)
            return
        graph = _graph(target)
        found = list(watch.matches(graph))
        watch.check()
        writes = self._writes.setdefault(graph, [])
        with graph.as_default():
            writes += [(tensor.op, tap_spec(spec, tensor).op) for spec, tensor in found]
        self._targets.clear()

    def finish_trace(self, graph: Any) -> None:
        """Taps what matches in a watched function, or in one of its branches or loops."""
        root = internals.outermost(graph)
        for watch in () if internals.in_loop_condition(graph) else self._tracing.get(root, ()):
            for spec, tensor in list(watch.matches(graph)):
                if tensor.dtype == tf.string and internals.in_xla():
                    note(Trace(missed={spec.name: _STRINGS}))
                else:
                    tap_spec(spec, _before_identities(tensor))
            if graph is root:
                note(Trace(marks={watch.mark}))
                watch.check()

    def targets(self, graph: Any, fetches: list[Any], feeds: list[Any]) -> list[Any]:
        """The writes of the watched ops that a v1 Session is about to run anyway."""
        if graph not in self._writes:
            return []
        key = (graph, tuple(map(id, fetches)), tuple(map(id, feeds)))
        if key not in self._targets:
            running = _ancestors(fetches, stop=feeds)
            self._targets[key] = [write for op, write in self._writes[graph] if op in running]
        return self._targets[key]


def _graph(target: Any) -> Any:
    if isinstance(target, tf.compat.v1.Session):
        return target.graph
    if not isinstance(target, tf.Graph):
        raise TypeError(
            f"Expected a tf.function or a v1 graph, not a {type(target).__name__}. "
            "Wrap a plain function in tf.function."
        )
    return target


def _before_identities(tensor: Any) -> Any:
    """A function's results are identities that wait for all of its effects, so no write can wait for them."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _tensors(graph: Any) -> Iterator[Any]:
    for op in graph.get_operations():
        if not internals.is_own(op) and not internals.in_v1_control_flow(op):
            yield from filter(values.is_recordable, op.outputs)


def _rows(graph: Any, ends: list[Any], used: bool) -> Iterator[tuple[Any, ...]]:
    needed = _ancestors(ends, stop=[]) if used else set()
    for tensor in _tensors(graph):
        shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
        yield tensor.name, tensor.op.type, shape, tensor.dtype.name, _source(tensor.op), tensor.op in needed
    for op in graph.get_operations():
        for inner in () if internals.is_own(op) else internals.branches(op):
            yield from _rows(inner, inner.outputs, op in needed)


def _ancestors(ends: list[Any], stop: list[Any]) -> set[Any]:
    """The ops that `ends` are computed from, looking no further than the tensors in `stop`."""
    fed = {id(tensor) for tensor in stop}
    found: set[Any] = set()
    waiting = list(ends)
    while waiting:
        end = waiting.pop()
        op = end if isinstance(end, tf.Operation) else end.op
        if id(end) in fed:
            found.update([op] if op.type == "Placeholder" else [])
        elif op not in found:
            found.add(op)
            waiting += [*op.inputs, *op.control_inputs]
    return found


def _source(op: Any) -> str | None:
    """The innermost line outside TensorFlow, Keras and `capture` among those that made the op."""
    packages = (sys.modules.get(name) for name in ("tensorflow", "keras", "tf_keras", "capture"))
    libraries = ("<", *(f"{Path(package.__file__ or '<').parent}{os.sep}" for package in packages if package))
    for frame in reversed(list(op.traceback or ())):
        if not frame.filename.startswith(libraries):
            return f"{frame.filename}:{frame.lineno}"
    return None
