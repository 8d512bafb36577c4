"""Grad-CAM on ResNet50, from stored activations and gradients, with no edit to the model.

Pass `imagenet` to download trained weights; without it they are random, and so is the map.
"""

import sys

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_sample_image

import capture

LAYER = "conv5_block3_out"


def main(weights=None, path=None, size=224):
    model = keras.applications.ResNet50(
        weights=weights, input_shape=(size, size, 3), classifier_activation=None
    )
    image = keras.applications.resnet50.preprocess_input(
        tf.image.resize(load_sample_image("flower.jpg")[None], (size, size))
    )

    @tf.function
    def explain(image):
        with tf.GradientTape() as tape:
            top_score = tf.reduce_max(model(image))
        tape.gradient(top_score, model.layers[-1].weights)  # any backward pass will do

    with capture.session(path) as session:
        capture.watch(model, LAYER, what=("output", "output_grad"), dims=("example", "y", "x", "channel"))
        explain(image)

    run = capture.open(session.path)
    activations, gradients = run.rows(f"{LAYER}/output"), run.rows(f"{LAYER}/output/grad")
    heat = (gradients.values.mean((1, 2), keepdims=True) * activations.values).sum(-1).clip(0)[0]
    print(np.round(heat / max(heat.max(), 1e-30), 2))
    return heat, model, image


if __name__ == "__main__":
    main(*sys.argv[1:])
