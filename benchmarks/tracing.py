"""What tracing and compiling cost with 500 taps.

Each figure is the median of a ratio of CPU times within one round.
"""

import contextlib
import gc
import os
import tempfile
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf

import capture


def first_step(jit_compile, options):
    """Seconds for the first call of a training step of 500 small layers."""
    gc.collect()  # or the last one's graphs are freed in this one's time
    weights = [tf.Variable(tf.eye(16)) for _ in range(500)]

    @tf.function(jit_compile=jit_compile, autograph=False, input_signature=[tf.TensorSpec([None, 16])])
    def step(x):
        with tf.GradientTape() as tape:
            for index, weight in enumerate(weights):
                x = tf.tanh(x @ weight)
                if options is not None:
                    capture.tap(str(index), x)
        for weight, gradient in zip(weights, tape.gradient(x, weights), strict=True):
            weight.assign_sub(0.01 * gradient)

    with tempfile.TemporaryDirectory() as folder:
        session = contextlib.nullcontext() if options is None else capture.session(f"{folder}/run", **options)
        with session, capture.step():
            start = time.process_time()
            step(tf.ones([8, 16]))
            return time.process_time() - start


def tracing(rounds=2):
    ways = {"none": None, "values": {}, "stats": {"keep": "stats"}}
    for jit_compile in (False, True):
        times = np.array([[first_step(jit_compile, way) for way in ways.values()] for _ in range(rounds)])
        _, values, stats = np.median(times / times[:, :1], axis=0)
        print(
            f"Trace and compile with 500 taps, {'xla' if jit_compile else 'graph'}:",
            f"{np.median(times[:, 0]):.1f} s with none; values {values:.2f}, stats {stats:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    tracing()
