"""Record a value only on the steps where a condition holds, in each of three spellings."""

import keras
import numpy as np
import tensorflow as tf

import capture


class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.first = keras.layers.Dense(4, kernel_initializer="ones")
        self.second = keras.layers.Dense(1)

    def build(self, shape):
        self.first.build(shape)
        self.second.build((None, 4))

    @tf.function  # Keras 3 doesn't run AutoGraph on `call` by itself, and the `if` needs it
    def call(self, x, training=False):
        hidden = self.first(x)
        large = tf.reduce_max(x) > 1
        capture.tap("python", hidden, when=training)
        capture.tap("tensor", hidden, when=tf.logical_and(bool(training), large))
        if training and large:
            capture.tap("autograph", hidden)
        return self.second(hidden)

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.second.weights), self.second.weights)
        return {"loss": loss}


X = np.array([[0], [2], [1], [0], [3], [4]], "float32")


def main(path=None, jit_compile=False):
    with capture.session(path) as session:
        model = Model()
        model.compile("sgd", "mse", jit_compile=jit_compile)
        model.fit(X, X, batch_size=1, shuffle=False, validation_data=(X, X), verbose=0)

    run = capture.open(session.path)
    for name in run.taps:
        print(name, "steps:", run.index(name)["step"].tolist())
    return run


if __name__ == "__main__":
    main()
