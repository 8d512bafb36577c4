"""All that can be shown of the TPU path with no TPU. Remote draining is in `test_parameter_server.py`."""

import subprocess
import sys

import numpy as np
import pytest
import stand_in_tpu
import tensorflow as tf
import tf_keras
from graphs import with_callees
from private import environment
from stand_in_tpu import CORES
from stored import assert_close, column, records, values
from tensorflow.python.framework import kernels

import capture


@pytest.fixture
def strategy():
    """It can trace, but not run."""
    return stand_in_tpu.strategy()


@pytest.fixture
def running(strategy, monkeypatch):
    """The same, with its programs run on the CPUs."""
    stand_in_tpu.run_on_cpus(monkeypatch)
    return strategy


def replica(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        body = lambda i, h: (i + 1, capture.tap("h", h * 2, grad=True))  # noqa: E731
        loss = tf.reduce_sum(tf.while_loop(lambda i, _: i < 2, body, (0, x), maximum_iterations=2)[1])
    capture.tap("stats", tape.gradient(loss, x), keep="stats", histogram=True)
    capture.tap("sometimes", tf.cast(x, tf.bfloat16), when=loss > 0, callback=print)
    return loss


@pytest.mark.filterwarnings("ignore:The taps .* never ran:capture.CaptureWarning")
def test_the_step_traces_through_replication_with_only_ops_that_xla_compiles(path, strategy):
    ids = []

    def step(x):
        ids.append(tf.distribute.get_replica_context().replica_id_in_sync_group)
        return replica(x)

    def on_all_cores():
        return strategy.run(step, (tf.ones([4, 3]),))

    with capture.session(path):
        function = tf.function(on_all_cores).get_concrete_function()
    assert len(ids) == 1
    assert tf.get_static_value(ids[0]) is None

    graph = function.graph
    handles = [
        op
        for op in graph.get_operations()
        if op.type == "TPUReplicatedInput" and op.outputs[0].dtype == tf.resource
    ]
    outside = {id(inner): outer for outer, inner in graph.captures}
    assert len(handles) >= 4
    assert all([outside[id(tensor)].device for tensor in op.inputs] == CORES for op in handles)

    gates = [op for op in graph.get_operations() if op.type == "Fill" and op.device.endswith("CPU:0")]
    assert gates
    for gate in gates:
        assert not [op for op in (gate, *gate.control_inputs) if "_tpu_replicate" in op.node_def.attr]
        assert {"_tpu_replicate" in op.node_def.attr for op in gate.outputs[0].consumers()} == {True}

    definition = graph.as_graph_def()
    on_cores = [node for node in definition.node if "_tpu_replicate" in node.attr]
    used = {node.op for node in with_callees(on_cores, definition.library)}
    on_host = with_callees([node for node in definition.node if node not in on_cores], definition.library)
    assert [node.op for node in on_host].count("QueueEnqueueV2") == len(
        CORES
    )  # each tells of its core's writes
    tf.function(tf.identity, jit_compile=True)(1.0)  # registers XLA's kernels
    compiled = {k.op for k in kernels.get_all_registered_kernels().kernel if k.device_type == "XLA_CPU_JIT"}
    assert "XlaDynamicUpdateSlice" in used
    assert "XlaRemoveDynamicDimensionSize" not in used
    assert used - compiled <= {"TPUReplicateMetadata"}


def on_each_core(strategy, value):
    return strategy.experimental_distribute_values_from_function(
        lambda it: value(it.replica_id_in_sync_group)
    )


def test_each_core_records_its_own_values_through_handles_of_one_full_shape(path, running):
    step = tf.function(lambda x: running.run(replica, (x,)))

    def run(number):
        x = on_each_core(running, lambda core: tf.fill([2], 10.0 * number + core + 1))
        with capture.step():
            return [float(loss) for loss in step(x).values]

    with capture.session(path, every=2), stand_in_tpu.checking_shapes():
        assert [run(number) for number in range(3)] == [[8, 16], [88, 96], [168, 176]]
    with stand_in_tpu.checking_shapes():
        assert run(1) == [88, 96]  # the trace outlives the session
    assert [(r.step, r.replica, r.call, r.value[0]) for r in records(path, "h")] == [
        (n, core, call, (10 * n + core + 1) * 2 ** (call + 1))
        for n in (0, 2)
        for core in (0, 1)
        for call in (0, 1)
    ]
    assert_close([r.value for r in records(path, "h/grad", step=2, replica=1)], [[2, 2], [1, 1]])
    assert list(capture.open(path).stats("stats")["mean"]) == [4] * 4


def test_all_cores_grow_when_one_must(path, running):
    def loop(length):
        for turn in tf.range(length[0, 0]):
            capture.tap("x", tf.fill([8192], turn))
        return length

    step, short, long = tf.function(lambda length: running.run(loop, (length,))), 3, 1000
    with pytest.warns(capture.CaptureWarning, match="buffer was full"), capture.session(path):
        for _ in range(2):
            lengths = on_each_core(running, lambda core: tf.constant([[long if core else short]]))
            with capture.step(), stand_in_tpu.checking_shapes():
                step(lengths)
    assert [int(value[0]) for value in values(path, "x", step=1)] == [*range(short), *range(long)]


def test_several_steps_in_a_call_are_sampled_and_an_unknown_batch_keeps_no_huge_array(path, running):
    x = np.arange(64, dtype="float32")[:, None]
    options = tf.distribute.InputOptions(experimental_fetch_to_device=False)
    data = running.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices(x).batch(4), options)
    with running.scope():
        wide = tf_keras.layers.Lambda(lambda x: tf.tile(x, [1, 1 << 17]), name="wide")  # 512 KiB an example
        model = tf_keras.Sequential([tf_keras.Input((1,)), wide, tf_keras.layers.Lambda(lambda x: x[:, :1])])
        model.compile(steps_per_execution=4)
    with capture.session(path, every=3), stand_in_tpu.checking_shapes() as sizes:
        capture.watch(model, "wide")
        step, batches = model.make_predict_function(), iter(data)
        for _ in range(4):
            step(batches)
    assert column(path, "wide/output", "step", replica=1) == [0, 3, 6, 9, 12, 15]
    assert_close(
        [value[:, -1] for value in values(path, "wide/output")], x.reshape(16, 2, 2)[::3].reshape(-1, 2)
    )
    assert 4 * sizes[0] > 256 << 20
    assert 4 * max(sizes[1:]) < 64 << 20


def test_a_tap_in_a_v1_graph_is_counted_as_lost(path, monkeypatch):
    stand_in_tpu.run_on_cpus(monkeypatch)
    warns = pytest.warns(capture.CaptureWarning, match="on a TPU in a v1 graph")
    with warns, capture.session(path), tf.Graph().as_default():
        result = stand_in_tpu.strategy().run(lambda x: capture.tap("x", x) + 1, (tf.ones([2]),))
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 3})) as session:
            assert session.run(result.values[1]).tolist() == [2, 2]
    assert capture.open(path).dropped == {"x": 1}


ON_AN_XLA_DEVICE = """
import sys, numpy as np, tensorflow as tf, tf_keras, capture
strategy, x = tf.distribute.OneDeviceStrategy("/device:XLA_CPU:0"), np.arange(16, dtype="f4")[:, None]
options = tf.distribute.InputOptions(experimental_fetch_to_device=False)
data = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((x, x)).batch(2), options)
with strategy.scope():
    model = tf_keras.Sequential([tf_keras.Input((1,)), tf_keras.layers.Dense(1, name="d")])
    model.compile("sgd", "mae", jit_compile=True, steps_per_execution=4)
with capture.session(sys.argv[1], every=3):
    capture.watch(model, "d", "input")
    model.fit(data, steps_per_epoch=8, verbose=0)
"""


def test_several_steps_in_a_call_on_a_device_that_compiles_every_op(path):
    """`XLA_CPU` does, as a TPU core does."""
    flags = environment() | {"TF_XLA_FLAGS": "--tf_xla_enable_xla_devices"}
    subprocess.run([sys.executable, "-c", ON_AN_XLA_DEVICE, path], env=flags, check=True, timeout=300)
    assert_close(values(path, "d/input"), [[[2 * step], [2 * step + 1]] for step in (0, 3, 6)])
