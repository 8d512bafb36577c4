"""What a test needs of TensorFlow or JAX beyond `keras.ops`, for the one that Keras is on."""

import keras
import pytest

NAME = keras.backend.backend()
only_jax = pytest.mark.skipif(NAME != "jax", reason="TensorFlow has no such thing")

if NAME == "jax":
    import jax

    jit, traced, grad, remat = jax.jit, jax.jit, jax.grad, jax.checkpoint
else:
    import tensorflow as tf

    # TensorFlow can't compile the gradient of Keras's `scan`, so that is only traced.
    traced, remat = tf.function, tf.recompute_grad

    def jit(function):
        return tf.function(function, jit_compile=True)

    def grad(function):
        def gradient(x, *more):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = function(x, *more)
            return tape.gradient(loss, x)

        return gradient
