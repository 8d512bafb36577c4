"""The training thread leaves the device and the store to the drain, and waits only when that is far behind."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import private
import pytest
import tensorflow as tf
from private import Drain, LocalTransport, QueueReader, as_array, replace
from stored import column, values

import capture


@pytest.fixture
def readers(monkeypatch):
    """The threads that bring tensors to the host."""
    threads = set()
    replace(monkeypatch, as_array=lambda t: threads.add(threading.current_thread()) or as_array(t))
    return threads


class StalledStore:
    """Keeps the drain in its first `send` until `free` is set, and tells when that has stopped training."""

    def __init__(self, monkeypatch):
        self.free, self._stalled, self._refused = threading.Event(), threading.Event(), threading.Event()
        self._queues = set()
        send, wait, set_gates = LocalTransport.send, Drain.wait, QueueReader.set_gates

        def stalling(*args):
            self._stalled.set()
            self.free.wait()
            send(*args)

        def waiting(drain, attempt):
            def noting(seconds):
                stalled, succeeded = self._stalled.is_set(), attempt(seconds)
                if stalled and not succeeded:
                    self._refused.set()
                return succeeded

            wait(drain, noting)

        monkeypatch.setattr(LocalTransport, "send", stalling)
        monkeypatch.setattr(Drain, "wait", waiting)
        monkeypatch.setattr(
            QueueReader, "set_gates", lambda *args: self._queues.add(args[0]) or set_gates(*args)
        )

    def holds_training(self):
        """Whether it waits for the drain, or its queue is full. Neither can end while the store is stalled."""
        full = self._stalled.is_set() and any(queue.fullness() == 1 for queue in self._queues.copy())
        return full or self._refused.is_set()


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
def test_a_stalled_store_stops_training_only_at_a_bound(path, monkeypatch, way):
    steps, rows = 150, 1024  # of 4 MiB
    done, store = tf.Variable(0), StalledStore(monkeypatch)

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
        while trainer.is_alive() and not store.holds_training():
            trainer.join(0.01)
        stopped_at = int(done)
        store.free.set()
        trainer.join()
    assert 2 <= stopped_at < steps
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


def test_a_back_end_gets_its_arrays_numbered_and_stored_with_no_tensorflow(path):
    script = Path(private.__file__).with_name("numpy_backend.py")
    subprocess.run([sys.executable, script, path], check=True, env=private.environment())
    run = capture.open(path)
    assert column(path, "x", "step") == [0, 0, 2, 2, 4, 4]
    assert column(path, "x", "call") == [0, 1] * 3
    assert run["x"].values.tolist() == [[step, call] for step in (0, 2, 4) for call in (0, 1)]
    assert run.complete
