"""All that can be shown of the TPU path with no TPU. Remote draining is in `test_parameter_server.py`."""

import types

import numpy as np
import pytest
import tensorflow as tf
from graphs import with_callees
from private import place_on_tpu, replace
from stored import assert_close, records
from tensorflow.python.framework import kernels

import capture

CORES = [f"/job:localhost/replica:0/task:0/device:CPU:{n}" for n in (1, 2)]


@pytest.fixture
def strategy():
    """A real `TPUStrategy`, whose two cores are CPUs as far as variables go. It can trace, but not run."""
    devices = [types.SimpleNamespace(name=core.replace("CPU", "TPU")) for core in CORES]
    resolver = types.SimpleNamespace(
        get_tpu_system_metadata=lambda: types.SimpleNamespace(
            devices=devices, num_cores=2, num_hosts=1, num_of_cores_per_host=2
        )
    )
    strategy = tf.distribute.TPUStrategy(resolver)
    strategy.extended._tpu_devices = np.array([[core] for core in CORES], object)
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


def test_the_same_ops_run_under_xla_on_each_cores_buffer(path, strategy, monkeypatch):
    placement = place_on_tpu(strategy, context=object())
    replace(monkeypatch, placement=lambda: placement)
    with capture.session(path, every=2):
        steps = []
        for core in range(2):  # stands in for the TPU runtime, which gives each core its own handle
            replace(monkeypatch, tpu_handle=lambda handles, core=core: handles[core])
            steps.append(tf.function(replica, jit_compile=True).get_concrete_function(tf.TensorSpec([2])))
        for number in range(3):
            with capture.step():
                for core, step in enumerate(steps):
                    with tf.device(CORES[core]):
                        step(tf.fill([2], 10.0 * number + core + 1))
    assert [(r.step, r.replica, r.call, r.value[0]) for r in records(path, "h")] == [
        (n, core, call, (10 * n + core + 1) * 2 ** (call + 1))
        for n in (0, 2)
        for core in (0, 1)
        for call in (0, 1)
    ]
    assert_close([r.value for r in records(path, "h/grad", step=2, replica=1)], [[2, 2], [1, 1]])
    assert list(capture.open(path).stats("stats")["mean"]) == [4] * 4
