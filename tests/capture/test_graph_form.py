"""What taps add to a graph outside XLA. A second CPU stands for the GPU, since placement is the same for both."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from graphs import with_callees
from private import Tapes
from stored import assert_same_bits, values
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels

import capture

pytestmark = pytest.mark.usefixtures("as_on_accelerator")
DEVICE = "CPU:1"
DTYPES = [tf.bool, tf.uint8, tf.float16, tf.bfloat16, tf.float32, tf.int64, tf.float64, tf.complex64]
KEEPS = [
    {},
    {"keep": "stats"},
    {"keep": "fingerprint"},
    pytest.param({"keep": "stats", "histogram": True}, marks=pytest.mark.slow),
]


def placed(path, options):
    """The nodes on the device and on the host as TensorFlow runs them, and those of the functions that they call."""

    @tf.function(input_signature=[tf.TensorSpec([None, 100])])
    def step(x):
        with tf.device(DEVICE):
            with tf.GradientTape() as tape:
                y = capture.tap("y", tf.sin(x), grad=True)
            tape.gradient(y, x)
            capture.tap("t", {dtype.name: tf.cast(y, dtype) for dtype in DTYPES})
            return tf.cos(y)

    with tf.device(DEVICE), capture.session(path, **options), context.collect_graphs() as _:
        step(tf.identity(np.ones((3, 100), "float32")))
        found = context.context().export_run_metadata().function_graphs
    partitions = [graph for one in found for graph in one.partition_graphs]
    device, host = (
        next(graph for graph in partitions if any(node.op == op for node in graph.node))
        for op in ("Cos", "QueueEnqueueV2")
    )
    assert {node.device[-5:] for node in device.node} == {DEVICE}
    return device, host, step.get_concrete_function().graph.as_graph_def().library


def gpu_kernel(node):
    """The kernel that a GPU would run for the node, from TensorFlow's registry."""
    for kernel in kernels.get_registered_kernels_for_op(node.op).kernel:
        types = [(node.attr[c.name].type, c.allowed_values.list.type) for c in kernel.constraint]
        if kernel.device_type in ("GPU", "DEFAULT") and all(one in allowed for one, allowed in types if one):
            return kernel
    return None


def live_when_shut(*graphs):
    """The nodes that run when every switch takes its false branch."""
    nodes = {(index, node.name): node for index, graph in enumerate(graphs) for node in graph.node}
    sends = {node.attr["tensor_name"].s: key for key, node in nodes.items() if node.op.endswith("Send")}
    known = {}

    def live(key):
        if key not in known:
            node, inputs = nodes[key], []
            for given in node.input:
                name, _, output = given.lstrip("^").partition(":")
                dead = nodes[key[0], name].op == "Switch" and output == "1"
                inputs.append((given.startswith("^"), not dead and live((key[0], name))))
            if node.op.endswith("Recv"):
                known[key] = live(sends[node.attr["tensor_name"].s])
            elif node.op == "Merge":
                known[key] = any(alive for control, alive in inputs if not control)
            else:
                known[key] = all(alive for _, alive in inputs)
        return known[key]

    return [[node for node in graph.node if live((index, node.name))] for index, graph in enumerate(graphs)]


def sent(nodes):
    """The dtypes of the tensors that the nodes send to another device."""
    return [tf.as_dtype(node.attr["T"].type) for node in nodes if node.op.endswith("Send")]


@pytest.mark.parametrize("options", KEEPS, ids=str)
def test_the_device_gets_only_ops_that_a_gpu_has_and_waits_for_nothing_on_a_skipped_step(path, options):
    device, host, library = placed(path, options)
    nodes = list(with_callees(device.node, library if not device.library.function else device.library))
    assert [(node.name, node.op) for node in nodes if gpu_kernel(node) is None] == []
    assert not [node.name for node in nodes if "Variable" in node.op or "Queue" in node.op]
    assert any(node.op == "QueueEnqueueV2" for node in host.node)

    from_device, from_host = map(sent, live_when_shut(device, host))
    assert from_device == []
    assert set(from_host) == {tf.bool}  # conditions, which a GPU's switch takes in the host's memory


def test_each_value_crosses_to_the_host_once_as_it_is(path, monkeypatch):
    monkeypatch.setattr(Tapes, "any_loss_scaled", False)  # as an earlier test may have set
    device, _, _ = placed(path, {})
    crossing = [node for node in device.node if node.op == "_Send"]
    by_name = {node.name: node for node in device.node}
    # An empty constant is how TensorFlow sends a control edge.
    data = [node for node in crossing if by_name[node.input[0].split(":")[0]].op != "Const"]
    assert sorted(dtype.name for dtype in sent(data)) == sorted(d.name for d in [*DTYPES, *[tf.float32] * 2])


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    """Runs of one step under each rewrite, with what that step returned. The settings are a process's."""
    folder = tmp_path_factory.mktemp("rewritten")
    environment = {"TF_XLA_FLAGS": "--tf_xla_cpu_global_jit", "TF_ENABLE_ONEDNN_OPTS": "1"}
    job = Path(__file__).parents[1] / "support" / "rewritten_job.py"
    result = subprocess.run(
        [sys.executable, job, folder], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return folder


@pytest.mark.parametrize("way", ["mixed-precision", "clustering", "determinism"])
def test_records_are_exact_under_rewrites_of_the_graph(rewritten, way):
    run, returned = capture.open(rewritten / way), np.load(rewritten / f"{way}.npz")
    if way == "mixed-precision" and (returned["0/out"].view("uint32") & 0xFFFF).any():
        pytest.skip("this CPU can't run the rewrite to bfloat16")
    for name in ("x", "hidden", "number", "out", "sum"):
        wanted = [returned[f"{step}/{name}"] for step in (0, 2, 4)]
        for record, array in zip(run.records(f"v/{name}"), wanted, strict=True):
            assert_same_bits(record.value, array)
        stats = run.stats(f"s/{name}")
        assert list(stats["max"]) == [array.max() for array in wanted]
        np.testing.assert_allclose(stats["l2"], [np.linalg.norm(a.astype(float)) for a in wanted], 1e-6)
    assert list(run.stats("compiled")["max"]) == list(run.stats("v/x")["max"])


def test_a_value_is_as_it_was_at_the_tap_though_its_memory_is_updated_in_place(path):
    dense, table = tf.Variable(tf.zeros([300, 1000])), tf.Variable(tf.zeros([300, 1000]))

    @tf.function
    def step():
        capture.tap("t", [dense, table])
        dense.assign_add(tf.ones_like(dense))
        table.scatter_add(tf.IndexedSlices(tf.ones([300, 1000]), tf.range(300)))

    with capture.session(path, flush_every=1000):
        for _ in range(3):
            step()
    for name in ("t/0", "t/1"):
        assert [np.unique(value).tolist() for value in values(path, name)] == [[0], [1], [2]]


def test_quantized_and_narrow_dtypes(path):
    narrow = np.array([-8, 7], tf.dtypes.experimental.int4.as_numpy_dtype)
    quantized = np.array([-300, 7], "int16")
    with capture.session(path):
        step = tf.function(lambda tensors: capture.tap("t", tensors) and None)
        step([tf.constant(narrow), tf.bitcast(quantized, tf.qint16)])
    assert_same_bits(values(path, "t/0")[0], narrow)
    assert_same_bits(values(path, "t/1")[0], quantized)
