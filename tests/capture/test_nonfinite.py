import contextlib

import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from private import watch_fitted
from small_models import scale
from stored import column, values

import capture


def train(compiled, steps, bad, dtype=tf.float32):
    @compiled
    def step(x):
        capture.tap("mask", tf.constant([0, -np.inf]), allow_nonfinite=True)
        logs = capture.tap("logs", tf.cast(tf.math.log(capture.tap("x", x)), dtype))
        capture.tap("loss", tf.reduce_sum(logs))

    for number in range(steps):
        with capture.step():
            step(tf.constant([[1.0], [2.0], [-1.0 if number in bad else 3.0], [number + 1.0]]))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
def test_the_first_is_warned_of_once(path, compiled, dtype):
    message = r"'logs' holds 1 NaN and 0 Inf at train step 3, replica 0, call 0, in example rows \[2\]"
    with pytest.warns(capture.CaptureWarning, match=message) as warned, capture.session(path):
        train(compiled, 6, {3, 5}, dtype)
    assert len([w for w in warned if w.category is capture.CaptureWarning]) == 1
    first = capture.open(path).first_nonfinite()
    assert (first.name, first.step) == ("logs", 3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_only_records_with_a_nan_or_inf_are_flagged_whatever_they_add_up_to(path, dtype):
    most = np.finfo(dtype).max
    pairs = [
        (most, most),
        (-most, -most),
        (np.inf, -np.inf),
        (-np.inf, most),
        (np.inf, 0),
        (0, np.nan),
        (1, 2),
    ]
    step = tf.function(lambda x: capture.tap("x", x))
    with capture.session(path, on_nonfinite="ignore") as session:
        for pair in pairs:
            step(tf.constant(np.array([*pair, *np.zeros(99)], dtype)))
            session.flush()  # so that each is scanned by itself
    assert pq.read_table(path / "index")["nonfinite"].to_pylist() == ["no", "no", *["found"] * 4, "no"]


@pytest.mark.parametrize("keep", ["values", "stats"])
def test_raise_stops_at_that_step_and_keeps_it_whole(path, compiled, keep):
    with (
        pytest.raises(capture.NonFiniteError, match=r"'logs'.*step 3"),
        capture.session(path, on_nonfinite="raise", keep=keep),
    ):
        train(compiled, 6, {3})
    assert column(path, "loss", "step") == [0, 1, 2, 3]


def test_exempt_taps(path, compiled):
    with capture.session(path, on_nonfinite="raise", allow_nonfinite="lo*"):
        train(compiled, 3, {1})
    assert capture.open(path).first_nonfinite() is None
    assert np.isnan(values(path, "loss")[1])


def test_a_healthy_flight_writes_nothing(path, compiled):
    with capture.session(path, flight=3):
        train(compiled, 9, ())
    run = capture.open(path)
    assert (run.taps, run.dropped, run.complete) == ([], {}, True)


@pytest.mark.parametrize("buffer", ["auto", "2KiB"])
def test_flight_writes_the_steps_up_to_the_first_nan_and_no_more(path, compiled, buffer):
    with (
        pytest.warns(capture.CaptureWarning, match="step 6.*last 3 steps"),
        capture.session(path, flight=3, buffer=buffer),
    ):
        train(compiled, 20, range(6, 20))
    for name in ("x", "logs", "loss"):
        assert column(path, name, "step") == [4, 5, 6]
    assert [value[3, 0] for value in values(path, "x")] == [5, 6, 7]


def test_flight_writes_on_flush_and_on_an_exception(path, compiled):
    def fail():
        with capture.session(path, flight=2) as session:
            train(compiled, 5, ())
            session.flush()
            assert column(path, "x", "step") == [3, 4]
            train(compiled, 5, ())
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert column(path, "x", "step") == [3, 4, 8, 9]


def test_a_step_that_the_loss_scaler_skips_does_not_set_off_the_flight_recorder(path, keras):
    keras.mixed_precision.set_global_policy("mixed_float16")
    layers = [
        keras.layers.Dense(1, name="d", kernel_initializer="ones"),
        keras.layers.Activation("linear", dtype="float32"),
    ]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(keras.optimizers.SGD(0.0), "mse", steps_per_execution=2)
    with capture.session(path, flight=2):
        capture.watch(model, "d", what=("output_grad", "weight_grad"))
        model.fit(np.full((8, 1), 4.0), np.zeros((8, 1)), batch_size=1, verbose=0)
    scale = model.optimizer.loss_scale if keras.__name__ == "tf_keras" else model.optimizer.dynamic_scale
    assert scale.numpy() < 2**15
    assert capture.open(path).taps == []


def scaled(keras, optimizer=None):
    return keras.mixed_precision.LossScaleOptimizer(optimizer or keras.optimizers.SGD(0.0))


def scaled_gradients(optimizer, tape, loss, variables):
    """With the scale in them or not, as this Keras's optimizer wants them."""
    legacy = hasattr(optimizer, "get_scaled_loss")
    with tape:
        loss = optimizer.get_scaled_loss(loss) if legacy else optimizer.scale_loss(loss)
    gradients = tape.gradient(loss, variables)
    return optimizer.get_unscaled_gradients(gradients) if legacy else gradients


@pytest.mark.parametrize(
    ("what", "jit"),
    [(None, False), ("output", True), pytest.param("weight_grad", False, marks=pytest.mark.slow)],
)
def test_a_loss_scaler_does_not_excuse_a_nan_of_the_forward_pass(path, keras, what, jit):
    def build():
        log = keras.layers.Lambda(tf.math.log, output_shape=(1,), name="log")
        model = keras.Sequential([keras.Input((1,)), log, keras.layers.BatchNormalization()])
        model.compile(scaled(keras), "mse", jit_compile=jit)
        return model

    model, x = build(), np.float32([1, 2, 3, 4, 5, -6, 7, 8])[:, None]
    with (  # noqa: PT012
        pytest.raises(capture.NonFiniteError, match="step 2"),
        capture.session(path, on_nonfinite="raise", replay=what is None),
    ):
        if what is not None:
            capture.watch(model, what=what)
        model.fit(x, x, batch_size=2, shuffle=False, verbose=0)
    if what is None:
        cause = capture.explain(path, build())
        assert (cause.step, cause.op, cause.examples) == (2, "Log", [1])
    else:
        assert capture.open(path).first_nonfinite(skipped=False).step == 2


@pytest.mark.parametrize("fault", [None, "tap", "variable"])
def test_an_overflow_excuses_what_follows_from_the_gradients_and_no_more(path, keras, fault):
    model, optimizer, norms = scale(keras), scaled(keras), keras.metrics.Mean()
    mean = tf.Variable(0.0, trainable=False, name="mean")

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            aside = tf.math.log(2 - x[0, 0])  # which doesn't reach the loss
            capture.tap("aside", aside if fault == "tap" else x)
            mean.assign_add(aside if fault == "variable" else 1.0)
            loss = tf.reduce_sum(model(x))
        gradients = scaled_gradients(optimizer, tape, loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        norm = capture.tap("norm", tf.linalg.global_norm(gradients))
        norms.update_state(norm)
        return loss, norm, norms.result()

    words = {
        "tap": "'aside' holds 1 NaN.*step 1",
        "variable": "step 1 left a NaN or Inf in the variable 'mean'",
    }
    with (
        pytest.raises(capture.NonFiniteError, match=words[fault]) if fault else contextlib.nullcontext(),
        capture.session(path, on_nonfinite="raise", replay=True),
    ):
        for x in (1.0, 1e36, 1.0):
            with capture.step():
                step(tf.constant([[x]]))
    run = capture.open(path)
    assert run.index("norm")["nonfinite"].tolist()[:2] == ["no", "skipped"]
    assert run.replayable == ([1] if fault else [])


def test_an_overflow_in_a_scripts_eager_loop_is_judged_once_its_optimizer_has_run(path, keras):
    model, optimizer = scale(keras), scaled(keras)
    with capture.session(path, on_nonfinite="raise") as session:
        watch_fitted(what="output_grad")
        for weight in (1.0, 1e36, 1.0):
            with tf.GradientTape() as tape:
                loss = weight * tf.reduce_sum(model(tf.ones((1, 1))))
            gradients = scaled_gradients(optimizer, tape, loss, model.trainable_weights)
            session.sample(every=1)  # which drains, as the session's thread may at any time
            optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    assert capture.open(path).index("d/output/grad")["nonfinite"].tolist() == ["no", "skipped", "no"]
