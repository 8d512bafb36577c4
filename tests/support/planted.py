"""Models that go wrong at a known op, line and example. A comment with a fault's name marks its line."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tensorflow as tf

STEP, ROW, BATCH = 3, 5, 8


def line_of(mark):
    (number,) = (
        n for n, line in enumerate(Path(__file__).read_text().splitlines(), 1) if line.endswith(f"# {mark}")
    )
    return f"{__file__}:{number}"


def square_root(x):
    return (x + 1e-6) / (tf.sqrt(tf.reduce_sum(x * x, -1, keepdims=True)) + 1e-6)  # sqrt


def norm(x):
    return x + tf.reduce_sum(x * x, -1, keepdims=True) ** 0.5  # norm


def where_trap(x):
    size = tf.reduce_sum(x * x, -1, keepdims=True)
    logarithm = tf.math.log(size)  # where
    return x * tf.where(size > 0, logarithm, 0.0)


def half(x):
    small = tf.cast(x, tf.float16)
    return tf.cast(small * small, tf.float32)  # float16


def masked(x):
    mask = tf.where(tf.not_equal(x, 0) & (tf.range(4) > 0), 0.0, -np.inf)
    return tf.nn.softmax(x + mask)  # softmax


@tf.function
def inner(x):
    return tf.math.rsqrt(tf.reduce_sum(x * x, -1, keepdims=True))  # nested


def nested(x):
    return x * inner(x)


@dataclass
class Fault:
    op: str
    phase: str
    layer: str | None
    mark: str | None
    function: object = tf.identity
    value: float = 0.0  # of the example at fault
    step: int = STEP
    examples: list = field(default_factory=lambda: [ROW])


FAULTS = {
    "sqrt": Fault("SqrtGrad", "backward", "odd", "sqrt", square_root),
    "norm": Fault("Pow", "backward", "odd", "norm", norm),
    "where": Fault("Reciprocal", "backward", "odd", "where", where_trap),
    "float16": Fault("Mul", "forward", "odd", "float16", half, 3e3),
    "softmax": Fault("Softmax", "forward", "odd", "softmax", masked),
    "nested": Fault("Rsqrt", "forward", "odd", "nested", nested),
    "input": Fault("Input", "input", None, None, value=np.nan),
    "label": Fault("SparseSoftmaxCrossEntropyWithLogits", "forward", None, None, value=1.0),
    "id": Fault("GatherV2", "forward", "words", None, value=50),
    "rnn": Fault("Log", "forward", "rnn/cell", "rnn"),
    "epsilon": Fault("RealDiv", "update", "first", None, step=0, examples=[]),
    "variance": Fault("Rsqrt", "forward", "frozen", None, value=1.0, step=0, examples=[]),
}


def data(name, steps=6):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(1, 2, (steps * BATCH, 4)).astype("float32"), rng.integers(0, 3, steps * BATCH)
    if name in FAULTS:
        x[STEP * BATCH + ROW] = FAULTS[name].value
    if name == "label":
        y[STEP * BATCH + ROW] = 7
    if name == "epsilon":
        x[:, 0] = 0  # so a row of the kernel has no gradient
    return x, y


def build(keras, name, dropout=False, **options):
    layers = keras.layers

    class Odd(layers.Layer):
        def call(self, x):
            return (FAULTS[name].function if name in FAULTS else masked)(x)

    class Cell(layers.Layer):
        state_size = 1

        def call(self, x, states):
            state = 0.5 * states[0] + tf.math.log(x * x)  # rnn
            return state, [state]

    first = layers.Dense(4, use_bias=False, name="first", dtype="float32")
    stack = [first, Odd(name="odd", dtype="float32")]
    if name == "id":
        stack = [layers.Embedding(5, 2, name="words"), layers.Flatten()]
    elif name == "rnn":
        stack = [first, layers.Reshape((4, 1)), layers.RNN(Cell(name="cell"), name="rnn")]
    elif name == "variance":
        negative = keras.initializers.Constant(-1.0)
        stack = [
            first,
            layers.BatchNormalization(moving_variance_initializer=negative, trainable=False, name="frozen"),
        ]
    stack += [layers.Dropout(0.3)] * dropout
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(3, name="head")])
    optimizer = keras.optimizers.Adam(0.01, epsilon=0 if name == "epsilon" else 1e-7)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model


def hand_written(model, strategy=None, **options):
    loss_of, optimizer = model.loss, model.optimizer

    def step(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = (
                loss_of(y, logits)
                if strategy is None
                else tf.nn.compute_average_loss(loss_of.call(y, logits))
            )
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        )
        return loss

    if strategy is None:
        return tf.function(step, **options)
    return tf.function(lambda x, y: strategy.reduce("SUM", strategy.run(step, (x, y)), axis=None))
