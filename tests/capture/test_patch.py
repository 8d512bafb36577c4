"""`capture.patch`, `capture.peek` and `capture.layers`."""

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from stored import column, values

import capture

X = np.float32([[1, -2], [3, 4]])


def network(keras):
    """Doubles, takes the positive part, and adds up the units."""
    ones = {"use_bias": False, "kernel_initializer": "ones"}
    double = {"use_bias": False, "kernel_initializer": keras.initializers.Identity(2)}
    layers = (
        keras.layers.Dense(2, "relu", name="hidden", **double),
        keras.layers.Dense(1, name="head", **ones),
    )
    return keras.Sequential([keras.Input((2,)), *layers])


def attending(keras):
    x = keras.Input((3, 4))
    return keras.Model(x, keras.layers.MultiHeadAttention(2, 2, use_bias=False, name="mha")(x, x))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"hidden/output": lambda h: h * [0, 1]}, [0, 8]),
        ({"hidden/input": tf.negative}, [4, 0]),
        ({"hid*/preactivation": lambda z: z + 4}, [6, 22]),
        ({"head/input": np.ones((2, 2)), "head/output": lambda y: y + 1}, [3, 3]),
    ],
)
def test_a_function_that_was_traced_before_is_changed_and_then_as_it_was(keras, compiled, changes, expected):
    model = network(keras)
    call = compiled(lambda x: model(x))
    assert np.ravel(call(X)).tolist() == [2, 14]
    with capture.patch(model, changes):
        assert np.ravel(call(X)).tolist() == expected
    assert np.ravel(call(X)).tolist() == [2, 14]
    assert "call" not in vars(model.layers[0])
    assert "__call__" not in vars(keras.layers.Dense)


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sweep_through_a_variable_is_traced_once(keras, jit):
    model, x = attending(keras), np.random.default_rng(0).normal(size=(5, 3, 4)).astype("float32")
    model.compile(loss="mse", jit_compile=jit)
    mask, traces = tf.Variable(tf.ones(2)), []
    with capture.patch(model, {"mha/attention": lambda s: traces.append(1) or s * mask[:, None, None]}):
        found = []
        for head in range(2):
            mask.assign(1 - tf.one_hot(head, 2))
            found.append(model.predict_on_batch(x))
    assert len(traces) == 1
    *others, kernel = model.get_weights()
    for head in range(2):  # the same as having no weights from that head to the output
        model.set_weights([*others, kernel * (np.arange(2) != head)[:, None, None]])
        np.testing.assert_allclose(found[head], model.predict_on_batch(x), atol=1e-6)


@pytest.mark.parametrize("first", ["session", "patch"])
def test_records_hold_the_changed_values_and_gradients(path, keras, compiled, first):
    model = network(keras)
    changes = {
        "hidden/input": tf.abs,
        "hidden/preactivation": lambda z: z - 3,
        "hidden/output": lambda h: 2 * h,
    }
    contexts = [
        capture.session(path),
        capture.patch(model, changes | {"hidden/output/grad": lambda g: 5 * g}),
    ]

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        return tape.gradient(loss, model.trainable_weights[0])

    with contexts[first == "patch"], contexts[first != "patch"]:
        capture.watch(model, "hidden", what=("input", "preactivation", "output", "output_grad"))
        gradient = step(X)
    found = {
        name: values(path, f"hidden/{name}")[0]
        for name in ("input", "preactivation", "output", "output/grad")
    }
    expected = [np.abs(X), [[-1, 1], [3, 5]], [[0, 2], [6, 10]], np.full((2, 2), 5)]
    np.testing.assert_equal(list(found.values()), list(map(np.asarray, expected)))
    np.testing.assert_array_equal(gradient, np.abs(X).T @ (10 * np.float32([[0, 1], [1, 1]])))
    assert capture.open(path).patched == sorted([*changes, "hidden/output/grad"])
    assert "patched" in repr(capture.open(path))


def test_training_on_two_replicas(keras, mirrored):
    with mirrored.scope():
        model = network(keras)
        model.compile(keras.optimizers.SGD(0.01), "mse")
    with capture.patch(model, {"hidden/output": lambda h: h * [0, 1]}):
        model.fit(X, np.zeros(2), verbose=0)
    np.testing.assert_allclose(model.get_weights()[1].ravel(), [1, 1 - 0.01 * 64])


def test_taps_in_code_and_on_symbolic_tensors(keras, compiled):
    inputs = keras.Input((2,))
    model = keras.Model(inputs, keras.layers.ReLU()(capture.tap("symbolic", inputs)))
    call = compiled(lambda x: capture.tap("pair", {"a": model(x), "b": x})["a"])
    with capture.patch(model, {"symbolic": tf.negative, "pair/a": lambda a: a + 1}):
        assert call(tf.constant(X)).numpy().tolist() == [[1, 3], [1, 1]]


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"hiden/output": abs}, ValueError, "matches no value.*'hidden/output'"),
        ({"head/attention": abs}, ValueError, "matches no value"),
        ({"no such tap": abs}, ValueError, "no tap that ran"),
        ({"hidden/output": lambda h: h[:, :1]}, ValueError, r"has shape \(None, 2\)"),
        ({"hidden/output": np.ones((3, 2))}, tf.errors.InvalidArgumentError, "must keep"),
        ({"hidden/output": lambda h: tf.cast(h, tf.float64)}, TypeError, "is float32.*gave float64"),
        ({"hidden/output": lambda h: None}, TypeError, "gave None"),
        (["hidden/output"], TypeError, "must be a dict"),
    ],
)
def test_a_bad_change_is_refused_and_leaves_the_model_as_it_was(keras, changes, error, words):
    model = network(keras)
    call = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 2])])
    with pytest.raises(error, match=words), capture.patch(model, changes):
        call(X)
    assert np.ravel(call(X)).tolist() == [2, 14]


def test_peek_gives_layers_and_taps_with_no_session_and_records_nothing_in_one(path, keras):
    model = network(keras)
    seen = capture.peek(model, X, layers="hidden", what=("preactivation", "output", "weight"))
    assert list(seen) == ["hidden/preactivation", "hidden/output", "hidden/kernel"]
    np.testing.assert_equal(list(seen.values()), [2 * X, np.maximum(2 * X, 0), 2 * np.eye(2)])
    assert np.ravel(seen.result).tolist() == [2, 14]
    with pytest.raises(KeyError, match=r"nearest.*hidden/output"):
        seen["hidden"]

    @tf.function(jit_compile=True)
    def loop(x, *, times):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = capture.tap("first", x, grad=True)
            for _ in tf.range(times):
                y = capture.tap("y", 2 * y, when=y < 3)
        return tape.gradient(y, x)

    loop(tf.constant(1.0), times=3)
    with capture.session(path):
        seen = capture.peek(loop, tf.constant(1.0), times=3)
    assert (dict(seen), seen.result) == ({"first": 1, "y": [2, 4], "first/grad": 8}, 8)
    assert capture.open(path).taps == []


def test_peek_sees_attention_states_and_a_patch(keras):
    model, x = attending(keras), np.ones((1, 3, 4), "float32")
    with capture.patch(model, {"mha/attention": lambda scores: 3 * scores}):
        np.testing.assert_allclose(
            capture.peek(model, x, what="attention")["mha/attention"], np.ones((1, 2, 3, 3))
        )
    lstm = keras.layers.LSTM(2, return_sequences=True, name="lstm")
    seen = capture.peek(lstm, tf.constant(x), what="state")
    np.testing.assert_allclose(seen["lstm/state/h"], seen.result, rtol=1e-6)
    with pytest.raises(ValueError, match="matches no layer"):
        capture.peek(model, x, layers="nothing")
    with pytest.raises(ValueError, match="needs a training step"):
        capture.peek(model, x, what="update")


def test_layers_lists_what_each_offers(keras):
    table = capture.layers(network(keras))
    assert table.values.tolist()[0] == [
        "hidden",
        "Dense",
        ["input", "output", "preactivation", "output_grad", "weight", "weight_grad", "update", "slot"],
    ]
    assert "attention" in capture.layers(attending(keras)).set_index("path")["what"]["mha"]
    with pytest.raises(TypeError, match="Keras model"):
        capture.layers(print)


class Scale(tf.Module):
    def __init__(self, factor, name):
        super().__init__(name)
        self.factor = tf.Variable(factor, name="factor")

    def __call__(self, x):
        return self.factor * x if tf.reduce_sum(x) > 0 else x


class Stack(tf.Module):
    def __init__(self):
        super().__init__()
        self.parts = [Scale(2.0, "double"), Scale(3.0, "triple")]

    @tf.function
    def __call__(self, x):
        return self.parts[1](self.parts[0](x))


@pytest.mark.slow
def test_a_module_whose_call_was_traced_before(path):
    module, x = Stack(), tf.constant([1.0])
    assert module(x) == 6
    assert {name: value.tolist() for name, value in capture.peek(module, x).items()} == {
        "double/output": [2],
        "triple/output": [6],
    }
    with capture.session(path):
        capture.watch(module, "triple", what=("input", "output"))
        module(x)
        with capture.patch(module, {"triple/input": lambda h: h + 1, "triple/output": tf.negative}):
            assert module(x) == -9
    assert (values(path, "triple/input"), values(path, "triple/output")) == ([2, 3], [6, -9])
    assert module(x) == 6


def test_sonnet(path, compiled):
    module = snt.nets.MLP([2, 1], w_init=snt.initializers.Ones())
    with capture.session(path):
        capture.watch(module, "linear_0", what=("output", "weight"))
        call = compiled(lambda x: module(x))
        for _ in range(2):
            with capture.step():
                call(tf.constant(X))
    assert values(path, "linear_0/output")[0].tolist() == [[-1, -1], [7, 7]]
    assert column(path, "linear_0/w", "step") == [0, 1]
    with capture.patch(module, {"linear_0/output": tf.abs}):
        assert capture.peek(module, tf.constant(X))["linear_1/output"].tolist() == [[2], [14]]


class Split(tf.Module):
    def __call__(self, x):
        return {"once": x * 1, "twice": x * 2}


class Joined(tf.Module):
    def __init__(self):  # TensorFlow lets a module do without `super().__init__()`
        self.split = Split()

    @tf.function
    def total(self, x):
        return self(x)

    def __call__(self, x):
        return sum(self.split(x).values())


@pytest.mark.parametrize("name", ["split/output/thrice", "*/attention", "*/outptu", "split/input/0"])
def test_a_name_that_only_begins_like_a_value_is_an_error(name):
    model = Joined()
    with pytest.raises(ValueError, match="matches no value"), capture.patch(model, {name: tf.zeros_like}):
        model(tf.ones(1))


@pytest.mark.parametrize(
    ("changes", "value", "gradient"),
    [
        ({"split/output": lambda both: both, "split/output/once": tf.zeros_like}, 2, 2),
        ({"split/output/grad": tf.negative}, 3, -3),
        ({"split/output/twice/grad": tf.zeros_like}, 3, 1),
    ],
)
def test_one_or_all_of_several_results(changes, value, gradient):
    model, x = Joined(), tf.constant(1.0)
    with capture.patch(model, changes), tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    assert (float(y), float(tape.gradient(y, x))) == (value, gradient)


def test_a_method_that_has_been_traced_stands_for_its_module():
    model = Joined()
    model.total(X)
    np.testing.assert_equal(capture.peek(model.total, X)["split/output/twice"], 2 * X)
    with capture.patch(model.total, {"split/input": tf.zeros_like}):
        assert not np.any(model.total(X))


def test_peek_gives_a_function_tensors_and_refuses_a_concrete_one():
    rank = tf.function(lambda x: capture.tap("x", x * x.shape.rank))
    declared = tf.function(rank.python_function, input_signature=[tf.TensorSpec([None])])
    np.testing.assert_equal(capture.peek(rank, X)["x"], 2 * X)
    assert capture.peek(declared, [1.0, 2.0])["x"].tolist() == [1, 2]
    with pytest.raises(TypeError, match="concrete function"):
        capture.peek(declared.get_concrete_function(), tf.ones(1))


def test_the_gradient_of_a_softmax_that_a_crossentropy_takes(keras):
    layer = keras.layers.Dense(2, "softmax", name="head")
    with capture.patch(layer, {"head/output/grad": tf.zeros_like}), tf.GradientTape() as tape:
        loss = keras.losses.sparse_categorical_crossentropy(tf.constant([0, 1]), layer(X / 9))
    assert not np.any(tape.gradient(loss, layer.bias))


def test_dot_product_attention(keras):
    layer, x = keras.layers.Attention(name="dot"), tf.ones((1, 2, 2))
    with capture.patch(layer, {"dot/attention": tf.zeros_like}):
        assert not np.any(layer([x, x]))


def test_the_layer_inside_time_distributed(path, keras):
    each = keras.layers.TimeDistributed(keras.layers.ReLU(name="relu"), name="each")
    model = keras.Sequential([keras.Input((2, 1)), each])
    with capture.session(path), capture.patch(model, {"each/relu/input": tf.negative}):
        capture.watch(model, "each/relu", what="input")
        assert np.ravel(model(X[..., None])).tolist() == [0, 2, 0, 0]
        assert np.sum(capture.peek(model, X[..., None])["each/relu/output"]) == 2
    assert sum(record.value.sum() for record in capture.open(path).records("each/relu/input")) == -X.sum()


def test_a_cell_is_seen_once_for_each_time_step_and_changed_only_by_its_own_name(keras):
    cell = keras.layers.SimpleRNNCell(
        1, None, kernel_initializer="ones", recurrent_initializer="ones", name="cell"
    )
    model, x = keras.Sequential([keras.Input((2, 1)), keras.layers.RNN(cell, name="rnn")]), X[..., None]
    assert len(capture.peek(model, x, layers="rnn/cell", what="input")["rnn/cell/input"]) == 2
    for name in ("rnn/cell/input", "*/input"):
        with capture.patch(model, {name: lambda x: x + 1}):
            assert np.ravel(model(x)).tolist() == [1, 9]


def test_a_layer_that_a_patch_did_not_reach_is_warned_of():
    class Late(tf.Module):
        def __call__(self, x):
            self.late = Split(name="late")
            return self.late(x)

    model = Late()
    model.unused = Split(name="unused")
    with pytest.warns(capture.CaptureWarning) as caught, capture.patch(model, {"*/input": tf.zeros_like}):
        model(X)
    assert "never computed '*/input'" in str(caught[0].message)
    assert "'late' was made inside the block" in str(caught[1].message)
    assert caught[0].filename == __file__
