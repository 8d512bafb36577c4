"""A function that was traced before a session, or in an earlier one, records as the open session asks."""

import contextlib
import gc
import importlib
import threading

import numpy as np
import pytest
import tensorflow as tf
from small_models import ONE, ZERO, scale
from stored import assert_close, records, values

import capture

X = tf.constant([1.0, 2.0, 6.0])


def doubling(x):
    return capture.tap("t", {"x": x, "y": 2 * x})["y"]


def in_a_loop(function):
    return lambda x: tf.while_loop(lambda n, x: n < 1, lambda n, x: (n + 1, function(x)), (0, x))[1]


def called_already(function):
    function(X)
    return function


def nested(outer, inner):
    function = called_already(tf.function(doubling, jit_compile=inner))
    return tf.function(in_a_loop(function), jit_compile=outer)


FUNCTIONS = {
    "graph": lambda: tf.function(doubling),
    "xla": lambda: tf.function(doubling, jit_compile=True),
    "concrete": lambda: tf.function(doubling).get_concrete_function(tf.TensorSpec([None])),
    "nested": lambda: nested(False, False),
    "xla in graph": lambda: nested(False, True),
    "graph in xla": lambda: nested(True, False),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_each_session_gets_what_it_asks_for(tmp_path, kind):
    function = called_already(FUNCTIONS[kind]())
    gc.collect()
    asks = {
        "stats": {"keep": "stats", "histogram": True},
        "few": {"examples": 1, "exclude": "t/x"},
        "all": {},
    }
    for name, options in asks.items():
        with capture.session(tmp_path / name, on_error="raise", **options):
            assert_close([function(X)], [2 * X])
        assert_close([function(X)], [2 * X])
    (summary,) = records(tmp_path / "stats", "t/x")
    counts = capture.open(tmp_path / "stats").histogram("t/x")["count"]
    assert (summary.value, summary.stats["mean"], counts.sum()) == (None, 3, 3)
    assert capture.open(tmp_path / "few").taps == ["t/y"]
    assert_close(values(tmp_path / "few", "t/y"), [[2]])
    assert_close(values(tmp_path / "all", "t/x") + values(tmp_path / "all", "t/y"), [X, 2 * X])


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_the_options_of_the_session_that_traced_it_do_not_last(tmp_path, kind):
    with capture.session(tmp_path / "first", keep="fingerprint", examples=1, exclude="t/y"):
        function = called_already(FUNCTIONS[kind]())
    with capture.session(tmp_path / "second", on_error="raise"):
        function(X)
    assert_close(values(tmp_path / "second", "t/x") + values(tmp_path / "second", "t/y"), [X, 2 * X])


def test_a_caller_that_was_traced_between_two_sessions(tmp_path):
    inner = tf.function(doubling)
    with capture.session(tmp_path / "first"):
        inner(X)
    outer = called_already(tf.function(lambda x: inner(x + 1)))
    with capture.session(tmp_path / "second", on_error="raise"):
        inner(X), outer(X)
    assert_close(values(tmp_path / "second", "t/x"), [X, X + 1])


@pytest.mark.parametrize("jit", [False, True])
def test_gradients_with_the_tape_outside_and_inside(tmp_path, jit):
    w = tf.Variable(3.0)
    forward = tf.function(lambda: tf.nn.silu(capture.tap("h", 2 * w, grad=True)), jit_compile=jit)

    def step():
        with tf.GradientTape() as tape:
            y = forward()
        return tape.gradient(y, w)

    for name, function in (("outside", step), ("inside", tf.function(step))):
        plain = function()
        for session in "ab":
            with capture.session(tmp_path / name / session, on_error="raise"):
                assert_close([function()], [plain])
            assert_close(values(tmp_path / name / session, "h/grad"), [plain / 2])


def test_replicas(path, mirrored):
    with mirrored.scope():
        w = tf.Variable(2.0)

    def replica():
        context = tf.distribute.get_replica_context()
        own = capture.tap("own", w + tf.cast(context.replica_id_in_sync_group, tf.float32))
        return context.all_reduce("SUM", own)

    step = tf.function(lambda: mirrored.experimental_local_results(mirrored.run(replica)))
    step()
    with capture.session(path, on_error="raise"):
        assert step() == (5, 5)
    assert sorted((r.replica, r.value) for r in records(path, "own")) == [(0, 2), (1, 3)]


def test_tap_layers_of_a_model_that_a_function_calls(path, keras):
    inputs = keras.Input((1,))
    model = keras.Model(inputs, capture.tap("h", keras.layers.Rescaling(3.0)(inputs)))
    function = tf.function(lambda x: model(x))
    function(ONE)
    with capture.session(path, on_error="raise"):
        function(ONE)
    assert values(path, "h") == [3]


def test_a_watch_that_has_ended_leaves_the_functions_own_taps(tmp_path):
    model = scale(importlib.import_module("keras"), 2.0)
    bare, tapped = tf.function(lambda: model(ONE)), tf.function(lambda: capture.tap("own", model(ONE)))
    with capture.session(tmp_path / "watched"):
        capture.watch(model)
        bare(), tapped()
    with capture.session(tmp_path / "later"):
        bare(), tapped()
    assert capture.open(tmp_path / "later").taps == ["own"]


def test_watch_ops_reaches_a_function_through_an_earlier_caller(path):
    inner = tf.function(lambda x: tf.square(x))
    outer = called_already(tf.function(lambda x: inner(x + 1)))
    with capture.session(path):
        capture.watch_ops(inner, "Square:0")
        outer(X)
    assert_close(values(path, "Square:0"), [(X + 1) ** 2])


def test_a_function_in_a_new_dataset(path):
    concrete = tf.function(lambda x: capture.tap("x", x)).get_concrete_function(tf.TensorSpec([], tf.int64))
    with capture.session(path, on_error="raise"):
        list(tf.data.Dataset.range(3).map(lambda x: concrete(x)))
    assert values(path, "x") == [0, 1, 2]


def test_threads_share_one_second_trace(path):
    traces = []
    function = called_already(tf.function(lambda x: traces.append(None) or doubling(x), autograph=False))
    with capture.session(path, on_error="raise"):
        threads = [threading.Thread(target=function, args=(X,)) for _ in range(4)]
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
    assert (len(traces), len(values(path, "t/x"))) == (2, 4)


@pytest.mark.parametrize("nest", [False, True])
def test_training_wins_and_each_due_record_is_counted(path, nest):
    rate = [2.0]
    function = called_already(tf.function(lambda x: capture.tap("y", rate[0] * x)))
    rate[0] = 3.0
    caller = tf.function(lambda x: function(x), jit_compile=True) if nest else function
    with (
        pytest.warns(capture.CaptureWarning, match="Python state"),
        capture.session(path, every=2) as session,
    ):
        for _ in range(5):
            with capture.step():
                assert_close([caller(X)], [2 * X])
    assert session.dropped == {"y": 3}


def test_values_that_an_earlier_trace_can_only_summarize_are_counted(tmp_path):
    rate = [2.0]
    function = tf.function(lambda x: capture.tap("y", rate[0] * x))
    with capture.session(tmp_path / "stats", keep="stats"):
        function(X)
    rate[0] = 3.0
    with (
        pytest.warns(capture.CaptureWarning, match="Python state"),
        capture.session(tmp_path / "all") as session,
    ):
        assert_close([function(X)], [2 * X])
    assert session.dropped == {"y": 1}


def test_a_function_that_raises_when_it_is_traced_again_goes_on_running(path):
    factors = [2.0]
    function = called_already(tf.function(lambda x: capture.tap("y", factors.pop() * x)))
    with pytest.warns(capture.CaptureWarning, match="IndexError"), capture.session(path) as session:
        assert_close([function(X)], [2 * X])
    assert session.dropped == {"y": 1}


def test_a_function_with_no_taps_is_traced_as_often_as_with_no_session(path):
    traces = []
    before, during = (tf.function(lambda x, n=n: traces.append(n) or x + 1, autograph=False) for n in "bd")
    before(X)
    with capture.session(path):
        tf.function(lambda x: during(before(x)), jit_compile=True)(X)
    during(X)
    assert traces == ["b", "d"]


class TestSeededRandomOps:
    @staticmethod
    def draws(session, first=1, jit=False, watch=lambda function: None):
        """Before, in and after the session."""
        tf.random.set_seed(0)
        function = tf.function(lambda: capture.tap("noise", tf.random.uniform([], seed=1)), jit_compile=jit)
        drawn = [function() for _ in range(first)]
        with session:
            watch(function)
            drawn += [function(), function()]
        return np.array([*drawn, function()])

    def test_keep_their_sequence_and_the_records_are_counted(self, path):
        with pytest.warns(capture.CaptureWarning, match="random ops"):
            drawn = self.draws(capture.session(path))
        assert (drawn == self.draws(contextlib.nullcontext())).all()
        assert capture.open(path).dropped == {"noise": 2}

    def test_are_recorded_under_xla_which_has_one_sequence(self, path):
        drawn = self.draws(capture.session(path, on_error="raise"), jit=True)
        assert values(path, "noise") == list(drawn[1:3])
        assert len(set(drawn)) == 4

    def test_are_recorded_if_the_first_trace_never_ran(self, path):
        drawn = self.draws(
            capture.session(path), 0, watch=lambda f: capture.watch_ops(f, "*/RandomUniform:0")
        )
        assert (drawn == self.draws(contextlib.nullcontext(), 0)).all()
        assert values(path, "random_uniform/RandomUniform:0") == list(drawn[:2])


def test_each_step_of_a_call_that_runs_several_is_counted(path, keras):
    rate = [1.0]
    model = keras.Sequential([scale(keras), keras.layers.Lambda(lambda x: capture.tap("y", rate[0] * x))])
    model.compile("sgd", "mse", steps_per_execution=2)
    data = np.repeat(ONE, 4, 0), np.repeat(ZERO, 4, 0)
    model.fit(*data, batch_size=1, verbose=0)
    rate[0] = 2.0
    with pytest.warns(capture.CaptureWarning, match="Python state"), capture.session(path) as session:
        model.fit(*data, batch_size=1, verbose=0)
    assert session.dropped == {"y": 4}


def test_a_dataset_of_an_earlier_session_obeys_this_one_or_is_named(tmp_path):
    with capture.session(tmp_path / "first", keep="stats", examples=1, exclude="t/y"):
        ragged = tf.data.Dataset.from_tensors(tf.ragged.constant([[1], [2, 3]])).map(
            lambda x: capture.tap("r", x)
        )
        dataset = tf.data.Dataset.zip(tf.data.Dataset.from_tensors(X).map(doubling), ragged)
        list(dataset)
    with pytest.warns(capture.CaptureWarning, match="'t/y'.*tf.data"), capture.session(tmp_path / "second"):
        list(dataset)
    assert_close(values(tmp_path / "second", "t/x"), [X])
    assert [value.values.tolist() for value in values(tmp_path / "second", "r")] == [[1, 2, 3]]


@pytest.mark.parametrize("when", ["in the session", "after it"])
@pytest.mark.parametrize("kind", ["graph", "xla in graph"])
def test_a_concrete_function_that_has_taps_is_exported_without_them(tmp_path, path, kind, when):
    module = tf.Module()
    module.w = tf.Variable(3.0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(capture.session(path))
        inner = FUNCTIONS[kind]()
        concrete = tf.function(lambda x: module.w * inner(x)).get_concrete_function(tf.TensorSpec([3]))
        concrete(X)
        if when == "after it":
            stack.close()
        tf.saved_model.save(module, str(tmp_path / "saved"), signatures=concrete)
        lite = tf.lite.TFLiteConverter.from_concrete_functions([concrete], module).convert()
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    assert_close(list(loaded.signatures["serving_default"](X).values()), [6 * X])
    assert b"capture" not in lite


def test_a_v1_graph_cannot_be_traced_again_so_what_it_lacks_is_counted(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as v1:
        before = capture.tap("before", tf.constant(1.0))
        with capture.session(tmp_path / "stats", keep="stats"):
            result = capture.tap("summarized", before + 1)
            with pytest.warns(capture.CaptureWarning, match="built before"):
                v1.run(result)
        with pytest.warns(capture.CaptureWarning), capture.session(tmp_path / "all") as session:
            v1.run(result)
    assert session.dropped == {"before": 1, "summarized": 1}


def test_a_wrapped_v1_function_of_this_session_is_no_earlier_trace(path):
    model = scale(importlib.import_module("keras"), 2.0)
    inner = tf.function(lambda x: model(x))
    with capture.session(path, on_error="raise"):
        capture.watch(model)
        tf.compat.v1.wrap_function(lambda x: inner(model(x)), [tf.TensorSpec([1, 1])])(tf.constant(ONE))
    assert sorted(values(path, "d/output")) == [2, 4]
