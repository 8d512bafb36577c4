"""What the workers of the multi-process tests run, under `capture.launch` or `TF_CONFIG` alike.

A process takes long to start, so each job does many things and returns what TensorFlow itself says happened.
`worker_checks` compares that with the run.
"""

from __future__ import annotations

import os
import signal
from pathlib import Path

import numpy as np

import capture

FEATURES, BATCH, EPOCHS, RATE = 3, 16, 2, 0.05
FITTED = 48  # whole batches: Keras weighs replicas equally, so a short one would train differently
LOOPED = 51  # the last batch of 3 leaves replicas uneven, and one of four empty
X = np.random.default_rng(0).normal(size=(LOOPED, FEATURES)).astype("float32")
Y = X @ np.array([[2.0], [-1.0], [0.5]], "float32")
PROJECTION = np.arange(FEATURES * 2, dtype="float32").reshape(FEATURES, 2)


def dataset(examples):
    import tensorflow as tf

    inputs = {"id": np.arange(examples, dtype="int32"), "x": X[:examples]}
    return tf.data.Dataset.from_tensor_slices((inputs, Y[:examples])).batch(BATCH)


def local_replicas(strategy):
    ids = strategy.experimental_distribute_values_from_function(lambda place: place.replica_id_in_sync_group)
    return [int(replica) for replica in strategy.experimental_local_results(ids)]


def dealt(strategy, examples):
    """The examples that TensorFlow gives this worker's replicas, by (batch, replica)."""
    return {
        (batch, replica): ids.numpy().tolist()
        for batch, (inputs, _) in enumerate(strategy.experimental_distribute_dataset(dataset(examples)))
        for replica, ids in zip(
            local_replicas(strategy), strategy.experimental_local_results(inputs["id"]), strict=True
        )
    }


def linear_model(strategy, name="fit", **compile_options):
    import tensorflow as tf

    class Linear(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="dense")

        def call(self, inputs):
            capture.tap(f"{name}/id", inputs["id"])
            return capture.tap(f"{name}/y_pred", self.dense(inputs["x"]))

    with strategy.scope():
        model = Linear()
        model.compile(tf.keras.optimizers.SGD(RATE), "mse", **compile_options)
    return model


def fit(strategy, **compile_options):
    model = linear_model(strategy, **compile_options)
    history = model.fit(
        dataset(FITTED), epochs=EPOCHS, validation_data=dataset(BATCH), shuffle=False, verbose=0
    )
    return {"kernel": model.get_weights()[0], "loss": history.history["loss"]}


def loop(strategy, name, *, jit_compile):
    import tensorflow as tf

    @tf.function(jit_compile=jit_compile)
    def forward(inputs):
        capture.tap(f"{name}/id", inputs["id"])
        return tf.reduce_sum(capture.tap(f"{name}/projected", inputs["x"] @ PROJECTION))

    @tf.function
    def step(inputs):  # XLA has no collectives on a CPU, so the reduction stays outside it
        return strategy.reduce("SUM", strategy.run(forward, (inputs,)), axis=None)

    total = 0.0
    for number, (inputs, _) in enumerate(strategy.experimental_distribute_dataset(dataset(LOOPED))):
        with capture.step(number, mode="other"):
            total += float(step(inputs))
    return total


def exercise(strategy, compile_options=None):
    """Keras's `fit`, then a hand-written loop without and with XLA."""
    import tensorflow as tf

    # XLA can't use a variable on a second logical CPU, with or without `capture`.
    ways = ("graph", "xla") if len(local_replicas(strategy)) == 1 else ("graph",)
    return {
        "pid": os.getpid(),
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "keras": tf.keras.Model.__module__.split(".")[0],
        "strategy": type(strategy).__name__,
        "replicas": local_replicas(strategy),
        "fit": fit(strategy, **(compile_options or {})),
        "totals": {way: loop(strategy, way, jit_compile=way == "xla") for way in ways},
        "dealt": {FITTED: dealt(strategy, FITTED), LOOPED: dealt(strategy, LOOPED)},
    }


def watch_under_xla(strategy):
    """One epoch of the same descent, hand-written and compiled, on a model that has no tap."""
    import tensorflow as tf

    with strategy.scope():
        dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="dense")
        model = tf.keras.Sequential([tf.keras.Input((FEATURES,)), dense])
        optimizer = tf.keras.optimizers.SGD(RATE)
        optimizer.build(model.trainable_variables)
    capture.watch(model, what=("output", "output_grad", "weight", "weight_grad", "update"))

    @tf.function(jit_compile=True)
    def gradients(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x) - y) ** 2) / BATCH
        return tape.gradient(loss, model.trainable_variables)

    def replica_step(inputs, y):
        optimizer.apply_gradients(zip(gradients(inputs["x"], y), model.trainable_variables, strict=True))

    step = tf.function(lambda batch: strategy.run(replica_step, batch))
    for batch in strategy.experimental_distribute_dataset(dataset(FITTED)):
        with capture.step():
            step(batch)


def meet_a_nan(strategy, at_step, steps):
    """Only the last replica's tap holds a NaN, at one step, and it reaches no other."""
    import tensorflow as tf

    def replica_step(number):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        broken = (number == at_step) & (replica == strategy.num_replicas_in_sync - 1)
        capture.tap("probe", tf.where(broken, np.nan, tf.cast(100 * replica + number, "float32")))
        return 1.0

    step = tf.function(
        lambda number: strategy.reduce("SUM", strategy.run(replica_step, (number,)), axis=None)
    )
    for number in range(steps):
        with capture.step():
            step(tf.constant(number))


def sum_of_logs(strategy):
    """A step whose tap holds a NaN only on the replica that gets a negative number."""
    import tensorflow as tf

    with strategy.scope():
        count = tf.Variable(0.0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA, name="count")

    def replica_step(x):
        capture.tap("log", tf.math.log(x))
        count.assign_add(1.0)
        return x + count

    return tf.function(lambda x: strategy.reduce("SUM", strategy.run(replica_step, (x,)), axis=None))


def fit_and_die_once(strategy, folder, before_dying=lambda: None):
    """Three epochs under `BackupAndRestore`. The first time, the last worker is killed in the second."""
    import tensorflow as tf

    replica = local_replicas(strategy)[0]
    died = Path(folder, "died")

    class Die(tf.keras.callbacks.Callback):
        batches = 0

        def on_train_batch_end(self, batch, logs=None):
            self.batches += 1
            if self.batches == FITTED // BATCH + 2 and not died.exists():
                before_dying()
                strategy.reduce("SUM", strategy.run(tf.constant, (1,)), axis=None)  # all have come this far
                if replica == strategy.num_replicas_in_sync - 1:
                    died.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

    model = linear_model(strategy)
    with strategy.scope():
        model.dense.build((None, FEATURES))
        model.built = True
    # Keras 3's callback knows of no chief, so each worker needs a folder of its own.
    backup = tf.keras.callbacks.BackupAndRestore(str(Path(folder, f"backup-{replica}")))
    model.fit(dataset(FITTED), epochs=3, callbacks=[backup, Die()], shuffle=False, verbose=0)
    return {"kernel": model.get_weights()[0], "dealt": dealt(strategy, FITTED)}


def fit_a_line(strategy):
    """A step whose loss is the mean square of `w - x`. Each replica takes two numbers."""
    import keras
    import tensorflow as tf

    with strategy.scope():
        w, optimizer = keras.Variable(0.0, name="w"), keras.optimizers.SGD(0.05)
        optimizer.build([w])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss((w - x) ** 2)
        optimizer.apply(tape.gradient(loss, [w]), [w])

    return tf.function(lambda x: strategy.run(step, (x,)))
