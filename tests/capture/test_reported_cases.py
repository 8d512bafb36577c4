"""Situations that users of TensorFlow have reported, on small inputs whose right answers are worked out by hand."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from stored import assert_close, column, records, values

import capture

FIT = {"shuffle": False, "verbose": 0}


def dense(keras, name, kernel, **options):
    return keras.layers.Dense(
        1, name=name, use_bias=False, kernel_initializer=keras.initializers.Constant(kernel), **options
    )


def column_of(*numbers):
    return np.array(numbers, "float32")[:, None]


def test_a_layer_inside_a_frozen_nested_base(path, keras):
    conv = keras.layers.Conv2D(
        1, 1, name="conv", use_bias=False, kernel_initializer=keras.initializers.Constant(2)
    )
    base = keras.Sequential([keras.Input((2, 2, 1)), conv], name="base_1.0")
    base.trainable = False
    model = keras.Sequential(
        [keras.Input((2, 2, 1)), base, keras.layers.GlobalAveragePooling2D(), dense(keras, "d", 3)]
    )
    model.compile("sgd", "mse")
    image = tf.reshape([1.0, 2, 3, 4], (1, 2, 2, 1))
    with capture.session(path):
        capture.watch(model, "base_1.0/conv", what=("output", "output_grad"))
        with capture.step():
            with tf.GradientTape() as tape:
                tape.watch(image)
                output = model(image)
            tape.gradient(output, image)
        model.fit(image, column_of(0), **FIT)
    assert_close(values(path, "base_1.0/conv/output"), [2 * image] * 2)
    assert_close(values(path, "base_1.0/conv/output/grad"), [np.full((1, 2, 2, 1), g) for g in (0.75, 22.5)])


def test_one_layer_used_on_two_inputs(path, keras):
    left, right, twin = keras.Input((1,)), keras.Input((1,)), dense(keras, "twin", 2)
    model = keras.Model([left, right], keras.layers.Subtract()([twin(left), twin(right)]))
    model.compile("sgd", "mse")
    with capture.session(path):
        capture.watch(model, "twin", what=("output", "output_grad", "weight_grad"))
        model.fit([column_of(1), column_of(3)], column_of(0), **FIT)
    assert_close(values(path, "twin/output"), [[[2]], [[6]]])
    assert_close(values(path, "twin/output/grad"), [[[-8]], [[8]]])
    assert column(path, "twin/output/grad", "call") == [0, 1]
    assert_close(values(path, "twin/kernel/grad"), [[[16]]])


def test_the_loss_of_each_example_from_a_generator(path, keras):
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    model = keras.Model(inputs, dense(keras, "d", 1)(keras.layers.Add()(list(inputs.values()))))
    model.compile(keras.optimizers.SGD(0.0), "mse")

    def batches():
        yield {"a": column_of(1, 2), "b": column_of(1, 1)}, column_of(0, 0), np.array([1, 0], "float32")
        yield {"a": column_of(3), "b": column_of(1)}, column_of(0), np.array([2], "float32")

    with capture.session(path):
        capture.watch(model, what="batch")
        history = model.fit(batches(), **FIT)
    run = capture.open(path)
    assert column(path, "batch/loss", "step") == [0, 1]
    assert_close(
        [run.rows("batch/x/a").values, run.rows("batch/y_pred").values],
        [column_of(1, 2, 3), column_of(2, 3, 4)],
    )
    assert_close(values(path, "batch/loss"), [[4, 0], [32]])
    assert run.rows("batch/loss").values.mean() == history.history["loss"][0] == 12


@pytest.mark.slow
def test_the_cell_state_at_each_time_step_of_a_padded_sequence(tmp_path, keras):
    class Cell(keras.layers.LSTMCell):
        def call(self, inputs, states, training=False):
            output, (h, c) = super().call(inputs, states, training=training)
            return output, [h, capture.tap("c", c)]

    weights = {"kernel_initializer": "ones", "recurrent_initializer": "zeros", "unit_forget_bias": False}

    def model_with(rnn):
        tokens = keras.Input((3,), dtype="int32")
        embedded = keras.layers.Embedding(3, 1, embeddings_initializer="ones", mask_zero=True)(tokens)
        return keras.Model(tokens, rnn(capture.tap("embedded", embedded)))

    with capture.session(tmp_path / "own"):
        assert_close(
            [model_with(keras.layers.RNN(Cell(1, **weights))).predict(np.array([[1, 2, 0]]), verbose=0)],
            [[[0.5453]]],
        )
    assert column(tmp_path / "own", "c", "call") == [0, 1, 2]
    assert_close(values(tmp_path / "own", "c"), [[[0.5568]], [[0.9638]], [[1.2614]]])

    with capture.session(tmp_path / "stock"):
        model = model_with(keras.layers.LSTM(1, name="lstm", **weights))
        capture.watch(model, "lstm", what="state")
        assert_close([model.predict(np.array([[1, 2, 0]]), verbose=0)], [[[0.5453]]])
    assert_close(values(tmp_path / "stock", "lstm/state/c"), [[[[0.5568], [0.9638], [0.9638]]]])


def test_attention_scores_that_the_model_never_asks_for(path, keras):
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.attention = keras.layers.MultiHeadAttention(2, 2, name="mha")

        def call(self, x):
            return self.attention(x, x, use_causal_mask=True)

    block = Block()
    model = keras.Sequential([keras.Input((3, 4)), block])
    weights = block.get_weights()
    block.set_weights([0 * weights[0], 0 * weights[1], *weights[2:]])
    x = np.random.default_rng(0).normal(size=(1, 3, 4)).astype("float32")
    plain = model.predict(x, verbose=0)
    with capture.session(path):
        capture.watch(model, what="attention")
        np.testing.assert_array_equal(model.predict(x, verbose=0), plain)
    rows = [[1, 0, 0], [0.5, 0.5, 0], [0.3333] * 3]
    assert_close(values(path, "block/mha/attention"), [[[rows, rows]]])


def xla_overflows_float16():
    """TensorFlow 2.16's XLA drops a cast to float16 and back on a CPU, so the loss scaler sees no overflow."""
    there_and_back = tf.function(lambda x: tf.cast(tf.cast(x, tf.float16), tf.float32), jit_compile=True)
    return np.isinf(there_and_back(tf.constant(1e6)))


@pytest.mark.parametrize("jit", [False, True])
def test_gradients_under_mixed_precision_with_a_step_that_overflows(path, keras, jit):
    target = 0 if not jit or xla_overflows_float16() else -(2.0**120)  # once scaled, too much for float32
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = keras.Sequential(
        [keras.Input((1,)), dense(keras, "d", 1), keras.layers.Activation("linear", dtype="float32")]
    )
    model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=jit)
    with capture.session(path, on_nonfinite="raise"):
        capture.watch(model, "d", what=("output", "output_grad", "weight_grad", "update"))
        model.fit(column_of(0.5, 4, 0.5), column_of(0, target, 0), batch_size=1, **FIT)
    assert [(v.dtype, v.item()) for v in values(path, "d/output")] == [
        (np.float16, v) for v in (0.5, 3, 0.375)
    ]
    assert values(path, "d/output/grad")[::2] == [1, 0.75]
    assert values(path, "d/kernel/grad")[::2] == [0.5, 0.375]
    assert values(path, "d/kernel/update") == [-0.25, 0, -0.1875]
    assert capture.open(path).first_nonfinite(skipped=False) is None


def test_two_optimizers_and_a_nan_that_begins_in_the_backward_pass(path, keras):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.gen, self.critic = dense(keras, "gen", 1), dense(keras, "critic", 2, activation="relu")
            self.slow, self.fast = keras.optimizers.SGD(0.01), keras.optimizers.SGD(0.1)

        def call(self, z):
            return self.critic(self.gen(z))

        def train_step(self, z):
            with tf.GradientTape() as outer:
                fake = self.gen(z)
                with tf.GradientTape() as inner:
                    inner.watch(fake)
                    score = self.critic(fake)
                squares = capture.tap("squares", tf.square(inner.gradient(score, fake)), grad=True)
                penalty = tf.reduce_mean((tf.sqrt(squares) - 1) ** 2)
            weights = self.critic.trainable_weights
            self.fast.apply_gradients(zip(outer.gradient(penalty, weights), weights, strict=True))
            with tf.GradientTape() as tape:
                loss = -tf.reduce_mean(self.critic(self.gen(z)))
            weights = self.gen.trainable_weights
            self.slow.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"penalty": penalty}

    model = Gan()
    model.compile()
    with (
        pytest.warns(capture.CaptureWarning, match=r"'squares/grad'.*step 1.*rows \[1\]"),
        capture.session(path),
    ):
        capture.watch(model, what=("output_grad", "weight_grad", "update"))
        model.fit(column_of(1, 3, 1, -1), batch_size=2, **FIT)
    first = [
        values(path, f"{layer}/kernel/{what}", step=0)
        for layer in ("critic", "gen")
        for what in ("grad", "update")
    ]
    assert_close(first, [[[[number]]] for number in (2, -0.2, -3.6, 0.036)])
    assert_close(values(path, "squares", step=1), [column_of(3.24, 0)])
    found = capture.open(path).first_nonfinite()
    assert (found.name, found.step) == ("squares/grad", 1)
    assert_close([found.value], [column_of(0.2222, -np.inf)])


@pytest.mark.parametrize("jit", [False, True])
def test_several_steps_in_one_call(path, keras, jit):
    inputs = keras.Input((1,))
    model = keras.Model(inputs, dense(keras, "d", 1)(capture.tap("x", inputs)))
    model.compile(keras.optimizers.SGD(0.0), "mse", steps_per_execution=4, jit_compile=jit)
    with capture.session(path, every=3):
        model.fit(column_of(*range(10)), column_of(*range(10)), batch_size=1, epochs=2, **FIT)
    assert [(r.step, r.value.item(), r.epoch) for r in records(path, "x")] == [
        (step, step % 10, step // 10) for step in range(0, 20, 3)
    ]


def test_a_moving_statistic_is_ruined_while_training_looks_healthy(tmp_path, keras):
    def fit(path, **options):
        model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization(name="bn")])
        model.compile("sgd", "mse", jit_compile=True)
        with capture.session(path, **options):
            capture.watch(model, what=("output", "weight"))
            return model.fit(column_of(1, -1, 3e19, -3e19, 1, -1), column_of(*[0] * 6), batch_size=2, **FIT)

    assert np.isfinite(fit(tmp_path / "a", on_nonfinite="ignore").history["loss"][0])
    assert np.isfinite(values(tmp_path / "a", "bn/output")).all()
    found = capture.open(tmp_path / "a").first_nonfinite()
    assert (found.name, found.step, found.value.item()) == ("bn/moving_variance", 2, np.inf)
    with pytest.raises(capture.NonFiniteError, match="'bn/moving_variance'"):
        fit(tmp_path / "b", on_nonfinite="raise")


@pytest.mark.slow
def test_saving_and_exporting_in_the_middle_of_training(tmp_path, path, keras):
    model = keras.Sequential([keras.Input((1,)), dense(keras, "d", 2)])
    model.compile(keras.optimizers.SGD(0.0), "mse")

    def save(epoch, logs):
        if epoch == 0:
            model.save(tmp_path / "model.keras")
            model.export(str(tmp_path / "export"))

    with capture.session(path):
        capture.watch(model)
        saving = keras.callbacks.LambdaCallback(on_epoch_end=save)
        model.fit(column_of(1, 2), column_of(0, 0), batch_size=1, epochs=2, callbacks=[saving], **FIT)
    assert [(r.step, r.value.item()) for r in records(path, "d/output")] == [(0, 2), (1, 4), (2, 2), (3, 4)]
    script = f"""
import sys
sys.modules["capture"] = None
import tensorflow as tf, {keras.__name__} as keras
x = tf.constant([[3.0]])
exported = tf.saved_model.load("export")
assert keras.models.load_model("model.keras")(x) == 6 and exported.serve(x) == 6
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
