"""What a patch costs a step: every head of a small transformer is scaled by a variable.

Two copies of the model take turns. Each figure is the median of a ratio within one round, with its quartiles.
"""

import os
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import capture

BLOCKS, HEADS = 2, 4


def trainer(jit_compile):
    x = inputs = keras.Input((64, 128))
    for block in range(BLOCKS):
        x = x + keras.layers.MultiHeadAttention(HEADS, 32, name=f"attention_{block}")(x, x)
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(128)(keras.layers.Dense(512, "gelu")(x)))
    model, batch = keras.Model(inputs, x), tf.random.normal((8, 64, 128))
    model.compile(keras.optimizers.SGD(1e-4), "mse", jit_compile=jit_compile)
    return model, lambda: model.train_on_batch(batch, batch)


def seconds(step, steps=10):
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - start) / steps


def main(rounds=21):
    for jit_compile in (False, True):
        (_, plain), (model, patched) = trainer(jit_compile), trainer(jit_compile)
        keep = tf.Variable(tf.ones((HEADS, 1, 1)))
        with capture.patch(model, {"attention_?/attention": lambda scores, keep=keep: scores * keep}):
            none, changed = np.array([(seconds(plain), seconds(patched)) for _ in range(1 + rounds)])[1:].T
        low, middle, high = np.percentile(changed / none, [25, 50, 75])
        print(
            f"{'xla' if jit_compile else 'graph':6}{np.median(none) * 1e3:5.1f} ms  {middle:.2f} ({low:.2f}-{high:.2f})"
        )


if __name__ == "__main__":
    main()
