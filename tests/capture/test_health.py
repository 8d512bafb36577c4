"""What `what="health"` records, in each kind of loop, and what it stores of the model."""

import math

import numpy as np
import pytest
import tensorflow as tf

import capture

X = np.random.default_rng(0).normal(size=(640, 4)).astype("f4")
Y = 10 * X[:, :1]


def build(keras, activation="sigmoid", kind=None):
    inputs = keras.Input((4,))
    hidden = keras.layers.Dense(8, "relu", name="hidden")(inputs)
    outputs = keras.layers.Dense(1, activation, name="out")(hidden)  # the faulty line
    return (kind or keras.Model)(inputs, outputs)


def assert_mismatch(path):
    first = capture.check(path)[0]
    assert (first.rule, first.layer) == ("output-mismatch", "out")
    assert first.code == 'outputs = keras.layers.Dense(1, activation, name="out")(hidden)'
    assert first.source.startswith(f"{__file__}:")


def values(run, name, **where):
    return [record.value for record in run.records(name, **where)]


@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True, "steps_per_execution": 4}], ids=["graph", "xla"]
)
def test_fit_records_each_loss_and_rate_and_ever_fewer_statistics(path, keras, options):
    def train(watched):
        keras.utils.set_random_seed(0)
        model = build(keras)
        model.compile(
            keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.99)), "mse", **options
        )
        if watched:
            capture.watch(model, what="health")
        history = model.fit(X, Y, batch_size=8, shuffle=False, verbose=0, validation_data=(X[:8] + 1, Y[:8]))
        return model.get_weights(), history.history

    with capture.session(path):
        weights, history = train(True)
    for own, plain in zip(weights, train(False)[0], strict=True):
        np.testing.assert_allclose(own, plain, rtol=1e-4, atol=1e-6)
    run = capture.open(path)
    assert run.complete
    assert np.mean(values(run, "health/loss", mode="train")) == pytest.approx(history["loss"][0], rel=1e-4)
    assert values(run, "health/loss", mode="eval") == pytest.approx(history["val_loss"], rel=1e-4)
    np.testing.assert_allclose(values(run, "health/learning_rate"), 0.01 * 0.99 ** np.arange(80), rtol=1e-4)
    steps = [step for step in range(80) if step < 32 or math.isqrt(step) ** 2 == step]
    for name in (
        "hidden/output",
        "out/kernel",
        "out/kernel/grad",
        "out/kernel/update",
        "hidden/input/sample",
    ):
        assert run.index(name, mode="train")["step"].tolist() == steps
    assert values(run, "hidden/output", step=0, mode="train") == [None]
    np.testing.assert_array_equal(values(run, "hidden/input/sample", step=49)[0], X[392:400])
    np.testing.assert_array_equal(values(run, "health/compared/0/targets", step=49)[0], Y[392:400])
    assert_mismatch(path)


@pytest.mark.slow
def test_a_custom_step_with_a_scaled_loss(path, keras):
    class Own(keras.Model):
        def train_step(self, data):
            legacy = hasattr(self.optimizer, "get_scaled_loss")
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
                scaled = self.optimizer.get_scaled_loss(loss) if legacy else self.optimizer.scale_loss(loss)
            gradients = tape.gradient(scaled, self.trainable_weights)
            gradients = self.optimizer.get_unscaled_gradients(gradients) if legacy else gradients
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"error": loss}

    with capture.session(path):
        model = build(keras, kind=Own)
        expected = np.mean(np.square(model(X[:32]) - Y[:32]))
        model.compile(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.01)))
        capture.watch(model, what="health")
        model.fit(X, Y, shuffle=False, verbose=0)
    assert values(capture.open(path), "health/loss", step=0) == pytest.approx([expected], rel=1e-5)
    assert_mismatch(path)


@pytest.mark.parametrize("flat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_loop_by_hand_with_a_loss_of_plain_ops(path, compiled, flat):
    import keras

    with capture.session(path):
        model, optimizer = build(keras), keras.optimizers.SGD(0.01)

        @compiled
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((y - model(x)) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        capture.watch(model, what="health")
        losses = []
        for start in range(0, 96, 32):
            with capture.step():
                losses.append(step(X[start : start + 32], (Y[:, 0] if flat else Y)[start : start + 32]))
    assert values(capture.open(path), "health/loss") == pytest.approx(np.array(losses))
    if flat:
        first = capture.check(path)[0]
        assert (first.rule, first.code) == ("broadcast-loss", "loss = tf.reduce_mean((y - model(x)) ** 2)")
    else:
        assert_mismatch(path)


@pytest.mark.parametrize("activation", ["sigmoid", pytest.param(None, marks=pytest.mark.slow)])
def test_two_replicas(path, keras, mirrored, activation):
    with capture.session(path), mirrored.scope():
        model = build(keras, activation)
        model.compile(keras.optimizers.SGD(0.01), "mse")
        capture.watch(model, what="health")
        model.fit(X, Y, batch_size=8, verbose=0, validation_split=0.1)
    assert capture.open(path).index("health/compared/0/outputs")["replica"].max() == 1
    if activation:
        assert_mismatch(path)
    else:
        assert capture.check(path).verdict == "healthy", str(capture.check(path))


def test_a_call_that_trains_many_times_is_not_called_healthy(path):
    import keras

    model, optimizer = build(keras, None), keras.optimizers.SGD(0.01)
    optimizer.build(model.trainable_weights)

    @tf.function
    def train(steps):
        for _ in tf.range(steps):
            with tf.GradientTape() as tape:
                loss = keras.losses.MeanSquaredError()(Y[:32], model(X[:32]))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    with capture.session(path):
        capture.watch(model, what="health")
        for _ in range(3):
            with capture.step():
                train(tf.constant(20))
    findings = capture.check(path)
    assert findings.verdict == "unknown"
    assert "one call that trains about 20 times" in findings.unjudged["stalled-loss"]


@pytest.mark.slow
def test_a_sample_is_bounded_whatever_the_batch(path):
    import keras

    model = keras.Sequential([keras.Input((50, 300)), keras.layers.Dense(500, "softmax", name="out")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    x, y = np.ones((300, 50, 300), "f4"), np.arange(300 * 50).reshape(300, 50) % 500
    with capture.session(path):
        capture.watch(model, what=("health", "logs"))
        model.train_on_batch(x, y)
    shapes = {
        one.name: one.value.shape for one in capture.open(path) if one.value is not None and one.value.ndim
    }
    assert shapes == {
        "health/examples": (256, 2),
        "out/input/sample": (32, 64),
        "health/compared/0/targets": (4, 1),
        "health/compared/0/outputs": (4, 500),
    }
    assert "logs/loss" in capture.open(path)


def test_any_watch_stores_what_the_model_is_and_no_text_of_its_lines(path, keras):
    with capture.session(path):
        first = keras.layers.Dense(2, "tanh", name="first", trainable=False)
        last = keras.layers.Dense(1, name={"https://user:hunter2@host": "last"}.popitem()[1])  # hunter3
        model = keras.Sequential([keras.Input((4,)), first, last])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
        capture.watch(model)
        model.fit(X[:32], Y[:32], verbose=0)
    (described,) = capture.open(path).models
    layers = [(one.path, one.type, one.activation, one.trainable, one.inputs) for one in described.layers]
    assert [one[:4] for one in layers] == [
        ("first", "Dense", "tanh", False),
        ("last", "Dense", "linear", True),
    ]
    assert layers[1][4] == ("first",)
    assert [(one.type, one.settings["momentum"]) for one in described.optimizers] == [("SGD", 0.5)]
    assert not any(b"hunter" in file.read_bytes() for file in path.rglob("*") if file.is_file())


def test_a_cause_stops_training(path):
    import keras

    model = build(keras)
    model.compile("sgd", "mse")

    def fit():
        with capture.session(path, checks=True, on_finding="raise", flush_every=0.2):
            capture.watch(model, what="health")
            model.fit(X, Y, epochs=2000, verbose=0)

    with pytest.raises(capture.FindingError, match="sigmoid gives only 0 to 1"):
        fit()
    assert int(model.optimizer.iterations) < 2000 * 20


def test_an_option_that_it_has_no_use_for_is_refused(path):
    import keras

    with capture.session(path), pytest.raises(ValueError, match="takes no `grad`"):
        capture.watch(build(keras), what="health", grad=True)


def test_layers_that_have_no_weights_can_be_picked(path):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), keras.layers.ReLU(name="relu")])
    model.compile("sgd", "mse")
    expected = model(X[:32]).numpy().mean()
    with capture.session(path):
        capture.watch(model, "relu", what="health")
        model.train_on_batch(X[:32], Y[:32])
    assert capture.open(path).stats("relu/output")["mean"].tolist() == pytest.approx([expected])
