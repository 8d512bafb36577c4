"""A second trace is used only if it computes what the first does, and taps alone never count as a difference."""

import numpy as np
import pytest
import tensorflow as tf
from stored import assert_close, assert_same_bits, values

import capture

X = tf.constant([[1.0, 2.0], [3.0, 5.0]])


def ordered(flag, *things):
    return things[::-1] if flag else things


def read_and_write(flag, x, a, b):
    results = {
        name: act() for name, act in ordered(flag, ("read", a.read_value), ("write", lambda: a.assign(x)))
    }
    return results["read"]


def two_writes(flag, x, a, b):
    for value in ordered(flag, x, 2 * x):
        a.assign(value)


def where_it_writes(flag, x, a, b):
    tf.cond(x[0, 0] > 0, *ordered(flag, lambda: (a.assign(x), 0)[1], lambda: 0))


def loops(count, body):
    tf.while_loop(lambda n: n < count, lambda n: (body(), [n + 1])[1], [0])


def fused_loops(flag, x, a, b):
    double, add = (lambda: a.assign(2 * a)), (lambda: a.assign_add(x))
    for body in [lambda: (double(), add())] if flag else [double, add]:
        loops(2, body)


def read_in_a_loop(flag, x, a, b):
    early = a.read_value()
    loops(2, lambda: a.assign_add(a.read_value() if flag else early))


def shifted(flag, x, a, b):
    """Five loop variables start alike, and differ only in how long a change takes to reach them."""
    state = tf.while_loop(lambda *s: s[0] < 9, lambda *s: (s[0] + 1, *s[:-1]), [tf.constant(0)] * 6)
    return state[4 + flag]


def noise(flag, x, a, b):
    first, second = tf.random.normal([]), tf.random.normal([])
    return first - (second if flag else first)


def waits(flag, x, a, b):
    write = a.assign(x, read_value=False)
    with tf.control_dependencies([write] if flag else []):
        return tf.numpy_function(np.zeros, [1], tf.float64)


def waits_for_a_check(flag, x, a, b):
    check = tf.raw_ops.EnsureShape(input=x, shape=[2, 2])
    with tf.control_dependencies([check] if flag else []):
        return 1 + tf.identity(x)


def saved_for_the_gradient(flag, x, a, b):
    with tf.GradientTape() as tape:
        y = tf.cond(x[0, 0] > 0, lambda: a * (tf.sin(x) if flag else tf.cos(x)), lambda: x)
    return tape.gradient(y, a)


#: Each computes something else with its flag set, from a tensor and two variables.
CHANGES = {
    "equation": lambda flag, x, a, b: tf.einsum("ij,jk->ki" if flag else "ij,jk->ik", x, a),
    "axis": lambda flag, x, a, b: tf.stack([x, a], int(flag)),
    "dtype": lambda flag, x, a, b: tf.cast(tf.cast(x / 3, tf.float16 if flag else tf.bfloat16), tf.float32),
    "list": lambda flag, x, a, b: tf.nn.avg_pool2d(x[None, ..., None], [1 + flag, 2 - flag], 1, "SAME"),
    "text": lambda flag, x, a, b: tf.strings.length("ab" if flag else "a"),
    "operands": lambda flag, x, a, b: tf.subtract(*ordered(flag, tf.sin(x), tf.cos(x))),
    "variables": lambda flag, x, a, b: tf.subtract(*ordered(flag, a, b)),
    "variable and argument": lambda flag, x, a, b: tf.subtract(*ordered(flag, tf.identity(a), x)),
    "terms": lambda flag, x, a, b: tf.add_n(ordered(flag, x * 1e8, x * -1e8, x)),
    "zeros": lambda flag, x, a, b: tf.zeros_like(x[0] if flag else x),
    "results": lambda flag, x, a, b: ordered(flag, x + 1, x + 2),
    "keys": lambda flag, x, a, b: {"ab"[flag]: x},
    "written variable": lambda flag, x, a, b: [v.assign(n * x) for n, v in enumerate(ordered(flag, a, b))][
        :0
    ],
    "called function": lambda flag, x, a, b: tf.function(tf.sin if flag else tf.cos)(x),
    "arguments of a call": lambda flag, x, a, b: tf.function(tf.subtract)(*ordered(flag, x, x * x)),
    "branches": lambda flag, x, a, b: tf.cond(x[0, 0] > 0, *ordered(flag, lambda: x + 1, lambda: x + 2)),
    "condition": lambda flag, x, a, b: tf.cond(x[0, 0] > 2 * flag, lambda: x + 1, lambda: x + 2),
    "iterations": lambda flag, x, a, b: loops(2 + flag, lambda: a.assign_add(x)),
    "dataset": lambda flag, x, a, b: (
        tf.data.Dataset.range(3).map(lambda n: n * (2 + flag)).reduce(np.int64(0), tf.add)
    ),
    "python": lambda flag, x, a, b: tf.numpy_function(np.sin if flag else np.cos, [x], tf.float32),
    "python's closure": lambda flag, x, a, b: tf.py_function(lambda x: x + int(flag), [x], tf.float32),
    **{
        change.__name__: change
        for change in (
            read_and_write,
            two_writes,
            where_it_writes,
            fused_loops,
            read_in_a_loop,
            shifted,
            noise,
            waits,
            waits_for_a_check,
            saved_for_the_gradient,
        )
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_no_change_is_none(tmp_path, change):
    tf.random.set_seed(None)
    a, b, flag = tf.Variable(X * X), tf.Variable(-X), [False]
    same, changed = (
        tf.function(lambda x: CHANGES[change](flag[0], capture.tap("x", x), a, b), autograph=False)
        for _ in "12"
    )
    same(X), changed(X)
    with capture.session(tmp_path / "same", on_error="raise"):
        same(X)
    assert_close(values(tmp_path / "same", "x"), [X])
    flag[0] = True
    with (
        pytest.warns(capture.CaptureWarning, match="Python state"),
        capture.session(tmp_path / "b") as session,
    ):
        changed(X)
    assert session.dropped == {"x": 1}


@pytest.mark.parametrize("what", ["output", "output_grad", "state"])
def test_a_layer_whose_flag_flips_trains_as_with_no_watch(path, keras, what):
    class Difference(keras.layers.Layer):
        flag = False

        def build(self, shape):
            self.a, self.b = (self.add_weight(shape=(1,), initializer=name) for name in ("ones", "zeros"))

        def call(self, x):
            return x * tf.subtract(*ordered(self.flag, self.a, self.b))

    def train(watched):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((2, 1)), layer := Difference(), keras.layers.GRU(1)])
        model.compile("sgd", "mse")
        model.train_on_batch(X[..., None], X[:, :1])
        layer.flag = True
        if watched:
            capture.watch(model, what=what)
        model.train_on_batch(X[..., None], X[:, :1])
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    with pytest.warns(capture.CaptureWarning, match="Python state"), capture.session(path) as session:
        weights = train(watched=True)
    assert_same_bits(weights, train(watched=False))
    assert set(session.dropped.values()) == {1}


def test_a_changed_custom_gradient_is_noticed_under_an_eager_tape(path):
    strength, w = [1.0], tf.Variable(2.0)
    reverse = tf.custom_gradient(lambda x: (tf.identity(x), lambda gradient: -strength[0] * gradient))
    forward = tf.function(lambda: reverse(capture.tap("h", 3 * w)))

    def gradient():
        with tf.GradientTape() as tape:
            y = forward()
        return tape.gradient(y, w)

    gradient()
    strength[0] = 5.0
    with pytest.warns(capture.CaptureWarning, match="Python state"), capture.session(path):
        assert gradient() == -3


def test_a_nested_function_that_watch_ops_opens_up_is_compared_too(tmp_path):
    w, axis = tf.Variable(X), [0]
    inner = tf.function(lambda x: tf.nn.softmax(tf.stack([x, x * w], axis[0])))

    def step(x):
        with tf.GradientTape() as tape:
            y = inner(x)[0] * w
        return tape.gradient(y, w)

    same, changed = tf.function(step), tf.function(step)
    plain, _ = same(X), changed(X)
    with capture.session(tmp_path / "same", on_error="raise"):
        capture.watch_ops(same, "*/stack:0")
        assert_close([same(X)], [plain])
    axis[0] = 1
    with pytest.warns(capture.CaptureWarning, match="Python state"), capture.session(tmp_path / "changed"):
        capture.watch_ops(changed, "*/stack:0")
        assert_same_bits(changed(X).numpy(), plain.numpy())


def test_a_trace_that_a_watch_of_states_made_can_get_other_taps(tmp_path, keras):
    model = keras.Sequential([keras.Input((2, 1)), keras.layers.LSTM(1, name="lstm")])
    model.compile("sgd", "mse")
    for what in ("state", "output"):
        with capture.session(tmp_path / what, on_error="raise"):
            capture.watch(model, what=what)
            model.train_on_batch(X[..., None], X[:, :1])
    assert capture.open(tmp_path / "output").taps == ["lstm/output"]
