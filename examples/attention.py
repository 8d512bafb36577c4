"""Look inside a custom attention layer. With `--debug`, stop in the debugger on its real weights."""

import sys

import keras
import numpy as np
import tensorflow as tf

import capture


class Attention(keras.layers.Layer):
    """Additive attention over tokens."""

    def __init__(self, units, callback=None):
        super().__init__()
        self.project = keras.layers.Dense(units, "tanh")
        self.score = keras.layers.Dense(1)
        self.callback = callback

    def build(self, shape):
        self.project.build(shape)
        self.score.build((*shape[:-1], self.project.units))

    def call(self, hidden):
        weights = tf.nn.softmax(self.score(self.project(hidden)), axis=1)
        capture.tap("attention", weights, dims=("example", "token", "head"), callback=self.callback)
        return tf.reduce_sum(weights * hidden, axis=1)


def classifier(inputs, embedding, classes, units=8, callback=None):
    lstm = keras.layers.Bidirectional(keras.layers.LSTM(units, return_sequences=True))
    model = keras.Sequential(
        [inputs, embedding, lstm, Attention(units, callback), keras.layers.Dense(classes)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
    return model


def main(path=None, callback=None):
    tokens = np.random.default_rng(0).integers(0, 50, (1000, 200))
    labels = tokens[:, 0] % 2
    with capture.session(path) as session:
        model = classifier(
            keras.Input((200,), dtype="int32"), keras.layers.Embedding(50, 8), 2, callback=callback
        )
        model.fit(tokens, labels, batch_size=200, validation_split=0.3, verbose=0)
        model.evaluate(tokens[:200], labels[:200], batch_size=200, verbose=0)

    run = capture.open(session.path)
    print(run.rows("attention").sel(mode="eval"))
    return run, model, tokens


if __name__ == "__main__":
    main(callback=(lambda record: breakpoint()) if "--debug" in sys.argv else None)
