"""From a NaN in a transformer under XLA to the op, the line and the example that made it."""

import keras
import numpy as np
import tensorflow as tf

import capture

BAD_EXAMPLE = 173


class UnitLength(keras.layers.Layer):
    def call(self, x):
        return x / (
            tf.sqrt(tf.reduce_sum(x * x, -1, keepdims=True)) + 1e-6
        )  # its gradient is not finite at 0


def build(length=12, width=16):
    inputs = keras.Input((length, 4))
    x = UnitLength(name="norm")(keras.layers.Dense(width, use_bias=False)(inputs))
    x = x + keras.layers.Dropout(0.1)(keras.layers.MultiHeadAttention(2, width // 2)(x, x))
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x)))
    model.compile("adam", "mse", jit_compile=True)
    return model


def main(path=None):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(256, 12, 4))
    x[BAD_EXAMPLE, 4] = 0  # the planted fault: one frame of silence
    try:
        with capture.session(path, replay=True, on_nonfinite="raise") as session:
            build().fit(x, rng.random(256), batch_size=16, epochs=5, shuffle=False, verbose=0)
    except capture.NonFiniteError as error:
        print(error)

    # This could be another process, on another machine.
    cause = capture.explain(session.path, build())
    print(cause)
    return cause


if __name__ == "__main__":
    main()
