"""Records on the stand-in GPUs: `gpu_job.py FOLDER`. Leaves runs there, and in `events.json` what each step copied."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from private import BufferReader, DeviceBuffer, RowsNeeded, StorageType, run_on_gpu_if
from stand_in_gpu import events

import capture

FOLDER = Path(sys.argv[1])
DTYPES = [tf.bool, tf.uint8, tf.int32, tf.float16, tf.bfloat16, tf.int64, tf.float64, tf.complex64]
X = np.arange(300, dtype="float32").reshape(3, 100) / 4
GPU = "/job:localhost/replica:0/task:0/device:GPU:0"


def steps(name, step, **options):
    """The events of a step with no session, and of a recorded and two skipped steps that follow others like them."""
    step()
    events()
    step()
    found = [events()]
    with capture.session(FOLDER / name, every=3, on_error="raise", **options) as session:
        for _ in range(6):
            events()
            capture.step()(step)()
            session.flush()
            found.append(events())
    return {"plain": found[0], "recorded": found[4], "skipped": found[5:]}


def by_hand(name, **options):
    x, w = tf.identity(X), tf.Variable(tf.eye(100))
    with tf.device("CPU:0"):
        table = tf.Variable(tf.ones(7))

    @tf.function(input_signature=[tf.TensorSpec([None, 100])])
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(capture.tap("y", x @ w, grad=True) ** 2)
        tape.gradient(loss, w)
        capture.tap("on the host", table.read_value())
        return loss

    return steps(name, lambda: step(x), **options)


def every_kind():
    x = tf.identity(X)
    typed = {dtype.name: tf.cast(x, dtype) for dtype in DTYPES}

    @tf.function
    def step(x, typed):
        capture.tap("t", {name: tf.reverse(value, [0]) for name, value in typed.items()})
        capture.tap("wanted", x + 1, when=x[0, 1] > 0)
        capture.tap("unwanted", x + 2, when=x[0, 1] < 0)
        capture.tap("called", x + 3, callback=lambda record: None)
        for turn in tf.range(2):
            capture.tap("turn", turn)

    with capture.session(FOLDER / "kinds", every=2, on_error="raise"):
        for _ in range(3):
            capture.step()(step)(x, typed)


def conditional():
    x = tf.identity(X)
    step = tf.function(lambda x: capture.tap("x", x + 1, when=tf.reduce_sum(x) > 0))
    return steps("when", lambda: step(x))


def mirrored():
    strategy = tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"], tf.distribute.ReductionToOneDevice())
    x = strategy.experimental_distribute_values_from_function(
        lambda it: tf.constant(X + it.replica_id_in_sync_group)
    )
    x = strategy.run(tf.identity, (x,))
    step = tf.function(lambda x: strategy.run(lambda own: capture.tap("x", own * 2), (x,)))
    return steps("mirrored", lambda: step(x))


def fit():
    model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(5, name="d")])
    model.compile("adam", "mse", jit_compile=False)
    data = tf.data.Dataset.from_tensors((X, np.zeros((3, 5), "float32"))).repeat(6)
    found = []
    log = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: events(),
        on_train_batch_end=lambda *_, **__: found.append(events()),
    )
    log.async_safe = False
    model.fit(data, shuffle=False, verbose=0, callbacks=[log])
    with capture.session(FOLDER / "fit", every=3, on_error="raise"):
        capture.watch(model, what=("output", "output_grad", "weight_grad", "batch"))
        model.fit(data, shuffle=False, verbose=0, callbacks=[log])
    return {"plain": found[5], "recorded": found[9], "skipped": found[10:]}


def around_compiled_code():
    """The stand-in runs no XLA, so these are the parts that go before and after it, on their own."""
    total, found = tf.Variable(tf.zeros([0]), shape=[None]), {}

    @tf.function
    def reshape(taken, length):
        with tf.device("CPU:0"):
            taken, length = taken > 0, length + 1
        run_on_gpu_if(GPU, taken, lambda: total.assign(tf.raw_ops.Empty(shape=length, dtype=tf.float32)))

    for name, taken in [("first", 0), ("taken", 1), ("not taken", 0)]:
        with tf.device("CPU:0"):
            arguments = tf.identity(taken), tf.identity([len(name)])
        events()
        reshape(*arguments)
        found[name] = {"events": events(), "length": len(total.value())}

    with tf.device(GPU):
        buffer = DeviceBuffer(0)
    needs = {StorageType.LOG: RowsNeeded(1, 1), StorageType.UINT32: RowsNeeded(3, 3)}
    for storage in needs:
        buffer.array(storage)
    reader, found["fills"] = BufferReader(buffer, 0, None, None), []
    reader.start_over(reader.size_for(needs, 1, 1))
    for rows in (3, 3, 5):
        reader.count(needs, 1)
        buffer.cursor.assign(None, np.pad(np.array([1, 0, 0, rows], np.uint32), (0, reader.size.cursor - 4)))
        reader.room.acquire()
        events()
        reader.hand_over().fetch()
        found["fills"].append(events())
    return found


every_kind()
logs = {keep: by_hand(keep, keep=keep) for keep in ("values", "stats", "fingerprint")}
logs |= {"when": conditional(), "mirrored": mirrored(), "fit": fit(), "compiled": around_compiled_code()}
(FOLDER / "events.json").write_text(json.dumps(logs))
