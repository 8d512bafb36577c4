"""A watch changes no bit of the weights, but where a tap keeps Grappler from regrouping a sum or fusing ops."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from stored import assert_same_bits

import capture

X = np.random.default_rng(0).normal(size=(32, 8)).astype("float32")


@contextlib.contextmanager
def without(*passes):
    tf.config.optimizer.set_experimental_options(dict.fromkeys(passes, False))
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options(dict.fromkeys(passes, True))


def residual_block(keras):
    """Grappler turns `skip + (scaled + offset)` into `(skip + scaled) + offset`, unless the inner sum is tapped."""
    x = keras.Input((8,))
    skip = keras.layers.Dense(8, "tanh")(x)
    frozen = keras.layers.BatchNormalization(beta_initializer="random_normal", trainable=False)
    total = keras.layers.Add()([skip, frozen(keras.layers.Dense(8, use_bias=False)(skip))])
    model = keras.Model(x, total)
    model.compile("adam", "mse", jit_compile=False)
    return model


def frozen_convolution(keras):
    """With tf-keras, Grappler fuses the convolution and the normalization, unless what lies between is tapped."""
    statistics = {"moving_mean_initializer": "random_normal", "beta_initializer": "random_normal"}
    model = keras.Sequential(
        [
            keras.Input((8,)),
            keras.layers.Reshape((2, 2, 2)),
            keras.layers.Conv2D(4, 1, use_bias=False, trainable=False),
            keras.layers.BatchNormalization(**statistics, gamma_initializer="he_normal", trainable=False),
            keras.layers.Flatten(),
            keras.layers.Dense(8),
        ]
    )
    model.compile("adam", "mse", jit_compile=False)
    return model


def critic(keras):
    """As in a WGAN-GP, each gradient is a sum over several calls, and one of its terms is a second derivative."""

    class Critic(keras.Sequential):
        def train_step(self, data):
            real, fake = data
            with tf.GradientTape() as tape:
                mixed = (real + fake) / 2
                with tf.GradientTape() as inner:
                    inner.watch(mixed)
                    score = self(mixed)
                penalty = (tf.norm(inner.gradient(score, mixed), axis=1) - 1) ** 2
                loss = tf.reduce_mean(self(fake) - self(real)) + 10 * tf.reduce_mean(penalty)
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"loss": loss}

    model = Critic([keras.Input((8,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    model.compile("adam", jit_compile=False)
    return model


def trained(keras, build, path=None, what=None):
    keras.utils.set_random_seed(0)
    model = build(keras)
    with capture.session(path) if path else contextlib.nullcontext():
        if path:
            capture.watch(model, what=what)
        model.fit(X, X[::-1], batch_size=16, epochs=4, shuffle=False, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


@pytest.mark.parametrize(
    ("keras", "build", "rewrite"),
    [
        ("keras", residual_block, "arithmetic_optimization"),
        ("tf_keras", residual_block, "arithmetic_optimization"),
        ("tf_keras", frozen_convolution, "remapping"),
    ],
    indirect=["keras"],
)
def test_a_tap_changes_the_rounding_only_while_grappler_rewrites(tmp_path, keras, build, rewrite):
    bare, watched = trained(keras, build), trained(keras, build, tmp_path / "on", "output")
    if rewrite == "remapping" and (watched == bare).all():
        pytest.skip("without oneDNN, this model gives the same bits fused or not")
    assert (watched != bare).any()  # or the rest shows nothing
    np.testing.assert_allclose(watched, bare, rtol=0, atol=1e-6)
    with without(rewrite):
        assert_same_bits(trained(keras, build, tmp_path / "off", "output"), trained(keras, build))


def test_watching_weights_and_batches_changes_no_bit_of_a_critic(path, keras):
    assert_same_bits(trained(keras, critic, path, ("weight", "update", "batch")), trained(keras, critic))


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize("tapped", ["a", "ab", "ac", "bc", "abc"])
def test_taps_do_not_change_the_order_of_a_sum_of_three(path, tapped, in_loop):
    x = tf.constant(X)

    def total(x):
        terms = {"a": tf.tanh(x), "b": tf.sin(x), "c": tf.exp(x)}
        return tf.add_n([capture.tap(name, term) if name in tapped else term for name, term in terms.items()])

    def loop(x):
        return tf.while_loop(lambda n, _: n < 1, lambda n, x: (n + 1, total(x)), (0, x))[1]

    bare = tf.function(loop if in_loop else total, autograph=False)(x).numpy()
    step = tf.function(lambda x: (loop if in_loop else total)(x), autograph=False)
    with capture.session(path, every=2):
        for _ in range(4):
            with capture.step():
                assert_same_bits(step(x).numpy(), bare)


@pytest.mark.parametrize("tapped", ["ab", "ac", "bc"])
def test_tapped_gradients_are_added_in_the_same_order(path, tapped):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            a, b, c = (
                capture.tap(name, x, grad=True) if name in tapped else tf.identity(x) for name in "abc"
            )
            loss = tf.tanh(a) + tf.exp(b) + tf.cos(c)
        return tape.gradient(loss, x)

    bare = tf.function(gradient, autograph=False)(tf.constant(X)).numpy()
    with capture.session(path):
        assert_same_bits(tf.function(lambda x: gradient(x), autograph=False)(tf.constant(X)).numpy(), bare)
