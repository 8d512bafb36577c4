import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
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
