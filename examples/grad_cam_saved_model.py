"""Grad-CAM inside a loaded SavedModel, with no Keras model and none of its source."""

import tempfile

import keras
import numpy as np
import tensorflow as tf

import capture


def export(folder):
    """Stands in for a model that someone has sent you."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    convolutions = [layers.Conv2D(8, 3, 2, activation="relu", name=f"conv_{n}") for n in range(2)]
    model = keras.Sequential(
        [keras.Input((32, 32, 3)), *convolutions, layers.GlobalAveragePooling2D(), layers.Dense(5)]
    )
    model.export(folder, verbose=False)
    return model


def grad_cam(folder, images):
    loaded = tf.saved_model.load(folder)

    @tf.function
    def backward(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            score = tf.reduce_max(loaded.serve(images), axis=1)
        return tape.gradient(score, images)

    last = capture.tensors(backward, images).query("op == 'Relu'")["name"].iloc[-1]
    with capture.session("memory://") as session:
        capture.watch_ops(backward, last, grad=True)
        backward(images)
    activations, gradients = (session.run.rows(name).values for name in (last, f"{last}/grad"))
    return np.maximum(np.einsum("nyxc,nc->nyx", activations, gradients.mean((1, 2))), 0)


def main():
    images = tf.random.stateless_uniform((2, 32, 32, 3), (0, 0))
    with tempfile.TemporaryDirectory() as folder:
        model = export(folder)
        heat = grad_cam(folder, images)
    print(heat[0].round(4))
    return heat, model, images


if __name__ == "__main__":
    main()
