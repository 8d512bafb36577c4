"""`capture.tensors` and `capture.watch_ops`: the tensors of a graph, by TensorFlow's own names for them.

A watched function is traced again with its callees opened up (`inlining`). As that trace ends, each tensor whose name
matches gets an ordinary tap.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import tensorflow as tf

from capture._core.options import Names, Selector, disabled, selectors
from capture._core.spec import CallbackGroup, TapOptions, TapSpec, parse_spec
from capture._core.text import nearest
from capture._hooks import features
from capture._hooks.attributes import unconverted
from capture._hooks.features import Feature
from capture._runtime import active
from capture._runtime.backend import TappedValue
from capture._runtime.expected import ExpectedTaps, Progress
from capture._tf import gradients, internals, pending, queue_ops, values
from capture._tf.computation import Computation
from capture._tf.inlining import Opened, forget_opened, opened_of, opening
from capture._tf.internals import ConcreteFunction, Function, Graph, Operation, Purpose, Tensor
from capture._tf.retracing import Retraces
from capture._tf.tapping import Tapper
from capture._tf.trace import Trace, note, note_seen, trace_of

if TYPE_CHECKING:
    import pandas as pd


_STRINGS = "they are strings, which can't be recorded under XLA. Leave them out with exclude=."


def tensors(target: Any, /, *args: object, **kwargs: object) -> pd.DataFrame:
    """Lists the tensors of a graph by TensorFlow's own names for them, which `capture.watch_ops` takes.

    Args:
        target: A `tf.function`, a concrete function, a module, a loaded SavedModel or one of its signatures,
            a Keras model or a v1 graph.
        *args: The arguments to trace it for. A Keras model that is given `x, y` is traced for its training step.
            For a v1 graph, the tensors and ops that you fetch.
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

    target = _callable_in(target)
    if hasattr(target, "train_step") and len(args) > 1:
        target, args = tf.function(target.train_step), (args,)
    elif (
        callable(target)
        and not isinstance(target, tf.types.experimental.Callable)
        and hasattr(target, "variables")
    ):
        target = tf.function(target.__call__)
    if isinstance(target, tf.types.experimental.PolymorphicFunction):
        # A copy, since TensorFlow would keep this trace, which may lack its taps, for the real calls.
        copy = internals.copy_function(target, _opening(target, None))
        graph, ends = copy.get_concrete_function(*args, **kwargs).graph, None
    elif (function := _function_for_signature(target)) is not None:
        graph = internals.trace_again(target, function, _opening(function, None), Purpose.COMPARISON).graph
        ends = None
    elif isinstance(target, tf.types.experimental.ConcreteFunction):
        graph, ends = target.graph, None
    else:
        graph, ends = _graph(target), tf.nest.flatten(args)
    rows = list(_rows(graph, graph.outputs if ends is None else ends, True, opened_of(graph) or Opened("")))
    return pd.DataFrame(rows, columns=["name", "op", "shape", "dtype", "source", "reaches_output"])


def watch_ops(target: Any, names: Names, prefix: str = "", **tap_options: Unpack[TapOptions]) -> None:
    """Records the tensors of a graph whose names match, until the session ends.

    Args:
        target: A `tf.function`, a loaded SavedModel or one of its signatures, a v1 graph, or a Keras model for its
            own steps.
        names: A glob such as `"*/MatMul:0"`, a compiled regex, or a list of them. `capture.tensors` lists the names.
        prefix: Goes before each tap's name.
        **tap_options: `every`, `keep`, `dims`, `grad`, `callback`, `examples`, `histogram`,
            `allow_nonfinite` and `transform`, as for `capture.tap`.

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
    target = _function_for_signature(target) or _callable_in(target)
    spec = parse_spec("watch_ops", tap_options, "capture.watch_ops")
    if spec.grad and isinstance(target, tf.Graph | tf.compat.v1.Session):
        raise ValueError(
            "capture.watch_ops can't record gradients in a v1 graph, which has no tape. Use capture.tap."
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
    #: In the traces that were made since it began.
    mark: object = field(default_factory=object)
    #: In those that have its function opened up.
    opened: object = field(default_factory=object)

    def matches(self, ops: Sequence[Operation], opened: Opened) -> Iterator[tuple[TapSpec, Tensor]]:
        for tensor in _tensors(ops):
            self.names.append(name := opened.name(tensor))
            if any(selector.matches(name, None) for selector in self.selectors):
                yield self.spec.named(self.prefix + name), tensor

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

    def __init__(self) -> None:
        self.watches: list[_Watch] = []

    def is_lacking(self, function: ConcreteFunction, marks: AbstractSet[object]) -> bool:
        return any(watch.opened not in marks for watch in self.watches)

    def body(self, function: Function) -> Callable[..., Any]:
        return _opening(function, self.watches)

    def failed(self, function: ConcreteFunction, error: Exception) -> None:
        raise error

    def states(
        self, function: ConcreteFunction, computation: Computation
    ) -> list[contextlib.nullcontext[None]]:
        return [contextlib.nullcontext()]


class OpWatches:
    def __init__(self, tapper: Tapper, retraces: Retraces, expected: ExpectedTaps) -> None:
        self._tapper, self._retraces, self._expected = tapper, retraces, expected
        self.marks: set[object] = set()
        self._functions: dict[Any, _FunctionTaps] = {}
        self._models: dict[int, list[_Watch]] = {}
        #: For each v1 graph, its watched ops, each with what records it.
        self._writes: weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]] = weakref.WeakKeyDictionary()
        self._targets: dict[tuple[Any, ...], list[Any]] = {}

    def add(self, target: Any, watch: _Watch) -> None:
        features.need(Feature.TRACED_TAPS)
        is_model = hasattr(target, "train_step")
        if is_model or isinstance(target, tf.types.experimental.PolymorphicFunction):
            self.marks.add(watch.mark)
            self._retraces.marks.add(watch.mark)
            self._expected.reporters.append(watch.reporters)
            if is_model:
                self._models.setdefault(id(target), []).append(watch)
                self._retraces.reconsider()
            else:
                taps = self._functions.setdefault(target, _FunctionTaps())
                taps.watches.append(watch)
                self._retraces.follow(target, taps)
            return
        graph = _graph(target)
        found = list(watch.matches(graph.get_operations(), Opened("")))
        watch.check()
        writes = self._writes.setdefault(graph, [])
        with graph.as_default():
            writes += [(tensor.op, self._tap(spec, tensor).op) for spec, tensor in found]
        self._targets.clear()

    def is_lacking(self, caller: ConcreteFunction, marks: AbstractSet[object]) -> bool:
        """Whether the trace calls a function that has been watched since."""
        return any(
            one.graph in internals.callees(caller.graph)
            for function, taps in self._functions.items()
            if any(watch.mark not in marks for watch in taps.watches)
            for one in internals.traces_of(function)
        )

    @contextlib.contextmanager
    def keras_step(self, model: object, *, trains: bool) -> Iterator[None]:
        """Around the trace of one replica's step. Its tensors are named as if it were a function of its own."""
        watches = self._models.get(id(model))
        if watches is None or tf.executing_eagerly() or internals.is_traced_for(Purpose.COMPARISON):
            yield
            return
        graph, scope = internals.default_graph(), tf.get_current_name_scope()
        opened, start = Opened("", scope and f"{scope}/", watches, root=False), graph.version
        with opening(opened):
            yield
        forget_opened(graph)
        # Other replicas trace into the same graph meanwhile.
        own = [op for op in internals.ops_since(graph, start) if op.name.startswith(opened.strip)]
        self._tap_matches(
            [op for op in own if not op.name.removeprefix(opened.strip).startswith("replica_")], opened
        )
        for watch in watches if trains else ():
            watch.check()

    def finish_trace(self, graph: Graph) -> None:
        """At the end of any function, branch or loop: taps what a watch matches, and writes all its taps."""
        opened = opened_of(graph)
        if opened is not None and opened.owner is not None and not internals.in_loop_condition(graph):
            self._tap_matches(graph.get_operations(), opened)
            for watch in opened.owner if opened.root and graph is internals.outermost(graph) else ():
                note(Trace(marks={watch.opened}))
                watch.check()
        pending.finish(graph)
        queue_ops.keep_order_of_sums(graph)
        note_seen(graph, self._retraces.marks)
        if trace_of(graph) is not None:
            internals.keep_functions()

    def _tap_matches(self, ops: Sequence[Operation], opened: Opened) -> None:
        for watch in opened.owner:
            for spec, tensor in list(watch.matches(ops, opened)):
                if tensor.dtype == tf.string and internals.in_xla():
                    note(Trace(missed={spec.name: _STRINGS}))
                    continue
                # A function's results are identities that wait for all of its effects, so no write can wait for them.
                self._tap(dataclasses.replace(spec, grad=False), internals.before_identities(tensor))
                if spec.grad and tensor.dtype.is_floating:
                    self._expected.expect(spec.gradient().name, Progress.RAN, gradient=True)
                    for gradient, scale in opened.gradients.get(tensor.name, ()):
                        with internals.own_ops():
                            unscaled = gradients.unscaled(gradient, scale)
                        self._tap(spec.gradient(), unscaled)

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
            f"Expected a tf.function or a v1 graph, a Keras model or a loaded SavedModel, not a "
            f"{type(target).__name__}. Wrap a plain function in tf.function."
        )
    return target


def _tensors(ops: Sequence[Operation]) -> Iterator[Tensor]:
    for op in ops:
        if not internals.is_own(op) and not internals.in_v1_control_flow(op):
            yield from filter(values.is_recordable, op.outputs)


def _rows(graph: Graph, ends: list[Tensor], used: bool, opened: Opened) -> Iterator[tuple[object, ...]]:
    needed = _ancestors(ends, stop=[]) if used else set()
    for tensor in _tensors(graph.get_operations()):
        op, shape = tensor.op, None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
        yield (
            opened.name(tensor),
            op.type,
            shape,
            tensor.dtype.name,
            _source(opened.forward.get(op, op)),
            op in needed,
        )
    for op in graph.get_operations():
        for inner in () if internals.is_own(op) else internals.branches(op):
            yield from _rows(inner, inner.outputs, op in needed, opened)
    for inner in (
        opened.compiled if opened is opened_of(graph) and graph is internals.outermost(graph) else ()
    ):
        yield from _rows(inner, inner.outputs, used, opened_of(inner) or opened)


def _opening(function: Function, watches: list[_Watch] | None) -> Callable[..., Any]:
    """What to trace in place of its Python function."""

    @functools.wraps(function.python_function)
    def traced(*args: object, **kwargs: object) -> Any:
        with opening(Opened("", owner=watches)):
            return internals.body_of(function)(*args, **kwargs)

    traced.__name__ = traced.__name__.strip("<>")
    return unconverted(traced)


def _callable_in(target: Any) -> Any:
    """The function of a loaded SavedModel or of a module, if it has one that stands for it."""
    own = (getattr(target, name, None) for name in ("__call__", "serve"))
    return next((one for one in own if isinstance(one, tf.types.experimental.PolymorphicFunction)), target)


def _function_for_signature(target: Any) -> Function | None:
    """For a loaded signature, a `tf.function` that calls it and counts as having traced it, for `retracing`."""
    if not internals.is_loaded(target):
        return None
    notes = internals.notes(target.graph)
    if "function" not in notes:

        def signature(*args: object, **kwargs: object) -> Any:
            return target(*args, **kwargs)

        notes["function"] = tf.function(signature, autograph=False)
        internals.notes(notes["function"])["stateless"] = (
            True  # it reads no state of Python's, so its traces agree
        )
        internals.add_trace(notes["function"], target)
    return notes["function"]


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
