"""The training thread leaves the device and the store to the drain, and waits only when that is far behind."""

import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from stored import column, values

import capture
from capture._tf import internals
from capture._transport.local import LocalTransport


@pytest.fixture
def readers(monkeypatch):
    """The threads that bring tensors to the host."""
    threads, as_array = set(), internals.as_array
    monkeypatch.setattr(
        internals, "as_array", lambda t: threads.add(threading.current_thread()) or as_array(t)
    )
    return threads


@pytest.fixture
def store_is_free(monkeypatch):
    """While this is clear, whoever sends records waits."""
    free, send = threading.Event(), LocalTransport.send
    monkeypatch.setattr(LocalTransport, "send", lambda *args: free.wait(120) and send(*args))
    return free


@pytest.mark.parametrize("options", [{}, {"keep": "stats"}, {"flight": 30}, {"every": 2}], ids=str)
@pytest.mark.parametrize("marked", [True, False])
def test_the_training_thread_reads_nothing(path, compiled, readers, options, marked):
    signature = [tf.TensorSpec([None, 1000])]
    step = compiled(lambda x: capture.tap("x", x, when=x[0, 0] >= 0), input_signature=signature)
    with capture.session(path, **options) as session:
        for number in range(30):
            (capture.step()(step) if marked else step)(tf.fill([300, 1000], float(number)))
        assert threading.current_thread() not in readers
        session.flush()
    assert readers
    assert list(capture.open(path).stats("x")["mean"]) == list(range(0, 30, options.get("every", 1)))


@pytest.mark.parametrize("jit", [False, True])
def test_several_steps_in_one_call_read_nothing_either(path, keras, jit, readers):
    inputs = keras.Input((1,))
    model = keras.Model(inputs, keras.layers.Dense(1)(capture.tap("x", inputs)))
    model.compile("sgd", "mse", steps_per_execution=4, jit_compile=jit)
    x = np.arange(22.0)[:, None] / 32
    with capture.session(path, every=5):
        model.fit(x, x, batch_size=1, shuffle=False, verbose=0)
        assert threading.current_thread() not in readers
    assert (
        [value.item() * 32 for value in values(path, "x")] == column(path, "x", "step") == [0, 5, 10, 15, 20]
    )


@pytest.mark.parametrize("way", ["eager", "graph", "xla", "graph of unknown size", "one long call"])
def test_a_stalled_store_stops_training_only_at_a_bound(path, store_is_free, way):
    steps, rows = 150, 1024  # of 4 MiB
    done = tf.Variable(0)

    def step(x):
        capture.tap("x", x + tf.cast(done, tf.float32))
        done.assign_add(1)

    def loop(x):
        for _ in tf.range(steps):
            step(x)

    signature = [tf.TensorSpec([None, 1024])] if way == "graph of unknown size" else None
    traced = tf.function(step, jit_compile=way == "xla", input_signature=signature)

    def train():
        x = tf.zeros([rows, 1024])
        if way == "one long call":
            tf.function(loop)(x)
        for _ in range(0 if way == "one long call" else steps):
            (step if way == "eager" else traced)(x)

    with capture.session(path, compression="lz4") as session:
        trainer = threading.Thread(target=train)
        trainer.start()
        counts = [0, 0]
        while trainer.is_alive() and (counts[-1] < 2 or counts[-1] != counts[-2]):
            time.sleep(0.5)
            counts.append(int(done))
        store_is_free.set()
        trainer.join()
    assert 2 <= counts[-1] < steps
    assert [record.value[-1, -1] for record in capture.open(session.path).records("x")] == list(range(steps))


def test_asynchronous_execution(path, compiled):
    step = compiled(lambda x: capture.tap("x", tf.reduce_sum(tf.fill([300, 300], x) @ tf.eye(300)) / 90000))
    tf.config.experimental.set_synchronous_execution(False)
    try:
        with capture.session(path, flight=20) as session:
            for number in range(20):
                capture.step()(step)(tf.constant(float(number)))
            session.flush()
    finally:
        tf.config.experimental.set_synchronous_execution(True)
    assert values(path, "x") == column(path, "x", "step") == list(range(20))
