"""Records one step under each of TensorFlow's rewrites of a graph, and saves what the step returned: `FOLDER`."""

import sys

import numpy as np
import tensorflow as tf

import capture


def record(way):
    w = tf.Variable(tf.random.stateless_normal([64, 64], (1, 2)))
    compiled = tf.function(lambda x: capture.tap("compiled", x), jit_compile=True)

    @capture.step()
    @tf.function(input_signature=[tf.TensorSpec([None, 64]), tf.TensorSpec([], tf.int32)])
    def step(x, number):
        hidden = tf.nn.relu(x @ w)
        taps = {"x": x, "hidden": hidden, "number": number, "out": hidden @ w, "sum": tf.reduce_sum(hidden)}
        capture.tap("v", taps)
        capture.tap("s", taps, keep="stats", histogram=True)
        compiled(x)
        return taps

    with capture.session(f"{sys.argv[1]}/{way}", every=2, on_error="raise"):
        returned = [step(tf.random.stateless_normal([5 + n, 64], (n, 0)), 70001 + n) for n in range(5)]
    arrays = {f"{n}/{name}": value for n, taps in enumerate(returned) for name, value in taps.items()}
    np.savez(f"{sys.argv[1]}/{way}.npz", **arrays)


options = tf.config.optimizer.set_experimental_options
options({"auto_mixed_precision_onednn_bfloat16": True, "min_graph_nodes": -1})
record("mixed-precision")
options({"auto_mixed_precision_onednn_bfloat16": False})
tf.config.optimizer.set_jit("autoclustering")
record("clustering")
tf.config.optimizer.set_jit(False)
tf.config.experimental.enable_op_determinism()
record("determinism")
