"""The models that `training.py` trains, each on one batch that repeats."""

import itertools

import keras
import tensorflow as tf
from keras import layers

ON_JAX = keras.backend.backend() == "jax"


def cnn():
    """Three blocks with batch normalization, on 32 images of 32 by 32."""
    x = images = keras.Input((32, 32, 3))
    for filters in (32, 64, 128):
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        x = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization()(x)))
    logits = layers.Dense(10)(layers.Dense(128, "relu")(layers.Flatten()(x)))
    batch = tf.random.normal((32, 32, 32, 3)), tf.range(32) % 10
    return keras.Model(images, logits), keras.optimizers.Adam(1e-4), batch


def transformer():
    """A language model of two blocks of width 128, on 16 texts of 64 tokens."""
    tokens = keras.Input((64,), dtype="int32")
    x = layers.Embedding(1000, 128)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    texts = tf.random.uniform((16, 65), maxval=1000, dtype=tf.int32)
    return (
        keras.Model(tokens, layers.Dense(1000)(x)),
        keras.optimizers.Adam(1e-4),
        (texts[:, :-1], texts[:, 1:]),
    )


def resnet50():
    """On 4 images of 96 by 96, so that its 25 million weights are much of the work."""
    model = keras.applications.ResNet50(weights=None, input_shape=(96, 96, 3), classifier_activation=None)
    return model, keras.optimizers.SGD(1e-4), (tf.random.normal((4, 96, 96, 3)), tf.range(4))


MODELS = {"cnn": cnn, "transformer": transformer, "resnet50": resnet50}


def build(name, *, jit_compile, kind=keras.Model):
    """A compiled model and its dataset, in which the size of a batch is left unknown, as it is in most programs."""
    keras.utils.set_random_seed(0)
    model, optimizer, batch = MODELS[name]()
    model = kind(model.input, model.output)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True), jit_compile=jit_compile)
    return model, endless(tf.data.Dataset.from_tensor_slices(batch).batch(len(batch[0])).cache())


def endless(data):
    """With autotuning, the end of `fit` waits for a thread that sleeps ever longer, which rounds its time up."""
    if ON_JAX:  # which would copy each batch from TensorFlow
        batch = [keras.ops.convert_to_tensor(part.numpy()) for part in next(iter(data))]
        return (tuple(batch) for _ in itertools.count())
    options = tf.data.Options()
    options.autotune.enabled = False
    return data.repeat().with_options(options)


# Dense layers, whose steps are so short that the host's work shows.

SIZES = {"small": (64, 32), "medium": (256, 128)}  # width, batch
LAYERS = 8


class Net(keras.Model):
    """Gives `look` the name and the output of each layer."""

    def __init__(self, width, look):
        super().__init__()
        seeded = [keras.initializers.HeNormal(seed) for seed in range(LAYERS)]
        self.stack = [keras.layers.Dense(width, "relu", kernel_initializer=one) for one in seeded]
        self.look = look
        for layer in self.stack:
            layer.build((None, width))
        self.built = True

    def call(self, x):
        for index, layer in enumerate(self.stack):
            x = layer(x)
            self.look(f"dense_{index}", x)
        return x
