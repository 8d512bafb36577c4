"""Real models on real data, with a loss spike planted at a known step or with none."""

import pydoc_data.topics
from typing import NamedTuple

import numpy as np
import sklearn.datasets
import tensorflow as tf

BATCH, STEPS = 32, 170
#: Just after the state has been copied, so that what came before lies in an earlier window.
STEP = 130


class Job(NamedTuple):
    model: object
    data: list  # inputs, targets and perhaps weights, in the order of the steps
    callbacks: list = ()
    batch: int = BATCH

    def fit(self, **options):
        x, y, *weights = self.data
        options = {"batch_size": self.batch, "shuffle": False, "callbacks": list(self.callbacks), **options}
        return self.model.fit(x, y, sample_weight=weights[0] if weights else None, verbose=0, **options)


def digits(count=STEPS * BATCH, seed=0):
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    rows = np.random.default_rng(seed).integers(len(labels), size=count)
    return [(images[rows] / 16).astype("float32").reshape(-1, 8, 8, 1), labels[rows]]


def cnn(keras, optimizer=None, *, normalized=False, dropout=0.0, **options):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(8, 3, activation="relu", name="conv"),
            *([layers.BatchNormalization(name="norm")] if normalized else []),
            layers.Flatten(name="flat"),
            layers.Dense(32, activation="relu", name="hidden"),
            *([layers.Dropout(dropout, name="drop")] if dropout else []),
            layers.Dense(10, name="logits", dtype="float32"),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.Adam(0.005), loss, **{"jit_compile": False, **options})
    return model


def text(count=STEPS * BATCH):
    """Pieces of Python's own help, as bytes, each with the bytes that follow."""
    whole = np.frombuffer("".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore"), np.uint8)
    pieces = whole[np.random.default_rng(0).integers(len(whole) - 17, size=(count, 1)) + np.arange(17)]
    return [pieces[:, :-1].astype("int32"), pieces[:, 1:].astype("int32")]


def language_model(keras):
    layers = keras.layers
    tokens = keras.Input((16,), dtype="int32")
    h = layers.Embedding(128, 32, name="embed")(tokens)
    h = h + layers.MultiHeadAttention(2, 16, name="attention")(h, h, use_causal_mask=True)
    model = keras.Model(tokens, layers.Dense(128, name="logits")(layers.LayerNormalization(name="norm")(h)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss, jit_compile=False)
    return model


def at_step(keras, step, act):
    return keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs=None: act() if batch == step else None
    )


def rows(*examples):
    return STEP * BATCH + np.array(examples or range(BATCH))


# Each of these gives a job, and the phase, the examples and the layer that are to blame for its spike.


def wrong_labels(keras, examples=(3, 4, 10, 17, 18, 25, 30), **options):
    x, y = digits()
    y[rows(*examples)] = (y[rows(*examples)] + 5) % 10
    return Job(cnn(keras, **options), [x, y]), "input", list(examples or range(BATCH)), None


def shifted_labels(keras):
    return wrong_labels(keras, ())


def corrupt_image(keras, **options):
    x, y = digits()
    x[rows(7)] = np.random.default_rng(1).uniform(0, 255, (8, 8, 1))
    return Job(cnn(keras, **options), [x, y]), "input", [7], "conv"


def corrupt_image_under_batch_normalization(keras):
    return corrupt_image(keras, normalized=True)


def unscaled_input(keras):
    """As another loader gives them: dark on light, and up to 255."""
    x, y = digits()
    x[rows(5, 20)] = 255 * (1 - x[rows(5, 20)])
    return Job(cnn(keras), [x, y]), "input", [5, 20], "conv"


def huge_sample_weight(keras):
    x, y = digits()
    weights = np.ones(len(y), "float32")
    weights[rows(12)] = 1e6
    return Job(cnn(keras), [x, y, weights]), "input", [12], None


def repeated_token(keras):
    x, y = text()
    x[rows(*range(8, 16))] = y[rows(*range(8, 16))] = ord("Q")
    return Job(language_model(keras), [x, y]), "input", list(range(8, 16)), None


def learning_rate_set_by_a_callback(keras):
    model = cnn(keras)
    jump = at_step(keras, STEP, lambda: model.optimizer.learning_rate.assign(0.3))
    return Job(model, digits(), [jump]), "update", [], ...


def learning_rate_in_a_schedule(keras):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([STEP - 1], [0.005, 0.3])
    return Job(cnn(keras, keras.optimizers.Adam(schedule)), digits()), "update", [], ...


def reset_optimizer(keras):
    """As a restart that restores the weights and the count of steps, and not the second moments."""
    model = cnn(keras, keras.optimizers.Adam(0.01))

    def reset():
        for slot in model.optimizer._velocities:
            slot.assign(tf.zeros_like(slot))

    return Job(model, digits(), [at_step(keras, STEP, reset)]), "update", [], ...


PLANTED = [
    wrong_labels,
    shifted_labels,
    corrupt_image,
    corrupt_image_under_batch_normalization,
    unscaled_input,
    huge_sample_weight,
    repeated_token,
    learning_rate_set_by_a_callback,
    learning_rate_in_a_schedule,
    reset_optimizer,
]


# Each of these trains with no spike.


def batches_of_two(keras):
    Job(cnn(keras), digits(2000), batch=2).fit()


def batches_of_eight(keras):
    Job(cnn(keras), digits(12_000), batch=8).fit()


def warm_restarts(keras):
    schedule = keras.optimizers.schedules.CosineDecayRestarts(0.01, 100, t_mul=1.0)
    Job(cnn(keras, keras.optimizers.Adam(schedule)), digits(500 * BATCH)).fit()


def shuffled_epochs_that_end_in_one_example(keras):
    Job(cnn(keras), digits(30 * BATCH + 1)).fit(
        epochs=15, shuffle=True, validation_data=tuple(digits(100, 1))
    )


def another_dataset(keras):
    model, (x, y) = cnn(keras), digits()
    Job(model, [x, y]).fit()
    Job(model, [x.transpose(0, 2, 1, 3), y]).fit()


def dropout_and_batch_normalization(keras):
    Job(cnn(keras, normalized=True, dropout=0.5), digits(500 * BATCH)).fit()


def plain_momentum(keras):
    Job(cnn(keras, keras.optimizers.SGD(0.05, 0.9)), digits(500 * BATCH)).fit()


def warm_up(keras):
    schedule = keras.optimizers.schedules.CosineDecay(0.0, 300, warmup_target=0.01, warmup_steps=100)
    Job(cnn(keras, keras.optimizers.Adam(schedule)), digits(400 * BATCH)).fit()


def language(keras):
    Job(language_model(keras), text(300 * BATCH)).fit()


def regression(keras):
    x, y = sklearn.datasets.load_diabetes(return_X_y=True)
    model = keras.Sequential([keras.Input((10,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    Job(model, [x, y], batch=8).fit(epochs=15, shuffle=True)


HEALTHY = [
    another_dataset,
    shuffled_epochs_that_end_in_one_example,
    batches_of_two,
    batches_of_eight,
    warm_restarts,
    dropout_and_batch_normalization,
    plain_momentum,
    warm_up,
    language,
    regression,
]
