"""`transform=`, and `watch(what="slot")`."""

import importlib

import numpy as np
import pytest
import tensorflow as tf
from small_models import ONE, ZERO, scale
from stored import assert_close, assert_same_bits, column, values

import capture

X = np.arange(24, dtype="float32").reshape(4, 3, 2)


def test_the_result_is_recorded_and_the_value_is_untouched(path, compiled):
    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = capture.tap(
                "mean", x, transform=lambda t: tf.reduce_mean(t, [0, 1]), dims="channel", grad=True
            )
            loss = tf.reduce_sum(y * y)
        capture.tap("half", x, transform=lambda t: tf.cast(t[:, 0], tf.float16))
        capture.tap("first", x, transform=lambda t: tf.reduce_sum(t, [0, 2]), examples=2)
        capture.tap("positive", x, transform=lambda t: t > 5, keep="stats")
        return y, tape.gradient(loss, x)

    with capture.session(path):
        y, gradient = step(tf.constant(X))
    assert_same_bits(y.numpy(), X)
    assert_same_bits(gradient.numpy(), 2 * X)
    assert_close(values(path, "mean") + values(path, "mean/grad"), [X.mean((0, 1)), 2 * X.mean((0, 1))])
    assert_same_bits(values(path, "half")[0], X[:, 0].astype("float16"))
    assert_close(values(path, "first"), [X[:2].sum((0, 2))])
    run = capture.open(path)
    assert run["mean"].dims == ("record", "channel")
    assert run.stats("positive")[["dtype", "zeros"]].values.tolist() == [["bool", 6]]


@pytest.mark.parametrize("trace", [lambda function: function, tf.function])
def test_it_runs_only_on_recorded_steps(path, trace):
    calls = tf.Variable(0.0)
    step = trace(lambda x: capture.tap("x", x, transform=lambda t: t * calls.assign_add(1)))
    with capture.session(path, every=3):
        for _ in range(7):
            capture.step()(step)(tf.constant(1.0))
    assert (values(path, "x"), calls.numpy()) == ([1, 2, 3], 3)


def test_it_gets_a_narrow_dtype_as_it_is_and_may_shrink_a_value_past_the_limit(path):
    narrow = np.array([-8, 7], tf.dtypes.experimental.int4.as_numpy_dtype)
    with capture.session(path):
        tf.function(lambda x: capture.tap("t", x, transform=lambda t: t) is None)(tf.constant(narrow))
        huge = tf.function(lambda x: capture.tap("huge", x, transform=lambda t: t[0, :3]))
        huge.get_concrete_function(tf.TensorSpec([2**15, 2**15]))
        capture.tap("huge", tf.ones(1))
    assert_same_bits(values(path, "t")[0], narrow)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"transform": "mean"}, "must be a function"),
        ({"transform": lambda t: [t, t]}, "returned a list"),
        ({"transform": tf.strings.as_string}, "numbers into strings"),
        ({"transform": tf.reduce_sum, "dims": "unit"}, "names 1 axes"),
        ({"transform": lambda t: t.nothing}, "`transform` of the tap 'x'"),
    ],
)
def test_a_bad_transform_is_refused(path, options, words):
    with pytest.raises((TypeError, ValueError, AttributeError), match=words), capture.session(path):
        capture.tap("x", tf.ones(2), **options)


def test_on_a_watch_and_on_a_symbolic_tensor(path, keras):
    inputs = keras.Input((1,))
    model = keras.Model(inputs, scale(keras, 3.0).layers[0](capture.tap("in", inputs, transform=tf.negative)))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    with capture.session(path):
        capture.watch(model, "d", what=("output", "update"), transform=lambda t: tf.reduce_sum(t) + 100)
        model.train_on_batch(ONE, ZERO)
    assert [values(path, name) for name in ("d/output", "d/kernel/update")] == [[103], [97]]
    assert_close(values(path, "in"), [-ONE])
    with pytest.raises(ValueError, match="not saved or cloned"), capture.session(path, if_exists="overwrite"):
        keras.models.clone_model(model)(ONE)


def test_a_gradient_that_holds_a_loss_scale_is_warned_of(path):
    import keras

    w, optimizer = tf.Variable([1.0, 2.0]), keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    with pytest.warns(capture.CaptureWarning, match="held the loss scale"), capture.session(path):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(
                tf.reduce_sum(capture.tap("h", w * 1, grad=True, transform=tf.reduce_sum))
            )
        tape.gradient(loss, w)
    assert values(path, "h/grad") == [2]


@pytest.mark.parametrize(
    "kind",
    ["plain", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("scaled", "mirrored", "legacy"))],
)
def test_slots_are_adams_moments_after_each_step(path, keras, mirrored, kind):
    legacy = keras.__name__ != "keras"
    with (mirrored if kind == "mirrored" else tf.distribute.get_strategy()).scope():
        model = keras.Sequential([scale(keras, 3.0), scale(keras, 1.0, name="e").layers[0]])
        optimizer = (keras.optimizers.legacy if legacy and kind == "legacy" else keras.optimizers).Adam(0.0)
        model.compile(
            keras.mixed_precision.LossScaleOptimizer(optimizer) if kind == "scaled" else optimizer, "mse"
        )
    with capture.session(path):
        capture.watch(model, "e", what="slot")
        model.fit(np.ones((4, 1), "float32"), np.zeros((4, 1), "float32"), 2, verbose=0)
    first, second = (f"e/kernel/slot/{name}" for name in (("m", "v") if legacy else ("momentum", "velocity")))
    assert capture.open(path).taps == [first, second]
    assert column(path, first, "step", replica=0) == [0, 1]
    assert_close(values(path, first, replica=0), [ONE * 18 * 0.1, ONE * 18 * 0.19])
    assert_close(values(path, second, replica=0), [ONE * 324 * 0.001, ONE * 324 * 0.001999])


def test_slots_are_adafactors_factors(path, keras):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="d")])
    model.compile(keras.optimizers.Adafactor(), "mse")
    with capture.session(path):
        capture.watch(model, what="slot")
        model.train_on_batch(np.ones((1, 2), "float32"), np.ones((1, 3), "float32"))
    v = "velocity" if keras.__name__ == "keras" else "v"
    names = {"d/kernel/slot/r", "d/kernel/slot/c", f"d/kernel/slot/{v}", f"d/bias/slot/{v}"}
    assert set(capture.open(path).taps) == names
    assert_close(values(path, "d/kernel/slot/r"), [model.optimizer._r[0].numpy()])
    assert_close(values(path, "d/kernel/slot/c"), [model.optimizer._c[0].numpy()])


def test_slots_of_a_multi_optimizer_under_a_loss_scale(path):
    keras = importlib.import_module("keras")
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("this Keras has no MultiOptimizer")
    model = keras.Sequential([scale(keras, 3.0), scale(keras, 1.0, name="e").layers[0]])
    adam, sgd = keras.optimizers.Adam(0.0), keras.optimizers.SGD(0.0)
    both = keras.optimizers.MultiOptimizer(lambda v: adam if v is model.layers[1].kernel else sgd)
    model.compile(keras.optimizers.LossScaleOptimizer(both), "mse")
    with capture.session(path):
        capture.watch(model, what="slot")
        model.train_on_batch(ONE, ZERO)
    assert capture.open(path).taps == ["e/kernel/slot/momentum", "e/kernel/slot/velocity"]
    assert_close(values(path, "e/kernel/slot/momentum"), [ONE * 18 * 0.1])


def test_an_optimizer_with_no_state_is_told_of(path, keras):
    model = scale(keras)
    model.compile(
        getattr(keras.optimizers, "legacy" if keras.__name__ != "keras" else "", keras.optimizers).SGD(),
        "mse",
    )
    with pytest.warns(capture.CaptureWarning, match="optimizer that has state"), capture.session(path):
        capture.watch(model, what="slot")
        model.train_on_batch(ONE, ZERO)
