import contextlib

import numpy as np
import pytest
import tensorflow as tf
from stored import assert_close, assert_same_bits, records, values

import capture

# Collectives, the default, clash between strategies in one process. The demo uses them.
STRATEGIES = {
    "one-device": lambda: tf.distribute.OneDeviceStrategy("CPU:1"),
    "mirrored": lambda: tf.distribute.MirroredStrategy(
        ["CPU:1", "CPU:2", "CPU:3"], tf.distribute.ReductionToOneDevice()
    ),
    "central": lambda: tf.distribute.experimental.CentralStorageStrategy(
        ["CPU:1", "CPU:2", "CPU:3"], "CPU:0"
    ),
}
X = np.arange(14, dtype="float32")[:, None]


@pytest.fixture
def strategy(request):
    return STRATEGIES[request.param]()


def shares(strategy):
    """What each replica gets at each step. The last batch leaves one with a short share, or none."""
    dataset = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices(X).batch(6))
    return dataset, [[t.numpy() for t in strategy.experimental_local_results(batch)] for batch in dataset]


@pytest.mark.parametrize("strategy", STRATEGIES, indirect=True)
@pytest.mark.parametrize("way", ["eager", "function-outside", "function-inside"])
def test_each_replica_records_its_own_share(path, strategy, way):
    dataset, expected = shares(strategy)
    assert strategy.num_replicas_in_sync == 1 or [len(share) for share in expected[-1]] == [1, 1, 0]

    def replica(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(capture.tap("x", x, grad=True) ** 2)
        tape.gradient(loss, x)
        return loss

    inner = tf.function(replica) if way == "function-inside" else replica

    def step(batch):
        capture.tap("total", strategy.reduce("SUM", strategy.run(inner, (batch,)), None))

    step = tf.function(step) if way == "function-outside" else step
    with strategy.scope(), capture.session(path, buffer="1KiB"):
        for batch in dataset:
            with capture.step():
                step(batch)
    flat = [share for batch in expected for share in batch]
    assert [(r.step, r.replica) for r in records(path, "x")] == [
        (s, r) for s in range(3) for r in range(len(expected[0]))
    ]
    assert_close(values(path, "x"), flat)
    assert_close(values(path, "x/grad"), [2 * share for share in flat])
    assert [(r.replica, r.value) for r in records(path, "total")] == [
        (0, (np.concatenate(b) ** 2).sum()) for b in expected
    ]


@pytest.mark.parametrize(
    ("strategy", "steps_per_execution"),
    [
        ("one-device", 1),
        ("mirrored", 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("one-device", 2), ("mirrored", 1), ("central", 1), ("central", 2)]
        ),
    ],
    indirect=["strategy"],
)
def test_fit_and_predict(path, keras, strategy, steps_per_execution):
    def train(session):
        with session, strategy.scope():
            inputs = keras.Input((1,))
            model = keras.Model(
                inputs, keras.layers.Dense(1, kernel_initializer="ones")(capture.tap("x", inputs))
            )
            model.compile(keras.optimizers.SGD(0.001), "mse", steps_per_execution=steps_per_execution)
            model.fit(X[:12], X[:12] * 2, batch_size=3, shuffle=False, verbose=0)
            model.predict(X, batch_size=6, verbose=0)
        return model.get_weights()[0]

    assert_same_bits(train(capture.session(path)), train(tf.name_scope("plain")))
    each = 3 // strategy.num_replicas_in_sync
    found = [(r.step, r.replica, r.value[:, 0].tolist()) for r in records(path, "x", mode="train")]
    assert found == [(n // 3, n % 3 // each, list(range(n, n + each))) for n in range(0, 12, each)]
    assert_close(
        values(path, "x", mode="predict"), [share for batch in shares(strategy)[1] for share in batch]
    )


def test_each_buffer_is_on_its_replicas_device_and_the_queues_are_on_the_host(path):
    strategy = STRATEGIES["mirrored"]()
    compiled = tf.function(lambda: capture.tap("x", tf.ones(2)), jit_compile=True)
    step = tf.function(lambda: strategy.run(lambda: compiled()))
    with pytest.warns(capture.CaptureWarning, match="never ran"), capture.session(path):
        traced = step.get_concrete_function()
    devices = {tensor.device for tensor in traced.captured_inputs}
    assert devices == {*strategy.extended.worker_devices, "/job:localhost/replica:0/task:0/device:CPU:0"}


def test_xla_on_a_device_that_is_not_the_first(path):
    strategy = STRATEGIES["one-device"]()
    with strategy.scope(), capture.session(path):
        w = tf.Variable(2.0)
        strategy.run(tf.function(lambda: capture.tap("x", w * 3), jit_compile=True))
    assert values(path, "x") == [6]


@pytest.mark.parametrize("way", ["by the host", "by a graph"])
def test_a_compiled_function_that_is_given_to_run_records_on_each_replica(path, way):
    """Off GPUs, TensorFlow makes one program of all the replicas."""
    strategy = STRATEGIES["mirrored"]()

    @tf.function(jit_compile=True)
    def replica(turns):
        own = tf.distribute.get_replica_context().replica_id_in_sync_group
        for turn in tf.range(turns):
            capture.tap("x", tf.fill([8192], 1000 * own + turn))

    def step(turns):
        strategy.run(replica, (turns,))

    step = tf.function(step) if way == "by a graph" else step
    with capture.session(path):
        for turns in (2, 900):
            capture.step()(step)(tf.constant(turns))
    for own in range(3):
        assert [value[-1] - 1000 * own for value in values(path, "x", replica=own)] == [0, 1, *range(900)]


def test_replicas_with_a_collective_compile_again_together_or_not_at_all(path, mirrored):
    """On GPUs, one that compiles alone waits at its collective until XLA aborts."""

    @tf.function(jit_compile=True)
    def loop(length):
        for turn in tf.range(length[0, 0]):
            capture.tap("x", tf.fill([8192], turn))

    @tf.function
    def step(lengths):
        def replica(length):
            loop(length)
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.cast(length, tf.float32))

        return mirrored.run(replica, (lengths,))

    def sizes():
        """Of what each replica's program is given, which are the shapes that it is compiled for."""
        handles = [
            one for one in step.get_concrete_function(lengths).captured_inputs if one.dtype == tf.resource
        ]
        found = {}
        for handle in handles:
            with contextlib.suppress(tf.errors.OpError), tf.device(handle.device):
                found.setdefault(handle.device, []).append(
                    tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.uint32).shape
                )
        return list(found.values())

    seen = []
    with pytest.warns(capture.CaptureWarning, match="buffer was full"), capture.session(path):
        for long in (3, 3, 1000, 1000):
            lengths = mirrored.experimental_distribute_values_from_function(
                lambda it, long=long: tf.constant([[long if it.replica_id_in_sync_group else 3]])
            )
            capture.step()(step)(lengths)
            seen.append(sizes())
    assert all(first == second for first, second in seen)
    assert seen[0] != seen[-1]
    assert [value[0] for value in values(path, "x", step=3)] == [*range(3), *range(1000)]
