"""Each rule fires on a model really trained with its fault, and none on healthy ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.initializers import Constant, RandomNormal
from keras.optimizers import SGD, Adam
from private import built_in
from sklearn.datasets import load_digits

import capture

EVERYTHING = ("output", "output_grad", "weight", "weight_grad", "update", "batch")
CROSS_ENTROPY = "sparse_categorical_crossentropy"

DIGITS = load_digits()
PIXELS, LABELS = (DIGITS.data / 16).astype("f4"), DIGITS.target
X = np.random.default_rng(0).normal(size=(1024, 8)).astype("f4")
Y = np.sin(X[:, :1]) + X[:, 1:2] * X[:, 2:3] / 2 + X[:, 3:4]
NOISE = np.random.default_rng(1).normal(size=Y.shape).astype("f4")


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.mixed_precision.set_global_policy("float32")


def train(path, model, optimizer, x=X, y=Y, *, loss="mse", what=EVERYTHING, keep="values", **fit):
    model.compile(optimizer, loss)
    with capture.session(path, keep=keep, on_nonfinite="ignore"):
        capture.watch(model, what=what)
        model.fit(x, y, verbose=0, **{"epochs": 2, **fit})


def mirrored():
    # The default, collectives, gets mixed up between the strategies of one process.
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


def stack(depth=1, activation="relu", width=16, **options):
    hidden = [layers.Dense(width, activation, name=f"h{number}", **options) for number in range(depth)]
    return keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(1, name="out")])


def non_finite(path):
    x = X.copy()
    x[5 * 32 + 3, 0] = np.nan
    train(path, stack(1, "tanh"), SGD(0.05), x, what="output", shuffle=False)
    return "h0/output", 5


def exploding_gradient(path):
    train(path, stack(2, None), SGD(0.5), what="weight_grad", keep="stats")
    norms = capture.open(path).stats()
    first = norms[norms["l2"] > 100 * norms[norms["step"] == 0]["l2"].max()].iloc[0]
    return first["name"], first["step"]


def vanishing_gradient(path):
    train(path, stack(10, "sigmoid", 8), SGD(0.01), what="weight_grad", keep="stats")
    return "h0/kernel/grad", 0


def dead_units(path):
    train(path, stack(2), Adam(1.0), what="output", epochs=3)
    return "h1/output", None


def saturated_units(path):
    train(path, stack(1, "tanh"), SGD(0.01), X * 100, what="output", keep="stats")  # inputs not normalised
    return "h0/output", 0


def all_zero(path):
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dense(4, name="h0"), layers.Lambda(tf.sign), layers.Dense(1)]
    )
    train(path, model, SGD(0.01), what="weight_grad")
    return "h0/kernel/grad", 0


def unchanging(path):
    schedule = keras.optimizers.schedules.PolynomialDecay(0.05, decay_steps=10, end_learning_rate=0)
    train(path, stack(), SGD(schedule), what="weight", keep="stats")
    return "h0/kernel", 10


def update_ratio(path):
    train(path, stack(), SGD(1e-6), what=("weight", "update"))
    return None, 0


def update_ratio_high(path):
    train(path, stack(), Adam(1.0), what=("weight", "update"), keep="stats")
    return "h0/kernel/update", 0


def poor_initialization(path):
    train(
        path, stack(5, width=64, kernel_initializer=RandomNormal(stddev=1)), SGD(0.0), what="output", epochs=1
    )
    return "h3/output", 0


def poor_initialization_constant(path):
    train(path, stack(kernel_initializer=Constant(0.1)), SGD(0.01), what="weight", epochs=1)
    return "h0/kernel", 0


def stalled_loss(path):
    model = keras.Sequential([keras.Input((64,)), layers.Dense(8, "tanh"), layers.Dense(10, "softmax")])
    shuffled = np.random.default_rng(0).permutation(LABELS)
    train(path, model, SGD(1e-4), PIXELS, shuffled, loss=CROSS_ENTROPY, what="batch", batch_size=8)
    return "batch/loss", 0


def stalled_loss_after_a_fall(path):
    model = keras.Sequential([keras.Input((64,)), layers.Dense(16, "relu"), layers.Dense(10, "softmax")])
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([100, 105], [0.01, 2.0, 0.01])
    train(path, model, Adam(schedule), PIXELS, LABELS, loss=CROSS_ENTROPY, what="batch", epochs=4)
    return "batch/loss", None


def overfitting(path):
    y = Y + NOISE
    few = np.tile(np.arange(64), 10)
    validation = {"validation_data": (X[512:], y[512:]), "validation_batch_size": 512}
    train(path, stack(2, width=64), Adam(0.005), X[few], y[few], what="batch", epochs=8, **validation)
    return "batch/loss", None


def distributed(path, *, shard=True, aggregate=True):
    strategy = mirrored()
    with strategy.scope():
        model = stack()

    def batches(context):
        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)
        return data if shard else data.flat_map(lambda *batch: tf.data.Dataset.from_tensors(batch).repeat(2))

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2) / 2
        gradients = tape.gradient(loss, model.trainable_weights)
        if aggregate:
            gradients = tf.distribute.get_replica_context().all_reduce("sum", gradients)
        for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
            tf.raw_ops.AssignSubVariableOp(resource=weight.value.handle, value=0.05 * gradient)

    compiled = tf.function(lambda batch: strategy.run(step, batch))
    with capture.session(path):
        capture.watch(model, what=("input", "output", "weight"))
        for batch in strategy.distribute_datasets_from_function(batches):
            with capture.step():
                compiled(batch)


def replica_drift(path):
    distributed(path, aggregate=False)
    return "h0/kernel", 1


def duplicate_data(path):
    distributed(path, shard=False)
    return "h0/input", 0


FAULTS = {
    non_finite: "non-finite",
    exploding_gradient: "exploding-gradient",
    vanishing_gradient: "vanishing-gradient",
    dead_units: "dead-units",
    saturated_units: "saturated-units",
    all_zero: "all-zero",
    unchanging: "unchanging",
    update_ratio: "update-ratio",
    update_ratio_high: "update-ratio",
    poor_initialization: "poor-initialization",
    poor_initialization_constant: "poor-initialization",
    stalled_loss: "stalled-loss",
    stalled_loss_after_a_fall: "stalled-loss",
    overfitting: "overfitting",
    replica_drift: "replica-drift",
    duplicate_data: "duplicate-data",
}


CAUSES = (
    *("output-mismatch", "broadcast-loss", "input-scale", "no-signal", "no-gradient", "wrong-mode"),
    *("eval-skew", "data-leak", "mask-dropped", "loss-spike"),
)


def test_every_rule_has_a_faulty_model():
    elsewhere = {"cause", *CAUSES}  # in test_explain.py and test_causes.py
    assert set(FAULTS.values()) == built_in().keys() - elsewhere


@pytest.mark.parametrize("fault", FAULTS)
def test_the_rule_fires(path, fault):
    name, step = fault(path)
    findings = [finding for finding in capture.check(path) if finding.rule == FAULTS[fault]]
    assert any(name in (None, one.name) and step in (None, one.step) for one in findings), findings
    assert all(one.message and one.advice for one in findings)


def healthy_classifier(path):
    """It trains until it is sure, on two replicas."""
    with mirrored().scope():
        hidden = [layers.Dense(32, "relu"), layers.BatchNormalization(), layers.Dropout(0.1)]
        model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, "softmax")])
        train(path, model, Adam(0.003), PIXELS, LABELS, loss=CROSS_ENTROPY, epochs=6, validation_split=0.2)


def healthy_convolutions(path):
    """Under mixed precision, whose first steps overflow, with only statistics kept."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    body = [layers.Conv2D(4, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 1)), *body, layers.Dense(10, "softmax", dtype="float32")])
    optimizer = keras.optimizers.LossScaleOptimizer(SGD(0.05, momentum=0.9), initial_scale=2.0**24)
    train(path, model, optimizer, PIXELS.reshape(-1, 8, 8, 1), LABELS, loss=CROSS_ENTROPY, keep="stats")


def healthy_attention(path):
    tokens = keras.Input((8,), dtype="int32")
    hidden = layers.LSTM(16, return_sequences=True)(layers.Embedding(17, 8)(tokens))
    hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(2, 8)(hidden, hidden))
    model = keras.Model(tokens, layers.Dense(1, "sigmoid")(layers.GlobalAveragePooling1D()(hidden)))
    x, what = DIGITS.data[:, 24:32].astype("i4"), (*EVERYTHING, "attention", "state")
    train(path, model, Adam(), x, LABELS == 0, loss="binary_crossentropy", what=what, validation_split=0.2)


@pytest.mark.parametrize(
    "healthy",
    [
        healthy_convolutions,
        distributed,
        *(pytest.param(one, marks=pytest.mark.slow) for one in (healthy_classifier, healthy_attention)),
    ],
)
@pytest.mark.filterwarnings("ignore:The tap .*bypass a softmax:capture.CaptureWarning")
def test_no_rule_fires(path, healthy):
    healthy(path)
    assert len(capture.open(path).taps) >= 8
    assert capture.check(path) == []


def test_a_finding_stops_training(path):
    model = stack(bias_initializer=Constant(-100))
    model.compile(SGD(0.01), "mse")

    def fit():
        with capture.session(path, checks=["dead-units"], on_finding="raise", flush_every=0.2):
            capture.watch(model, "h0")
            model.fit(X, Y, epochs=2000, verbose=0)

    with pytest.raises(capture.FindingError, match="dead-units: 'h0/output' at step 0"):
        fit()
    assert int(model.optimizer.iterations) < 2000 * 32


def test_a_function_checks_during_training_and_is_warned_of_once(path):
    def large(run):
        if "x" in run and len(over := run.stats("x").query("max > 2")):
            return capture.Finding("large", "x", int(over["step"].min()), "It is above 2.")

    def loop():
        with capture.session(path, checks=[large]):
            for number in range(5):
                with capture.step():
                    capture.tap("x", tf.constant(float(number)))

    with pytest.warns(capture.CaptureWarning, match="large: 'x' at step 3") as caught:
        loop()
    assert len([warning for warning in caught if warning.category is capture.CaptureWarning]) == 1
