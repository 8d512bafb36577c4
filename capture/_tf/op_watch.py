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
from typing import TYPE_CHECKING, Any, Unpack

import tensorflow as tf

from capture._core.options import Names, disabled
from capture._core.selectors import Selector, nearest, selectors
from capture._core.spec import CallbackGroup, TapOptions, TapSpec, parse_spec
from capture._runtime import active, features
from capture._runtime.expected import ExpectedTaps
from capture._runtime.features import Feature
from capture._tf import internals
from capture._tf.computation import Computation
from capture._tf.device import pending, values
from capture._tf.device.trace import Trace, note, note_seen
from capture._tf.host.retracing import Retraces
from capture._tf.internals import ConcreteFunction, Function, Graph, Operation, Tensor
from capture._tf.tapping import TappedValue, Tapper

if TYPE_CHECKING:
    import pandas as pd


_STRINGS = "they are strings, which can't be recorded under XLA. Leave them out with exclude=."


def tensors(target: Any, /, *args: object, **kwargs: object) -> pd.DataFrame:
    """Lists the tensors of a graph by TensorFlow's own names for them, which `capture.watch_ops` takes.

    Args:
        target: A `tf.function`, a concrete function or a v1 graph.
        *args: The arguments to trace a `tf.function` for. For a v1 graph, the tensors and ops that you fetch.
        **kwargs: Further arguments of a `tf.function`.

    Returns:
        A table of `name`, `op`, `shape`, `dtype`, `source` (the line of your code that made the tensor) and
        `reaches_output`.

    Example:
        >>> f = tf.function(lambda x: tf.add(x, x))
        >>> capture.tensors(f, tf.ones(3))["name"].tolist()
        ['x:0', 'Add:0', 'Identity:0']
    """
    import pandas as pd

    if isinstance(target, tf.types.experimental.PolymorphicFunction):
        # A copy, since TensorFlow would keep this trace, which may lack its taps, for the real calls.
        copy = internals.copy_function(target, target.python_function)
        graph, ends = copy.get_concrete_function(*args, **kwargs).graph, None
    elif isinstance(target, tf.types.experimental.ConcreteFunction):
        graph, ends = target.graph, None
    else:
        graph, ends = _graph(target), tf.nest.flatten(args)
    rows = list(_rows(graph, graph.outputs if ends is None else ends, True))
    return pd.DataFrame(rows, columns=["name", "op", "shape", "dtype", "source", "reaches_output"])


def watch_ops(
    target: Function | Graph, names: Names, prefix: str = "", **tap_options: Unpack[TapOptions]
) -> None:
    """Records the tensors of a graph whose names match, until the session ends.

    Args:
        target: A `tf.function` or a v1 graph.
        names: A glob such as `"*/MatMul:0"`, a compiled regex, or a list of them. `capture.tensors` lists the names.
        prefix: Goes before each tap's name.
        **tap_options: `every`, `keep`, `dims`, `callback`, `examples`, `histogram`, `allow_nonfinite` and
            `transform`, as for `capture.tap`.

    Returns:
        Nothing. The records are in the session's run, each under its tensor's name.

    Example:
        >>> f = tf.function(lambda x: tf.add(x, x) ** 2)
        >>> with capture.session("runs/ops"):
        ...     capture.watch_ops(f, "Add:0")
        ...     _ = f(tf.constant(3))
        >>> int(next(capture.open("runs/ops").records("Add:0")).value)
        6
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
    if (watches := active.get(OpWatches)) is not None:
        watches.add(target, watch)
    elif not disabled():
        raise RuntimeError(
            "capture.watch_ops needs an open session. Call it inside `with capture.session(...):`."
        )


@dataclass
class _Watch:
    selectors: tuple[Selector, ...]
    prefix: str
    spec: TapSpec
    names: list[str] = field(default_factory=list)
    mark: object = field(default_factory=object)

    def matches(self, graph: Graph) -> Iterator[tuple[TapSpec, Any]]:
        for tensor in _tensors(graph):
            self.names.append(tensor.name)
            if any(selector.matches(tensor.name, None) for selector in self.selectors):
                yield self.spec.named(self.prefix + tensor.name), tensor

    def reporters(self, recorded: set[str]) -> Iterator[str]:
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

    def is_lacking(self, function: ConcreteFunction, trace: Trace) -> bool:
        return any(watch.mark not in trace.marks for watch in self.watches)

    def body(self, function: Function) -> Callable[..., Any]:
        @functools.wraps(function.python_function)
        def traced(*args: object, **kwargs: object) -> Any:
            self._tracing[internals.default_graph()] = self.watches
            return function.python_function(*args, **kwargs)

        # Or AutoGraph might take it for a library's and not follow it, or look for the source of a lambda.
        del traced.__module__
        traced.__name__ = traced.__name__.strip("<>")
        return traced

    def states(
        self, function: ConcreteFunction, computation: Computation
    ) -> list[contextlib.nullcontext[None]]:
        return [contextlib.nullcontext()]


class OpWatches:
    def __init__(self, tapper: Tapper, retraces: Retraces, expected: ExpectedTaps) -> None:
        self._tapper, self._retraces, self._expected = tapper, retraces, expected
        self.marks: set[object] = set()
        self._functions: dict[Any, _FunctionTaps] = {}
        self._tracing: weakref.WeakKeyDictionary[Any, list[_Watch]] = weakref.WeakKeyDictionary()
        #: For each v1 graph, its watched ops, each with what records it.
        self._writes: weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]] = weakref.WeakKeyDictionary()
        self._targets: dict[tuple[Any, ...], list[Any]] = {}

    def add(self, target: Any, watch: _Watch) -> None:
        features.need(Feature.TRACED_TAPS)
        if isinstance(target, tf.types.experimental.PolymorphicFunction):
            taps = self._functions.setdefault(target, _FunctionTaps(self._tracing))
            taps.watches.append(watch)
            self.marks.add(watch.mark)
            self._retraces.marks.add(watch.mark)
            self._expected.reporters.append(watch.reporters)
            self._retraces.follow(target, taps)
            return
        graph = _graph(target)
        found = list(watch.matches(graph))
        watch.check()
        writes = self._writes.setdefault(graph, [])
        with graph.as_default():
            writes += [(tensor.op, self._tap(spec, tensor).op) for spec, tensor in found]
        self._targets.clear()

    def finish_trace(self, graph: Graph) -> None:
        """At the end of any function, branch or loop: taps what a watch matches, and writes all its taps."""
        root = internals.outermost(graph)
        for watch in () if internals.in_loop_condition(graph) else self._tracing.get(root, ()):
            for spec, tensor in list(watch.matches(graph)):
                if tensor.dtype == tf.string and internals.in_xla():
                    note(Trace(missed={spec.name: _STRINGS}))
                else:
                    self._tap(spec, _before_identities(tensor))
            if graph is root:
                note(Trace(marks={watch.mark}))
                watch.check()
        pending.flush(graph)
        note_seen(graph)

    def targets(self, graph: Graph, fetches: list[Any], feeds: list[Any]) -> list[Any]:
        """The writes of the watched ops that a v1 Session is about to run anyway."""
        if graph not in self._writes:
            return []
        key = (graph, tuple(map(id, fetches)), tuple(map(id, feeds)))
        if key not in self._targets:
            running = _ancestors(fetches, stop=feeds)
            self._targets[key] = [write for op, write in self._writes[graph] if op in running]
        return self._targets[key]

    def _tap(self, spec: TapSpec, tensor: Tensor) -> Tensor:
        group = spec.callback and CallbackGroup(spec.name, spec.callback, lambda found: found.get(spec.name))
        return self._tapper.tap([TappedValue(spec, tensor)], True, group)[0]


def _graph(target: Any) -> Any:
    if isinstance(target, tf.compat.v1.Session):
        return target.graph
    if not isinstance(target, tf.Graph):
        raise TypeError(
            f"Expected a tf.function or a v1 graph, not a {type(target).__name__}. "
            "Wrap a plain function in tf.function."
        )
    return target


def _before_identities(tensor: Tensor) -> Any:
    """A function's results are identities that wait for all of its effects, so no write can wait for them."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _tensors(graph: Graph) -> Iterator[Any]:
    for op in graph.get_operations():
        if not internals.is_own(op) and not internals.in_v1_control_flow(op):
            yield from filter(values.is_recordable, op.outputs)


def _rows(graph: Graph, ends: list[Any], used: bool) -> Iterator[tuple[Any, ...]]:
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


def _source(op: Operation) -> str | None:
    """The innermost line outside TensorFlow, Keras and `capture` among those that made the op."""
    packages = (sys.modules.get(name) for name in ("tensorflow", "keras", "tf_keras", "capture"))
    libraries = ("<", *(f"{Path(package.__file__ or '<').parent}{os.sep}" for package in packages if package))
    for frame in reversed(list(op.traceback or ())):
        if not frame.filename.startswith(libraries):
            return f"{frame.filename}:{frame.lineno}"
    return None
