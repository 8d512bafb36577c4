"""One task of a parameter server cluster: `CLUSTER_JSON ROLE INDEX FOLDER`. The chief records several runs."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

cluster, role, index, folder = (
    tf.train.ClusterSpec(json.loads(sys.argv[1])),
    sys.argv[2],
    int(sys.argv[3]),
    Path(sys.argv[4]),
)
if role != "chief":
    tf.distribute.Server(cluster, job_name=role, task_index=index).join()

import tf_keras as keras  # noqa: E402

import capture  # noqa: E402

resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
    cluster, task_type="chief", task_id=0, rpc_layer="grpc"
)
strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

with strategy.scope():
    w = tf.Variable(3.0)
compiled = tf.function(lambda x: capture.tap("compiled", x + 1), jit_compile=True)
called_back = []


@tf.function
def step(x):
    def replica():
        with tf.GradientTape() as tape:
            y = capture.tap(
                "y", tf.fill([500], x) * w, grad=True, callback=lambda record: called_back.append(record.step)
            )
            loss = tf.reduce_sum(y) * x
        compiled(x)
        return tape.gradient(loss, w)

    return strategy.run(replica)


# No join: the session waits for what was scheduled.
with capture.session(folder / "loop", every=2):
    for number in range(60):
        with capture.step():
            coordinator.schedule(step, (tf.constant(float(number)),))
assert sorted(called_back) == list(range(0, 60, 2))

plain = tf.function(lambda: strategy.run(lambda: capture.tap("w", w * 2)), autograph=False)
with capture.session(folder / "once"):
    coordinator.schedule(plain)

# The traces outlive their session, and record in the next.
three = (tf.constant(3.0),)
new_caller = tf.function(lambda x: strategy.run(compiled, (x,)))
after = [coordinator.schedule(plain), *(coordinator.schedule(f, three) for f in (step, new_caller))]
assert coordinator.fetch(after) == [6, 4500, 4]
with capture.session(folder / "again", on_error="raise", include="compiled"):
    for function in (step, new_caller):
        with capture.step():
            coordinator.schedule(function, three)
assert coordinator.schedule(step, three).fetch() == 4500

# A patch goes with what its thread schedules, though other threads run that.
with capture.patch(plain, {"w": tf.negative}):
    patched = coordinator.schedule(plain)
assert coordinator.fetch([patched, coordinator.schedule(plain)]) == [-6, 6]


class Model(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compiled_loss(y, capture.tap("y_pred", self(x)))
        self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
        return {"loss": loss}


def dataset(context):
    x = np.arange(1000 * 32, dtype="float32").reshape(1000, 32) / 32000
    return tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(32).repeat()


for steps_per_execution in (1, 4):
    with capture.session(folder / f"fit-{steps_per_execution}"), strategy.scope():
        inputs = keras.Input((32,))
        model = Model(inputs, keras.layers.Dense(1, name="d", kernel_initializer="ones")(inputs))
        model.compile(keras.optimizers.SGD(0.0), "mse", steps_per_execution=steps_per_execution)
        capture.watch(model, what=("input", "weight", "weight_grad"))
        model.fit(keras.utils.experimental.DatasetCreator(dataset), epochs=3, steps_per_epoch=32, verbose=0)

# As on a TPU: the buffer and the compiled step are on another machine, and this process drains them.
with capture.session(folder / "remote", buffer="16KiB"), tf.device("/job:worker/task:1/device:CPU:0"):
    filling = tf.function(lambda x: capture.tap("x", tf.fill([500], x))[0], jit_compile=True)
    remote = tf.function(lambda x: filling(x))  # TensorFlow can't send a compiled function by itself
    for number in range(30):
        remote(tf.constant(number))
    handles = remote.get_concrete_function(tf.constant(0)).captured_inputs
    assert {handle.device for handle in handles} == {"/job:worker/replica:0/task:1/device:CPU:0"}


def awkward(x):
    """A callback, a string, and more than a queue holds."""
    capture.tap("x", x, callback=lambda record: called_back.append(record.value.item()))
    capture.tap("text", tf.strings.as_string(x))
    capture.tap("large", tf.fill([1 << 20], x))
    for i in tf.range(1100):
        capture.tap("i", i)
    return x


called_back.clear()
with capture.session(folder / "eager-worker", buffer="16KiB"), tf.device("/job:worker/task:0/device:CPU:0"):
    remote = tf.function(awkward)
    for number in range(2):
        with capture.step():
            remote(tf.constant(number))
        assert called_back == list(range(number + 1))
with capture.session(folder / "dispatched", buffer="16KiB"):
    dispatched = tf.function(lambda x: strategy.run(awkward, (x,)))
    for number in range(2):
        with capture.step():
            coordinator.schedule(dispatched, (tf.constant(number),))
assert sorted(called_back) == [0, 0, 1, 1]
