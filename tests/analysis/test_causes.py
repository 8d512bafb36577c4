"""With `what="health"`, the first finding of a model that really trains with a fault names its cause and its layer."""

import linecache

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.layers import Dense
from keras.optimizers import SGD, Adam

import capture

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1024, 8)).astype("f4")
Y = X[:, :1] + X[:, 1:2] / 2
SIGNS = (Y > 0).astype("f4")
CLASSES = X[:, :3].argmax(axis=1)
SPARSE = "sparse_categorical_crossentropy"
slow = pytest.mark.slow


def net(*tail, first=(), shape=(8,)):
    return keras.Sequential([keras.Input(shape), *first, Dense(16, "relu", name="hidden"), *tail])


def fit(model, loss="mse", x=X, y=Y, optimizer=None, **options):
    model.compile(optimizer or Adam(0.01), loss)
    capture.watch(model, what="health")
    model.fit(x, y, verbose=0, **{"epochs": 2, "shuffle": False, **options})


def verdict(path, train):
    keras.utils.set_random_seed(0)
    with capture.session(path, on_nonfinite="ignore"):
        train()
    return capture.check(path)


def out(units=1, activation=None):
    return Dense(units, activation, name="out")


class Squash(layers.Layer):
    def call(self, x):
        return x / keras.ops.sqrt(1 + x * x)


class Softmaxes(layers.Layer):
    def call(self, x):
        return keras.ops.softmax(keras.ops.softmax(10 * x))


class AlwaysDrops(layers.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.dense, self.dropout = Dense(16, name="dense"), layers.Dropout(0.5, name="drop")

    def call(self, x):
        return self.dropout(self.dense(x), training=True)


class AlwaysNormalizes(layers.BatchNormalization):
    def call(self, x):
        return super().call(x, training=True)


def by_hand(model, loss_of, *, weights=None, steps=60):
    optimizer = Adam(0.01)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x))
        trained = weights or model.trainable_weights
        optimizer.apply(tape.gradient(loss, trained), trained)

    capture.watch(model, what="health")
    for number in range(steps):
        with capture.step():
            step(X[number % 32 :: 32], Y[number % 32 :: 32])


def squared(y, output):
    return tf.reduce_mean((y - output) ** 2)


def forgotten_layer():
    model = net(out())
    by_hand(model, squared, weights=model.layers[-1].trainable_weights)


def cut_gradient():
    stack = [Dense(8, kernel_initializer="orthogonal", name=f"d{number}") for number in range(12)]
    stack.insert(7, layers.Lambda(keras.ops.stop_gradient, output_shape=(8,), name="cut"))
    fit(net(out(), first=stack))


def rounded_gradient():
    class Rounded(Dense):
        def call(self, x):
            return keras.ops.sign(super().call(x))

    fit(net(out(), first=[Dense(8, name="before"), Rounded(8, name="rounded")]))


def lagging_statistics():
    x, y = np.tile(np.float32([[99], [101]]), (256, 1)), np.tile(np.float32([0, 1]), 256)
    model = net(out(1, "sigmoid"), first=[layers.BatchNormalization(name="norm")], shape=(1,))
    fit(model, "binary_crossentropy", x, y, epochs=6, validation_data=(x, y), validation_batch_size=512)


def padded(*tail):
    tokens = np.random.default_rng(1).integers(1, 9, (512, 6)) * (np.arange(6) < 4)
    embedding = layers.Embedding(9, 8, mask_zero=True)
    model = keras.Sequential([keras.Input((6,), dtype="int32"), embedding, *tail, out()])
    fit(model, x=tokens, y=tokens.mean(axis=1) - 3, epochs=4)


def large_targets(rate):
    fit(net(out()), y=500 + 100 * Y, optimizer=Adam(rate), epochs=5)


def thawed_with_no_compile():
    model = net(out())
    model.layers[0].trainable = False
    fit(model, epochs=1)
    model.layers[0].trainable = True
    model.fit(X, Y, verbose=0)


def bad_batch():
    y = Y.copy()
    y[25 * 32 : 26 * 32] = 100
    fit(net(out()), y=y, epochs=1)


def shuffled_after_training():
    """Each pass takes another part of the data, as when `take` and `skip` follow `shuffle`."""
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(1024)
    fit(net(out()), x=data.skip(256).batch(32), y=None, validation_data=data.take(256).batch(32))


def half_dead():
    """One ReLU can't give both sides of the absolute value."""
    narrow = Dense(2, "relu", bias_initializer=keras.initializers.Constant([0, -9]), name="narrow")
    fit(keras.Sequential([keras.Input((8,)), narrow, out()]), y=np.abs(X[:, :1]))


TRIED = set()


def fault(rule, layer, words, train):
    """`make test` has the first of each rule."""
    marks = [slow] * (rule in TRIED)
    TRIED.add(rule)
    return pytest.param(rule, layer, words, train, id=f"{rule}: {words}", marks=marks)


def mismatch(words, train, layer="out"):
    return fault("output-mismatch", layer, words, train)


LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
FAULTS = [
    mismatch("always gives 1", lambda: fit(net(out(1, "softmax")))),
    mismatch("sigmoid gives only 0 to 1", lambda: fit(net(out(1, "sigmoid")))),
    mismatch("relu gives nothing below 0", lambda: fit(net(out(1, "relu")))),
    mismatch("It gives only -1 to 1", lambda: fit(net(out(), Squash(name="own")), y=9 * Y), layer="own"),
    mismatch("takes them for probabilities", lambda: fit(net(out(3)), SPARSE, y=CLASSES)),
    mismatch("takes them for logits", lambda: fit(net(out(3, "softmax")), LOGITS, y=CLASSES)),
    mismatch(
        "followed by a softmax", lambda: fit(net(out(3, "softmax"), layers.Softmax()), SPARSE, y=CLASSES)
    ),
    mismatch(
        "given probabilities",
        lambda: fit(net(out(3), Softmaxes(name="own")), SPARSE, y=CLASSES),
        layer="own",
    ),
    mismatch(
        "needs targets from 0 to 1",
        lambda: fit(net(out(1, "sigmoid")), "binary_crossentropy", y=2 * SIGNS - 1),
    ),
    mismatch("same for any output", lambda: fit(net(out(1, "sigmoid")), "categorical_crossentropy", y=SIGNS)),
    mismatch("gives 3 numbers where the targets have 1", lambda: fit(net(out(3)))),
    mismatch("comes last", lambda: fit(net(out(), layers.Dropout(0.5, name="drop"))), layer="drop"),
    mismatch(
        "of the logits",
        lambda: fit(net(out(3), layers.Dropout(0.5, name="drop"), layers.Softmax()), SPARSE, y=CLASSES),
        layer="drop",
    ),
    mismatch("outputs sum to between", lambda: fit(net(out(3, "sigmoid")), SPARSE, y=CLASSES, epochs=1)),
    fault(
        "poor-initialization",
        "zeros",
        "starts at 0 and stays there",
        lambda: fit(net(Dense(8, "relu", kernel_initializer="zeros", name="zeros"), out()), epochs=1),
    ),
    fault("dead-units", "narrow", "1 of 2 units", half_dead),
    fault(
        "broadcast-loss", "out", "to (32, 32)", lambda: by_hand(net(out()), lambda y, p: squared(y[:, 0], p))
    ),
    fault("broadcast-loss", "out", "(32,)", lambda: fit(net(out()), lambda y, p: (y[:, 0] - p) ** 2)),
    mismatch("the shape (32, 4, 1)", lambda: fit(net(layers.Reshape((4, 4)), out()))),
    fault("input-scale", "hidden", "a size of about 1", lambda: fit(net(out()), x=300 * X + 500)),
    fault("input-scale", "hidden", "vary by only", lambda: fit(net(out()), x=X / 1e4)),
    fault(
        "no-signal",
        "out",
        "a constant prediction gets 0.69",
        lambda: fit(
            net(out(1, "sigmoid")), "binary_crossentropy", X, RANDOM.permutation(SIGNS), SGD(0.05), epochs=7
        ),
    ),
    fault("no-gradient", "cut", "'d6' gets none, nor do 6 before it", cut_gradient),
    fault("no-gradient", "rounded", "gets no gradient, nor does the one", rounded_gradient),
    fault("no-gradient", "hidden", "no optimizer is given", forgotten_layer),
    fault("no-gradient", "hidden", "between two calls of fit", thawed_with_no_compile),
    fault("wrong-mode", "norm", "moving statistics lag", lagging_statistics),
    fault(
        "wrong-mode",
        "drop",
        "drops nothing",
        lambda: by_hand(net(layers.Dropout(0.5, name="drop"), out()), squared),
    ),
    fault(
        "wrong-mode",
        "norm",
        "never leave",
        lambda: by_hand(net(layers.BatchNormalization(name="norm"), out()), squared),
    ),
    fault(
        "wrong-mode",
        "block/drop",
        "in validation too",
        lambda: fit(net(AlwaysDrops(), out()), validation_split=0.2),
    ),
    fault(
        "wrong-mode",
        "norm",
        "change during validation",
        lambda: fit(net(AlwaysNormalizes(name="norm"), out()), validation_split=0.2),
    ),
    fault(
        "eval-skew",
        "hidden",
        "in validation",
        lambda: fit(net(out()), x=X[:768], y=Y[:768], validation_data=(255 * X[768:], Y[768:])),
    ),
    fault("data-leak", None, "validation examples are among", shuffled_after_training),
    fault(
        "mask-dropped",
        "conv",
        "33% of the positions",
        lambda: padded(layers.Conv1D(4, 3, name="conv"), layers.GlobalAveragePooling1D()),
    ),
    fault("loss-spike", None, "The loss jumps", bad_batch),
    mismatch("The targets have a size", lambda: large_targets(1e-3)),
    fault("update-ratio", "out", "No step changes any weight", lambda: large_targets(1e-7)),
]


@pytest.mark.parametrize(("rule", "layer", "words", "train"), FAULTS)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::SyntaxWarning")  # Keras's own, of some of these
def test_the_first_finding_names_the_cause(path, rule, layer, words, train):
    findings = verdict(path, train)
    assert findings, findings.unjudged
    first = findings[0]
    assert (first.rule, first.layer, first.cause) == (rule, layer, None), str(findings)
    assert words in first.message
    assert first.advice
    if layer is not None:
        file, line = first.source.split(":")
        assert file == __file__
        assert linecache.getline(file, int(line)).strip().startswith(first.code.partition('"')[0])
    if rule == "loss-spike":
        assert first.step == 25


def one_hard_example():
    y = Y.copy()
    y[200] += 8
    fit(net(out()), x=X[:400], y=y[:400], optimizer=SGD(0.02), batch_size=1, epochs=1)


def duplicates():
    x = X.copy()
    x[768:820] = x[:52]
    fit(net(out()), x=x, y=x[:, :1], validation_split=0.25, epochs=3)


#: The rule that sees a sign of a fault, its reason for doubt, and the training.
DOUBTS = [
    ("no-signal", "a slow start", lambda: fit(net(out()), y=RANDOM.permutation(Y))),
    (
        "update-ratio",
        "the steps have shrunk",
        lambda: fit(net(out()), y=3 * Y + 20 + 3 * X[::-1, :1], optimizer=SGD(0.02)),
    ),
    (
        "poor-initialization",
        "the model learns",
        lambda: fit(
            net(Dense(4, "relu", kernel_initializer=keras.initializers.Constant(0.1)), out()),
            y=Y + X[::-1, :1] / 2,
            epochs=3,
        ),
    ),
    ("loss-spike", "made up for it", one_hard_example),
    ("data-leak", "may be duplicates", duplicates),
]


@pytest.mark.parametrize(
    ("rule", "reason", "train"),
    [pytest.param(*one, id=one[0], marks=[slow] * (place > 1)) for place, one in enumerate(DOUBTS)],
)
def test_a_sign_that_may_be_harmless_accuses_nobody(path, rule, reason, train):
    findings = verdict(path, train)
    assert (findings.verdict, findings) == ("unknown", []), str(findings)
    assert reason in findings.unjudged[rule]
    assert f"In doubt: {rule}" in str(findings)


@slow
def test_a_model_that_hardly_beats_a_constant_is_not_called_healthy(path):
    y = Y / 3 + np.random.default_rng(1).normal(size=Y.shape).astype("f4") * 1.3 + 2
    findings = verdict(path, lambda: fit(net(out()), y=y, optimizer=SGD(0.01)))
    assert findings.verdict == "unknown", str(findings)
    assert "% of that of a constant prediction" in findings.unjudged["stalled-loss"]


@slow
def test_a_model_that_learns_after_its_last_sample_is_judged_by_its_end(path):
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([49], [1e-3, 0.1])
    findings = verdict(path, lambda: fit(net(out()), optimizer=SGD(rate)))
    assert findings.verdict == "healthy", str(findings)


def frozen_layer():
    model = net(Dense(16, "relu"), out())
    model.layers[0].trainable = False
    fit(model)


def lora():
    model = net(out())
    model.layers[0].enable_lora(2)
    fit(model)


def missing_targets():
    known = np.arange(len(Y)) % 5 > 0
    fit(net(out()), y=np.where(known[:, None], Y, -999), sample_weight=known.astype("f4"), epochs=4)


def rare_class():
    y = (X[:, 0] + X[::-1, 1] / 2 > 1.4).astype("f4")
    weights = {0: 1, 1: 1 / y.mean()}
    fit(net(out(1, "sigmoid")), "binary_crossentropy", y=y, class_weight=weights, batch_size=128, epochs=30)


def padded_targets():
    tokens = np.random.default_rng(1).integers(1, 9, (512, 6)) * (np.arange(6) < 3)
    model = keras.Sequential(
        [keras.Input((6,), dtype="int32"), layers.Embedding(9, 8, mask_zero=True), out()]
    )
    fit(model, x=tokens, y=np.where(tokens, tokens / 4 - 1, -999)[..., None], epochs=5)


def fine_tuning():
    model = net(out())
    for trainable in (False, True):
        model.layers[0].trainable = trainable
        fit(model)


def refit_on_all_data():
    model = net(out())
    fit(model, validation_split=0.25)
    model.fit(X, Y, epochs=8, verbose=0)


HEALTHY = {
    "a frozen layer": frozen_layer,
    "LoRA": lora,
    "accumulated gradients": lambda: fit(
        net(out()), optimizer=Adam(0.02, gradient_accumulation_steps=25), epochs=12
    ),
    "one batch": lambda: fit(net(out()), x=X[:64], y=Y[:64], batch_size=64, epochs=60),
    "sequences of one step": lambda: fit(
        net(layers.Reshape((1, 16)), layers.SimpleRNN(4), out()), y=Y + X[::-1, :1]
    ),
    "targets that have no weight": missing_targets,
    "class weights": rare_class,
    "targets that are masked": padded_targets,
    "fine-tuning": fine_tuning,
    "a refit on all the data": refit_on_all_data,
    "a mask that is kept": lambda: padded(layers.GlobalAveragePooling1D()),
    "validation": lambda: fit(
        net(layers.BatchNormalization(), layers.Dropout(0.1), out(3)),
        LOGITS,
        y=CLASSES,
        validation_split=0.2,
        epochs=4,
    ),
    "few possible inputs": lambda: fit(
        net(out()), x=np.sign(X[:, [0, 1] * 4]), y=np.sign(X[:, :1]), validation_split=0.2, epochs=3
    ),
}


@pytest.mark.parametrize(
    "name", [*list(HEALTHY)[:4], *(pytest.param(one, marks=slow) for one in list(HEALTHY)[4:])]
)
def test_these_are_healthy(path, name):
    findings = verdict(path, HEALTHY[name])
    assert findings.verdict == "healthy", str(findings)


@pytest.mark.parametrize("name", list(HEALTHY)[:4])
@slow
def test_they_have_no_finding_with_every_value_either(path, name, monkeypatch):
    watch = capture.watch
    what = ("input", "output", "weight", "weight_grad", "update", "batch")
    monkeypatch.setattr(capture, "watch", lambda model, **_: watch(model, what=what))
    assert verdict(path, HEALTHY[name]) == []


@slow
@pytest.mark.parametrize("restore", [False, True])
def test_overfitting_is_no_fault_if_the_best_weights_are_restored(path, restore):
    stop = keras.callbacks.EarlyStopping(patience=15, restore_best_weights=restore)
    data = {"x": X[:96], "y": (Y + X[::-1, :1])[:96], "validation_split": 0.5}
    findings = verdict(path, lambda: fit(net(Dense(64, "relu"), out()), callbacks=[stop], epochs=60, **data))
    assert [one.rule for one in findings] == ["overfitting"] * (not restore)


def test_the_advice_has_the_rate_of_the_optimizer_at_fault(path):
    def train():
        model, optimizers = net(out()), [Adam(3e-4), Adam(5.0)]

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = squared(y, model(x))
            parts = [layer.trainable_weights for layer in model.layers]
            for optimizer, gradients, weights in zip(
                optimizers, tape.gradient(loss, parts), parts, strict=True
            ):
                optimizer.apply(gradients, weights)

        capture.watch(model, what="health")
        for number in range(30):
            capture.step()(step)(X[number::32], Y[number::32])

    first = verdict(path, train)[0]
    assert (first.rule, first.layer) == ("update-ratio", "out")
    assert "from 5 to 0.05" in first.advice
