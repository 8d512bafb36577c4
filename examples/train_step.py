"""Keep a tensor from an overridden `train_step`, with the model compiled."""

import keras
import numpy as np
import tensorflow as tf

import capture


class Regressor(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            y_pred = capture.tap("y_pred", self(x, training=True))
            loss = self.compute_loss(y=y, y_pred=y_pred)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def data():
    rng = np.random.default_rng(0)
    return rng.random((1000, 32), "float32"), rng.random((1000, 1), "float32")


def main(path=None, jit_compile=False):
    inputs = keras.Input((32,))
    model = Regressor(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(inputs))
    model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=jit_compile)
    with capture.session(path) as session:
        model.fit(*data(), batch_size=32, epochs=3, shuffle=False, verbose=0)

    run = capture.open(session.path)
    print(run.index("y_pred").tail(3))
    print("Every prediction:", run.rows("y_pred").values.shape)
    return run


if __name__ == "__main__":
    main()
