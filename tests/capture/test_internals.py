"""One test for each use of TensorFlow's private parts, to say which a new release has changed."""

import ast
import contextlib
import inspect
from pathlib import Path

import pytest
import tensorflow as tf
from private import (
    FrameClassifier,
    Hooks,
    TraceContext,
    cluster_coordinator,
    hook_calls,
    hook_dispatch,
    hook_tapes,
    hook_trace_ends,
    hook_trace_keys,
    hook_v1_runs,
    hook_xla_contexts,
)
from private import tf_internals as internals

import capture

ONE = tf.TensorSpec([])


@pytest.fixture
def hooks():
    with Hooks() as hooks:
        yield hooks


@pytest.fixture
def frames():
    return FrameClassifier(lambda module, code: None)


def test_only_a_few_modules_import_private_parts():
    root, importers = Path(capture.__file__).parents[1], set()
    for file in (
        file for name in ("capture", "strategies", "analysis") for file in (root / name).rglob("*.py")
    ):
        text = file.read_text()
        modules = [
            node.module or "" for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)
        ]
        if (
            any(module.startswith(("tensorflow.", "keras.", "tf_keras.")) for module in modules)
            or ".src." in text
        ):
            importers.add(file.relative_to(root).as_posix())
    assert importers == {
        f"capture/{name}.py" for name in ("_tf/internals", "_tf/hooks", "_tf/frames", "_keras/internals")
    }


def test_tensorflows_passes_are_told_apart(frames, tmp_path):
    seen = []

    def look(x):
        seen.append(frames.current())
        return x * 2

    x = tf.ones([2])
    tf.data.Dataset.range(1).map(look)
    tf.vectorized_map(look, x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.recompute_grad(look)(x)
    tape.gradient(y, x)
    module = tf.Module()
    module.f = tf.function(look, input_signature=[ONE])
    tf.saved_model.save(module, str(tmp_path))
    assert seen[:5] == [
        TraceContext.DATASET,
        TraceContext.VECTORIZED,
        TraceContext.REAL,
        TraceContext.RECOMPUTED,
        TraceContext.IDLE,
    ]


def test_what_is_known_of_a_graph(hooks):
    ended, seen = [], []
    hook_trace_ends(hooks, ended.append)

    def body(i):
        graph = internals.default_graph()
        loops = [internals.is_loop_body(one) for one in internals.enclosing(graph)]
        seen.append(
            (loops, internals.in_xla(), internals.runs_in_order(graph), internals.will_announce_end(graph))
        )
        return [i + 1]

    function = tf.function(
        lambda: tf.while_loop(lambda i: i < 2, body, [0]), jit_compile=True, autograph=False
    )
    graph = function.get_concrete_function().graph
    assert seen == [([True, False], True, True, True)]
    assert ended[-1] is graph
    (loop,) = (op for op in graph.get_operations() if internals.branches(op))
    assert "AddV2" in {op.type for op in internals.branches(loop)[0].get_operations()}
    outer = tf.function(lambda: function(), autograph=False).get_concrete_function().graph
    assert graph in internals.callees(outer)
    assert outer not in internals.callees(graph)


def test_calls_and_trace_keys_are_hooked(hooks):
    calls, kind, traces = [], [TraceContext.REAL], []
    hook_calls(hooks, lambda run, *call: calls.append(call) or run(*call))
    hook_trace_keys(hooks, lambda: kind[0], lambda graph: False)
    w = tf.Variable(1.0)
    function = tf.function(lambda x: traces.append(kind[0]) or x + w, autograph=False)
    for kind[0] in (TraceContext.REAL, TraceContext.IDLE, TraceContext.REAL):
        assert function(tf.constant(1.0)) == 2
    assert traces == [TraceContext.REAL, TraceContext.IDLE]
    assert [captures[0] is w.handle for _, _, captures in calls] == [True] * 3


@pytest.mark.parametrize("way", ["lowered", "whole", "xla"])
def test_effects_run_only_if_asked(way):
    handle = internals.new_handle(tf.float32, [])
    internals.assign(handle, 0.0)

    @tf.function(jit_compile=way == "xla", autograph=False, input_signature=[tf.TensorSpec([None])])
    def function(gate):
        def add():
            internals.assign_add(internals.reachable(handle), 1.0)

        if way == "xla":
            internals.compile_unless_empty(gate, add)
        else:
            internals.run_if(tf.size(gate) > 0, add, lambda: None, lower=way == "lowered")

    for length in (1, 0, 1):
        function(tf.zeros(length))
    assert internals.as_array(internals.read(handle, tf.float32)) == 2


def test_xla_ops():
    add = tf.function(lambda a, b: [a + b]).get_concrete_function(ONE, ONE)

    @tf.function(jit_compile=True)
    def function(x):
        padded = internals.with_padding(tf.boolean_mask(x, x > 1))
        total = internals.variadic_reduce([x], [tf.constant(0.0)], [0], add)
        return internals.dynamic_update_slice(tf.zeros(5), padded, [1]), tf.size(padded), total

    written, size, total = function(tf.constant([2.0, 1.0, 3.0]))
    assert (written.numpy()[:3].tolist(), size, total) == ([0, 2, 3], 3, [6])


def test_a_compiled_function_is_told_from_its_caller(hooks):
    seen = []

    def around(run, function, *arguments):
        with internals.outside_callees_xla_context():
            seen.append((internals.in_xla(), internals.differentiated_graph()))
        return run(function, *arguments)

    def body(x):
        seen.append(internals.is_outermost_compiled(internals.default_graph()))
        return x * 2

    inner = tf.function(body, jit_compile=True, autograph=False)
    middle = tf.function(lambda x: inner(body(x)), jit_compile=True, autograph=False)
    outer = tf.function(lambda x: middle(x), autograph=False)
    hook_xla_contexts(hooks)
    hook_calls(hooks, around)
    traced = outer.get_concrete_function(ONE)
    assert seen == [True, False, (True, None), (False, None)]
    tf.function(lambda x: tf.gradients(traced(x), x), autograph=False).get_concrete_function(ONE)
    assert traced.graph in [graph for _, graph in seen[4:]]


def test_tapes_are_hooked(hooks):
    started = []
    hook_tapes(hooks, started.append)
    with tf.GradientTape() as tape:
        assert started == [tape]


def test_v1_runs_are_hooked(hooks):
    sessions = []
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        count = tf.Variable(0)
        extra, fetch = count.assign_add(1).op, tf.constant(1)
        session.run(count.initializer)
        hook_v1_runs(hooks, lambda its, run: sessions.append(its) or run(), lambda *_: [extra])
        session.run(fetch)
        session.make_callable(fetch)()
        hooks.restore()
        assert (sessions, session.run(count)) == ([session] * 2, 1)


def test_dispatch_has_the_methods_that_are_hooked(hooks):
    """`test_parameter_server.py` runs them."""
    hook_dispatch(hooks, lambda join: None, lambda *_: contextlib.nullcontext())
    assert list(inspect.signature(cluster_coordinator.Closure.execute_on).parameters) == [
        "self",
        "worker",
    ]


def test_op_callbacks_can_be_kept_out():
    tf.debugging.enable_check_numerics()
    try:
        with internals.without_op_callbacks():
            assert tf.math.is_inf(tf.math.log(0.0))
        with pytest.raises(tf.errors.InvalidArgumentError, match="Inf"):
            tf.math.log(0.0)
    finally:
        tf.debugging.disable_check_numerics()
