"""Finds where a model's port to JAX parts from its TensorFlow original: `python examples/port.py [FOLDER]`."""

import os
import subprocess
import sys

import numpy as np

import capture


def train(path):
    import keras

    if keras.backend.backend() == "jax":
        import jax

        gelu = jax.nn.gelu  # the mistake: by default JAX's is an approximation, and TensorFlow's is exact
    else:
        import tensorflow as tf

        gelu = tf.nn.gelu
    layers = keras.layers
    parts = [layers.Dense(8, name="up"), layers.Activation(gelu, name="gelu"), layers.Dense(1, name="down")]
    model = keras.Sequential([keras.Input((4,)), *parts])
    model.compile("sgd", "mse")

    # A seed gives other numbers on each back end, so NumPy makes the weights and the order of the data.
    random = np.random.default_rng(0)
    model.set_weights([random.normal(size=weight.shape) for weight in model.get_weights()])
    x = random.normal(size=(64, 4))
    with capture.session(path, if_exists="overwrite"):
        capture.watch(model, what=("output", "weight", "weight_grad"))
        model.fit(x, x.sum(1), batch_size=16, shuffle=False, verbose=0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2])
    else:
        runs = {name: f"{(sys.argv[1:] or ['runs'])[0]}/port-{name}" for name in ("tensorflow", "jax")}
        for name, path in runs.items():  # a process has only one back end
            command = [sys.executable, __file__, "--train", path]
            subprocess.run(command, env=os.environ | {"KERAS_BACKEND": name}, check=True)
        print(capture.diff(*runs.values()))
