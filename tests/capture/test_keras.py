import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from stored import assert_close, assert_same_bits, column, records, values

import capture

X = np.arange(10, dtype="float32")[:, None]
QUIET = {"verbose": 0}


def tapped_model(keras, **compile_options):
    class Tapped(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")

        def call(self, x, training=False):
            return self.dense(capture.tap("x", x))

    model = Tapped()
    model.compile(keras.optimizers.SGD(0.001), "mse", **compile_options)
    return model


WAYS = {
    "graph": {},
    "xla": {"jit_compile": True},
    "eager": {"run_eagerly": True},
    "several": {"steps_per_execution": 2},
    "several-xla": {"steps_per_execution": 2, "jit_compile": True},
    "several-eager": {"steps_per_execution": 2, "run_eagerly": True},
}


@pytest.mark.parametrize("way", WAYS)
def test_modes_steps_and_epochs(path, keras, way):
    with capture.session(path):
        model = tapped_model(keras, **WAYS[way])
        model.fit(X, X, batch_size=4, epochs=2, shuffle=False, validation_data=(-X[:5], X[:5]), **QUIET)
        model.evaluate(X[:2], X[:2], **QUIET)
        model.predict(X, batch_size=4, **QUIET)
        model.fit(X[:3], X[:3], initial_epoch=7, epochs=8, shuffle=False, **QUIET)

    def seen(mode):
        return [
            (r.step, r.epoch, r.train_step, r.call, r.value[:, 0].tolist())
            for r in records(path, "x", mode=mode)
        ]

    batches = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert seen("train") == [(n, n // 3, n, 0, batches[n % 3]) for n in range(6)] + [(6, 7, 6, 0, [0, 1, 2])]
    held_out = [[0, -1, -2, -3], [-4]]
    assert seen("eval") == [(n, n // 2, 2 + n // 2 * 3, 0, held_out[n % 2]) for n in range(4)] + [
        (4, None, 5, 0, [0, 1])
    ]
    assert seen("predict") == [(n, None, 5, 0, batches[n]) for n in range(3)]
    assert seen("other") == []


def test_the_on_batch_methods_and_marked_steps(path, keras):
    with capture.session(path):
        model = tapped_model(keras)
        model.train_on_batch(X[:1], X[:1])
        model.test_on_batch(X[1:2], X[:1])
        model.predict_on_batch(X[2:3])
        model.train_on_batch(X[3:4], X[:1])
        with capture.step(50):
            model.train_on_batch(X[4:5], X[:1])
            model.train_on_batch(X[5:6], X[:1])
        model(X[6:7])
    found = sorted((r.value.item(), r.mode, r.step, r.call) for r in records(path, "x"))
    assert [one[1:] for one in found] == [
        *(("train", 0, 0), ("eval", 0, 0), ("predict", 0, 0), ("train", 1, 0)),
        *(("train", 50, 0), ("train", 50, 1), ("other", 0, 0)),
    ]


def test_a_model_fitted_before_and_after_sessions(tmp_path, keras):
    def train(in_sessions):
        model = tapped_model(keras)
        model.fit(X, X * 2, batch_size=5, shuffle=False, **QUIET)
        before = model.train_function
        for name in "ab":
            with capture.session(tmp_path / name) if in_sessions else tf.name_scope("plain"):
                model.fit(X, X * 2, batch_size=5, shuffle=False, **QUIET)
            assert model.train_function is before
            model.fit(X, X * 2, batch_size=5, shuffle=False, **QUIET)
        assert len(model.trainable_weights) == 1
        return model.get_weights()[0]

    assert_same_bits(train(True), train(False))
    for name in "ab":
        assert column(tmp_path / name, "x", "step") == [0, 1]
        assert_close(values(tmp_path / name, "x"), [X[:5], X[5:]])


def test_training_with_dropout_is_unchanged_and_traced_no_more_often(path, keras):
    def train(session):
        keras.utils.set_random_seed(1)
        traces = []

        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.parts = [keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.5), keras.layers.Dense(1)]

            def call(self, x, training=False):
                traces.append(1)
                for i, part in enumerate(self.parts):
                    x = capture.tap(str(i), part(x, training=training), grad=True)
                return x

        with session:
            model = Net()
            model.compile("adam", "mse")
            model.fit(X, X, batch_size=4, epochs=3, shuffle=False, **QUIET)
        return model.get_weights(), len(traces)

    (plain, plain_traces), (tapped, tapped_traces) = (
        train(tf.name_scope("plain")),
        train(capture.session(path, every=2)),
    )
    assert tapped_traces == plain_traces
    for got, wanted in zip(tapped, plain, strict=True):
        assert_same_bits(got, wanted)
    assert column(path, "1/grad", "step") == [0, 2, 4, 6, 8]


def functional(keras):
    inputs = keras.Input((1,))
    hidden = keras.layers.Dense(2, use_bias=False, kernel_initializer="ones")(inputs)
    hidden = capture.tap(
        "hidden é/1", hidden, dims=("example", "unit"), every=capture.log_spaced(1), grad=True
    )
    model = keras.Model(inputs, keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")(hidden))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def test_a_symbolic_tap_stays_in_the_model_through_saving_and_cloning(tmp_path, keras):
    model = functional(keras)
    assert_close([model.predict(X, **QUIET)], [2 * X])
    model.save(tmp_path / "model.keras")
    clone = keras.models.clone_model(model)
    clone.compile(keras.optimizers.SGD(0.0), "mse")
    for name, each in {
        "own": model,
        "clone": clone,
        "loaded": keras.models.load_model(tmp_path / "model.keras"),
    }.items():
        with capture.session(tmp_path / name):
            each.fit(X[1:4], 0 * X[1:4], batch_size=1, shuffle=False, **QUIET)
        assert_close(values(tmp_path / name, "hidden é/1"), [[[1, 1]], [[2, 2]]])
        assert_close(values(tmp_path / name, "hidden é/1/grad"), [[[4, 4]], [[8, 8]]])
        assert capture.open(tmp_path / name)["hidden é/1"].dims == ("record", "example", "unit")


def test_symbolic_structures_conditions_and_callbacks(path, keras):
    keras.mixed_precision.set_global_policy("mixed_float16")
    seen = []
    with capture.session(path):
        x, ids, flag = keras.Input((1,)), keras.Input((1,), dtype="int32"), keras.Input((), dtype="bool")
        when = keras.layers.Lambda(tf.reduce_all, output_shape=())(flag)
        both = capture.tap("in", {"x": x, "ids": ids}, callback=seen.append)
        model = keras.Model([x, ids, flag], [capture.tap("some", both["x"], when=when), both["ids"]])
        model.predict(
            [X[:3] + 0.1, np.array([[7], [8], [9]]), np.array([True, False, True])], batch_size=1, **QUIET
        )
    assert [r.value["ids"].item() for r in seen] == [7, 8, 9]
    assert column(path, "some", "step") == [0, 2]
    assert_same_bits(values(path, "some")[1], X[2:3] + 0.1)


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("way", ["graph", "xla", "eager"])
def test_a_cell_gives_one_record_for_each_time_step(path, keras, way, unroll):
    class Sum(keras.layers.Layer):
        state_size = 1

        def call(self, x, states):
            total = capture.tap("total", states[0] + x)
            return total, [total]

    model = keras.Sequential([keras.Input((3, 1)), keras.layers.RNN(Sum(), unroll=unroll)])
    model.compile(**WAYS[way])
    with capture.session(path):
        model.predict(X[1:7].reshape(2, 3, 1), batch_size=1, **QUIET)
    assert [(r.step, r.call, r.value.item()) for r in records(path, "total")] == [
        *((0, 0, 1), (0, 1, 3), (0, 2, 6), (1, 0, 4), (1, 1, 9), (1, 2, 15))
    ]


def test_passes_for_a_mask_record_nothing(path, keras):
    class Double(keras.layers.Layer):
        def call(self, x):
            return capture.tap("x", x) * 2

    inner = keras.Sequential([keras.Input((1,)), Double()])
    model = keras.Sequential(
        [keras.Input((2, 1)), keras.layers.Masking(), keras.layers.TimeDistributed(inner)]
    )
    with capture.session(path):
        model.predict(X[1:5].reshape(2, 2, 1), **QUIET)
    assert sorted(capture.open(path).rows("x").values[:, 0]) == [1, 2, 3, 4]


def test_saving_exporting_and_checkpointing_leave_no_trace_of_the_session(tmp_path, path, keras):
    def save(model, name):
        model.export(str(tmp_path / name))
        tf.saved_model.save(model, str(tmp_path / f"{name}-raw"))
        saved = tf.train.Checkpoint(model=model).write(str(tmp_path / f"{name}-checkpoint"))
        return [key for key, _ in tf.train.list_variables(saved)]

    def build():
        class Doubling(keras.layers.Layer):
            @tf.function
            def call(self, x):
                return capture.tap("x", x) * 2

        model = keras.Sequential(
            [keras.Input((1,)), Doubling(), keras.layers.Dense(1, kernel_initializer="ones")]
        )
        model.compile(keras.optimizers.SGD(0.0), "mse")
        model.fit(X, X, batch_size=5, shuffle=False, **QUIET)
        return model

    plain = save(build(), "plain")
    with capture.session(path):
        model = build()
        capture.watch(model)
        model.predict(X, **QUIET)
        assert save(model, "inside") == plain
        exported = tf.saved_model.load(str(tmp_path / "inside"))
        assert exported.serve(X[3:4]) == 6
    assert save(model, "after") == plain
    assert column(path, "x", "mode") == ["train", "train", "predict"]
    for name in ("inside", "inside-raw", "after", "after-raw"):
        assert b"PyFunc" not in (tmp_path / name / "saved_model.pb").read_bytes()


@pytest.mark.slow
def test_a_line_imported_after_the_session_opens(path):
    script = f"""
import sys, numpy as np, capture
with capture.session({str(path)!r}):
    assert "tf_keras" not in sys.modules
    import tf_keras as keras
    inputs = keras.Input((1,))
    keras.Model(inputs, capture.tap("x", inputs)).predict(np.ones((3, 1)), batch_size=2, verbose=0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert [(r.mode, r.value.shape) for r in records(path, "x")] == [("predict", (2, 1)), ("predict", (1, 1))]


@pytest.mark.parametrize(
    ("kind", "save_freq", "flight", "expected"),
    [
        ("backup", "epoch", None, [2, 4]),
        ("backup", 1, None, [1, 2, 3, 4]),
        ("checkpoint", "epoch", None, [2, 4]),
        ("backup", "epoch", 8, [0, 0]),
    ],
)
def test_the_steps_before_a_checkpoint_are_stored_before_it(
    tmp_path, path, keras, kind, save_freq, flight, expected
):
    def count(number, logs):
        stored.append(len(list(capture.open(path).records())))

    if kind == "backup":
        saver = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), save_freq)
    else:
        saver = keras.callbacks.ModelCheckpoint(str(tmp_path / "model.weights.h5"), save_weights_only=True)
    counter = keras.callbacks.LambdaCallback(
        **{"on_epoch_end" if save_freq == "epoch" else "on_batch_end": count}
    )
    model, stored = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")
    with capture.session(path, flush_every=1000, flight=flight):
        capture.watch(model)
        model.fit(X, X, 5, epochs=2, callbacks=[saver, counter], **QUIET)
    assert stored == expected


def test_a_resumed_fit_goes_on_from_the_restored_epoch(tmp_path, path, keras):
    def fit(crash_at):
        def crash(batch, logs):
            if (next(ran), crash_at) == (13, "epoch 2"):
                raise KeyError

        ran = iter(range(100))
        callbacks = [
            keras.callbacks.BackupAndRestore(str(tmp_path / "backup")),
            keras.callbacks.LambdaCallback(on_train_batch_end=crash),
        ]
        inputs = keras.Input((1,))
        model = keras.Model(inputs, keras.layers.Dense(1)(capture.tap("x", inputs)))
        model.compile(keras.optimizers.SGD(0.0), "mse")
        # Keras can't tell this dataset's length, and the sampling hides where each epoch began.
        data = tf.data.Dataset.from_tensor_slices((X, X)).filter(lambda x, y: x[0] < 5).batch(1)
        with capture.session(path, if_exists="resume", every=3):
            model.fit(
                data, epochs=4, validation_data=(X[:1], X[:1]), callbacks=callbacks, shuffle=False, **QUIET
            )

    with pytest.raises(KeyError):
        fit("epoch 2")
    fit(None)
    found = [(r.step, r.epoch, r.value.item(), r.attempt) for r in records(path, "x", mode="train")]
    assert found == [(n, n // 5, n % 5, int(n >= 10)) for n in range(0, 20, 3)]
    assert [(r.step, r.epoch) for r in records(path, "x", mode="eval")] == [(0, 0), (3, 3)]
    assert len(list(capture.open(path, attempt="all").records("x", step=12))) == 2


def test_a_mask_and_logits_go_on_past_a_gradient_tap(path, keras):
    logits = tf.constant([[0.0, 200.0]])  # so far apart that only the logits give the true loss
    with pytest.warns(capture.CaptureWarning, match="no gradient flowed"), capture.session(path):
        probabilities = capture.tap("p", keras.activations.softmax(logits), grad=True)
        masked = capture.tap("m", keras.layers.Masking()(tf.constant([[[1.0], [0.0]]])), grad=True)
    loss = keras.losses.sparse_categorical_crossentropy(tf.constant([0]), probabilities)
    assert loss.numpy() == pytest.approx(200)
    assert keras.layers.GlobalAveragePooling1D()(masked).numpy().tolist() == [[1]]
