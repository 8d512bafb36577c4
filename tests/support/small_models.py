"""Models whose figures can be worked out by hand."""

import numpy as np

ONE, ZERO = np.ones((1, 1), "float32"), np.zeros((1, 1), "float32")


def scale(keras, kernel=1.0, name="d", shape=(1,), **input_options):
    """A model of one layer that multiplies by `kernel`."""
    initializer = keras.initializers.Constant(kernel)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=initializer, name=name)
    return keras.Sequential([keras.Input(shape, **input_options), layer])


def kernel_of(model):
    return model.get_weights()[0].item()
