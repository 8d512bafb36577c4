import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from stored import assert_close, assert_same_bits, column, records, values

import capture

RNG = np.random.default_rng(0)
TOKENS, TARGETS = RNG.integers(0, 9, (4, 3)), RNG.normal(size=(4, 1)).astype("float32")
WEIGHTS = np.array([1, 2, 0, 3], "float32")
FIT = {"shuffle": False, "verbose": 0}
RATE = 0.1
EVERYTHING = (
    "input",
    "output",
    "preactivation",
    "output_grad",
    "weight",
    "weight_grad",
    "update",
    "state",
    "attention",
    "batch",
)


def build(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed = keras.layers.Embedding(9, 4, name="embed", embeddings_initializer="glorot_normal")
            self.lstm = keras.layers.LSTM(4, return_sequences=True, name="lstm")
            self.mha = keras.layers.MultiHeadAttention(2, 2, name="mha")
            self.head = keras.Sequential([keras.layers.Dense(1, "tanh", name="out")], name="head")

        def call(self, tokens):
            hidden = self.lstm(self.embed(tokens))
            return self.head(tf.reduce_sum(self.mha(hidden, hidden), 1))

    return Net()


def by_hand(model, rows, scale):
    """One replica's step, from the model's weights and no `capture`. `scale` is the loss's weight on each example."""
    tokens, targets, weights = TOKENS[rows], TARGETS[rows], WEIGHTS[rows]
    dense = model.head.layers[0]
    with tf.GradientTape() as tape:
        embedded = model.embed(tf.constant(tokens))
        hidden = model.lstm(embedded)
        attended, scores = model.mha(hidden, hidden, return_attention_scores=True)
        pooled = tf.reduce_sum(attended, 1)
        before = pooled @ dense.kernel + dense.bias
        output = tf.tanh(before)
        each = tf.square(output - targets)[:, 0] * weights
        loss = tf.reduce_sum(each) * scale
    of_hidden, of_output, of_kernel, of_table = tape.gradient(
        loss, [hidden, output, dense.kernel, model.embed.embeddings]
    )

    kernel, recurrent, bias = model.lstm.get_weights()
    h, c, cells = np.zeros((len(tokens), 4)), 0, []
    for x in embedded.numpy().transpose(1, 0, 2):
        i, f, g, o = np.split(x @ kernel + h @ recurrent + bias, 4, axis=1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
        cells.append(c)
    return {
        **{
            "lstm/input": embedded,
            "lstm/output": hidden,
            "lstm/output/grad": of_hidden,
            "mha/attention": scores,
        },
        **{"lstm/state/h": hidden, "lstm/state/c": np.stack(cells, 1), "head/out/preactivation": before},
        **{"head/out/output/grad": of_output, "head/output": output, "head/out/kernel": dense.kernel.numpy()},
        **{"head/out/kernel/grad": of_kernel, "embed/embeddings/grad": tf.convert_to_tensor(of_table)},
        **{
            "batch/x": tokens,
            "batch/y": targets,
            "batch/sample_weight": weights,
            "batch/y_pred": output,
            "batch/loss": each,
        },
    }


def check(path, replicas):
    for replica, expected in enumerate(replicas):
        for name, wanted in expected.items():
            found = values(path, name, replica=replica, step=0)
            assert_close([v.to_dense() if isinstance(v, capture.Sparse) else v for v in found], [wanted])
    update = -RATE * sum(expected["head/out/kernel/grad"] for expected in replicas)
    assert_close(values(path, "head/out/kernel/update", step=0), [update] * len(replicas))


@pytest.mark.parametrize("way", ["graph", "xla", "eager", "mirrored", "unbuilt"])
def test_every_what_in_a_stock_fit(path, keras, way):
    strategy = (
        tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
        if way == "mirrored"
        else tf.distribute.get_strategy()
    )
    with strategy.scope():
        model = build(keras)
        if way != "unbuilt":
            model(tf.constant(TOKENS))
        model.compile(keras.optimizers.SGD(RATE), "mse", jit_compile=way == "xla", run_eagerly=way == "eager")
    twin = build(keras)
    twin(tf.constant(TOKENS))
    if way != "unbuilt":
        twin.set_weights(model.get_weights())
    with capture.session(path):
        capture.watch(model, what=EVERYTHING)
        model.fit(TOKENS, TARGETS, sample_weight=WEIGHTS, batch_size=4, **FIT)

    run = capture.open(path)
    starts = {name: values(path, name)[0] for name in run.taps if f"{name}/update" in run.taps}
    assert len(starts) == len(model.weights)
    if way == "unbuilt":  # it drew its weights inside the step, so find each by what it became

        def start_of(weight):
            ends = {
                n: start + values(path, f"{n}/update")[0]
                for n, start in starts.items()
                if start.shape == weight.shape
            }
            return starts[min(ends, key=lambda name: abs(ends[name] - weight).max())]

        twin.set_weights([start_of(weight) for weight in model.get_weights()])
    halves = [slice(0, 2), slice(2, 4)] if way == "mirrored" else [slice(0, 4)]
    check(path, [by_hand(twin, rows, 1 / 4) for rows in halves])
    assert isinstance(values(path, "embed/embeddings/grad")[0], capture.Sparse)
    assert run["lstm/state/c"].dims == ("record", "example", "time", "unit")


def test_every_what_in_a_hand_written_loop(path, keras, compiled):
    model, optimizer, loss = build(keras), keras.optimizers.SGD(RATE), keras.losses.MeanSquaredError()
    model(tf.constant(TOKENS))
    expected = by_hand(model, slice(0, 4), 1 / 4)

    @compiled
    def step(x, y, weights):
        with tf.GradientTape() as tape:
            value = loss(y, model(x), weights)
        optimizer.apply_gradients(
            zip(tape.gradient(value, model.trainable_weights), model.trainable_weights, strict=True)
        )

    with capture.session(path):
        capture.watch(model, what=EVERYTHING)
        for _ in range(2):
            with capture.step():
                step(*map(tf.constant, (TOKENS, TARGETS, WEIGHTS)))
    check(path, [expected])
    assert column(path, "head/out/kernel", "step") == [0, 1]


@pytest.mark.slow
def test_watching_everything_leaves_training_unchanged(path, keras):
    def train(watch):
        keras.utils.set_random_seed(3)
        model = build(keras)
        model.compile("adam", "mse")
        watch(model)
        model.fit(TOKENS, TARGETS, batch_size=3, epochs=2, **FIT)
        return model.get_weights()

    plain = train(lambda model: None)
    with capture.session(path, keep="stats"):
        watched = train(lambda model: capture.watch(model, what=set(EVERYTHING) - {"state"}))
    for got, wanted in zip(watched, plain, strict=True):
        assert_same_bits(got, wanted)


def stack(keras, name="stack"):
    inner = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(2, name="a"), keras.layers.ReLU(name="r")], name="inner"
    )
    model = keras.Sequential([keras.Input((2,)), inner, keras.layers.Dense(1, name="b")], name=name)
    model.compile("sgd", "mse")
    return model


def test_selectors(tmp_path, keras):
    model = stack(keras)
    choices = [
        ("inner/*", ["inner/a", "inner/r"]),
        (re.compile("[ab]$"), ["b", "inner/a"]),
        (keras.layers.ReLU, ["inner/r"]),
        (lambda layer: getattr(layer, "units", 0) == 1, ["b"]),
        (["inner", model.layers[-1]], ["b", "inner"]),
    ]
    for number, (layers, expected) in enumerate(choices):
        with capture.session(tmp_path / str(number)):
            capture.watch(model, layers)
            model(tf.ones([1, 2]))
        assert capture.open(tmp_path / str(number)).taps == [f"{name}/output" for name in expected]


def test_bad_requests(path, keras):
    model = stack(keras)
    with pytest.raises(RuntimeError, match="needs an open session"):
        capture.watch(model)
    with capture.session(path):
        for arguments, error, message in [
            ({"layers": "iner/a"}, ValueError, "matches no layer. The nearest paths are 'inner/a'"),
            ({"what": "outputs"}, ValueError, "Did you mean 'output'"),
            ({"what": "attention"}, ValueError, "has attention scores"),
            ({"layers": "inner/r", "what": "weight"}, ValueError, "has weights"),
            ({"evry": 2}, TypeError, "Did you mean `every`"),
        ]:
            with pytest.raises(error, match=message):
                capture.watch(model, **arguments)
        with pytest.raises(TypeError, match="needs a Keras model"):
            capture.watch(print)
        capture.watch(model, "b")
        other = stack(keras)
        with pytest.raises(ValueError, match="Give one a prefix"):
            capture.watch(other, "b")
        capture.watch(other, "b", prefix="other")
        other(model(tf.ones([1, 2])) * tf.ones([1, 2]))
    assert capture.open(path).taps == ["b/output", "other/b/output"]


def test_watching_begins_mid_session_and_ends_with_it(tmp_path, keras):
    model, x = stack(keras), np.ones((2, 2))
    with capture.session(tmp_path / "a"):
        model.fit(x, x[:, 0], batch_size=1, **FIT)
        capture.watch(model, "b", every=2)
        model.fit(x, x[:, 0], batch_size=1, epochs=2, **FIT)
    with capture.session(tmp_path / "b"):
        model.fit(x, x[:, 0], **FIT)
    assert column(tmp_path / "a", "b/output", "step") == [2, 4]
    assert capture.open(tmp_path / "b").taps == []


def test_a_selector_that_never_fires_is_named(path, keras):
    model = stack(keras)
    with (
        pytest.warns(capture.CaptureWarning, match="layers='b', what='update'.*optimizer"),
        capture.session(path),
    ):
        capture.watch(model, "b", what=("output", "update"))
        model.predict(np.ones((1, 2)), verbose=0)


def test_bidirectional_states_line_up_with_the_input_and_time_distributed_layers_are_seen(path, keras):
    rnn = keras.layers.Bidirectional(keras.layers.GRU(2, return_sequences=True, name="gru"), name="bi")
    spread = keras.layers.TimeDistributed(keras.layers.Dense(1, name="d"), name="td")
    model = keras.Sequential([keras.Input((3, 1)), rnn, spread])
    x = RNG.normal(size=(2, 3, 1)).astype("float32")
    both, output = rnn(x).numpy(), model(x).numpy()
    with capture.session(path):
        capture.watch(model, "bi", what="state")
        capture.watch(model, "td/d")
        model.predict(x, verbose=0)
    assert_close(
        [values(path, f"bi/{way}_gru/state/h")[0] for way in ("forward", "backward")], np.split(both, 2, -1)
    )
    assert_close([np.sort(capture.open(path).rows("td/d/output").values, None)], [np.sort(output, None)])


def test_attention_is_taken_before_dropout(path, keras):
    x = keras.Input((5, 4))
    layers = (
        keras.layers.MultiHeadAttention(1, 2, dropout=0.5, name="mha"),
        keras.layers.Attention(dropout=0.5, name="dot"),
    )
    model = keras.Model(x, layers[0](x, x) + layers[1]([x, x]))
    with capture.session(path):
        capture.watch(model, what="attention")
        model(tf.random.normal([2, 5, 4]), training=True)
    for name in ("mha/attention", "dot/attention"):
        np.testing.assert_allclose(values(path, name)[0].sum(-1), 1, rtol=1e-5)


def test_the_loss_of_each_example_sums_weighted_outputs_without_regularizers(path, keras):
    x = keras.Input((1,))
    dense = keras.layers.Dense(2, use_bias=False, kernel_initializer="ones", kernel_regularizer="l2")
    model = keras.Model(x, [dense(x), keras.layers.Rescaling(3.0)(x)])
    model.compile("sgd", ["mse", "mae"], loss_weights=[1.0, 10.0])
    with capture.session(path):
        capture.watch(model, what="batch")
        model.evaluate(np.array([[1.0], [2.0]]), [np.zeros((2, 2)), np.zeros((2, 1))], verbose=0)
    assert_close(values(path, "batch/loss"), [[31, 64]])


def test_gradients_are_taken_before_clipping_and_scaled_ones_keep_their_precision(path, keras):
    keras.mixed_precision.set_global_policy("mixed_float16")
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()).scope():
        dense = keras.layers.Dense(1, name="d", use_bias=False, kernel_initializer="ones")
        model = keras.Sequential(
            [keras.Input((1,)), dense, keras.layers.Rescaling(2.0**-14, dtype="float32")]
        )
        model.compile(keras.optimizers.SGD(1.0, clipvalue=2.0**-40), "mse")
    with capture.session(path):
        capture.watch(model, "d", what=("output_grad", "weight_grad"))
        capture.watch(model, "d", what="output_grad", prefix="stats", keep="stats", histogram=True)
        model.fit(np.array([[1.0], [2.0]]), np.zeros((2, 1)), **FIT)
    true = [2.0**-28, 2.0**-27]  # float16 can't hold these
    assert [(r.replica, r.value.item()) for r in records(path, "d/output/grad")] == list(enumerate(true))
    assert [v.item() for v in values(path, "d/kernel/grad")] == [true[0], 2 * true[1]]
    run = capture.open(path)
    assert list(run.stats("stats/d/output/grad")["max"]) == true
    assert list(run.histogram("stats/d/output/grad")["count"]) == list(
        run.histogram("d/output/grad")["count"]
    )


def test_the_gradient_that_crossentropy_bypasses_is_named(path, keras):
    layers = [keras.layers.Dense(2, name="hidden"), keras.layers.Dense(2, "softmax", name="classes")]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.warns(capture.CaptureWarning, match="'classes/output/grad'.*softmax"), capture.session(path):
        capture.watch(model, what="output_grad")
        model.fit(np.ones((1, 1)), np.ones(1), **FIT)
    assert capture.open(path).taps == ["hidden/output/grad"]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_watching_states_keeps_dropout_as_it_was(path, keras, kind):
    def outputs(watch):
        keras.utils.set_random_seed(2)
        layer = getattr(keras.layers, kind)(1, dropout=0.5, return_sequences=True, name="rnn")
        model = keras.Sequential([keras.Input((6, 1)), layer])
        watch(model)
        return model(tf.ones([20, 6, 1]), training=True).numpy()

    plain = outputs(lambda model: None)
    with capture.session(path):
        assert_close([outputs(lambda model: capture.watch(model, what="state"))], [plain])
    assert_close(values(path, "rnn/state/h"), [plain])


@pytest.mark.parametrize("backwards", [False, True])
def test_masked_steps_carry_the_state_before_them(path, keras, compiled, backwards):
    layer = keras.layers.SimpleRNN(1, "linear", False, "ones", "ones", go_backwards=backwards, name="rnn")
    stacked = keras.layers.RNN([keras.layers.GRUCell(1), keras.layers.GRUCell(2)], name="stack")
    x, mask = tf.constant([[[1.0], [2], [4], [8]]]), tf.constant([[False, True, False, True]])
    with capture.session(path):
        capture.watch(layer, "*", what="state")
        capture.watch(stacked, "*", what="state")
        compiled(lambda: (layer(x, mask=mask, initial_state=[tf.constant([[100.0]])]), stacked(x)))()
    assert values(path, "rnn/state/h")[0].ravel().tolist() == (
        [110, 110, 108, 108] if backwards else [100, 102, 102, 110]
    )
    assert values(path, "stack/state/1")[0].shape == (1, 4, 2)


def test_threads_share_a_watched_layer_and_leave_it_as_it_was(path, keras):
    model = stack(keras)
    activation, attributes = model.layers[-1].activation, set(vars(model))
    with capture.session(path), ThreadPoolExecutor(3) as pool:
        capture.watch(model, "b", what="preactivation")
        model.predict_on_batch(np.ones((1, 2)))
        list(pool.map(lambda n: (model if n % 2 else model.predict_on_batch)(np.ones((1, 2))), range(80)))
    assert len(records(path, "b/preactivation")) == 81
    assert model.layers[-1].activation is activation
    assert "predict_step" not in set(vars(model)) - attributes


def test_the_batch_that_makes_a_step_fail_is_stored(path, keras):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(5, 1, name="e")])
    model.compile("sgd", "mse", jit_compile=False)
    with pytest.warns(capture.CaptureWarning, match="'e/output'.*raised an error"), capture.session(path):
        capture.watch(model, what=("batch", "output"))
        with pytest.raises(tf.errors.InvalidArgumentError):
            model.fit(np.array([[1], [2], [99]]), np.zeros((3, 1, 1)), batch_size=1, **FIT)
    assert values(path, "batch/x") == [1, 2, 99]
    assert capture.open(path).dropped == {"e/output": 1, "batch/y_pred": 1, "batch/loss": 1}


def test_batches_with_four_parts_and_losses_over_tokens(tmp_path, keras):
    class Four(keras.Sequential):
        def test_step(self, data):
            return {"loss": keras.losses.MeanSquaredError()(data[3], self(data[0]))}

    x = np.array([[1.0], [2.0]], "float32")
    four = Four([keras.Input((1,)), keras.layers.Rescaling(2.0)])
    four.compile()
    inputs = keras.Input((1,))
    two = keras.Model(inputs, [keras.layers.Rescaling(1.0)(inputs), keras.layers.RepeatVector(3)(inputs)])
    two.compile("sgd", ["mse", lambda y, y_pred: tf.reshape(y_pred, [-1]) * [1.0, 2, 3, 1, 2, 3]])
    for name, model, data in (("four", four, (x, x, x, x)), ("two", two, (x, (0 * x, x)))):
        with capture.session(tmp_path / name):
            capture.watch(model, what="batch")
            model.evaluate(tf.data.Dataset.from_tensors(data), verbose=0)
    assert_close(
        values(tmp_path / "four", "batch/loss") + values(tmp_path / "two", "batch/loss"), [[1, 4], [3, 8]]
    )


def test_grad_follows_the_tensors_that_are_watched(path, keras, compiled):
    kernel = keras.initializers.Constant([[2.0, -3.0]])
    layer = keras.layers.Dense(2, "relu", kernel_initializer=kernel, name="d")
    model = keras.Sequential([keras.Input((1,)), layer])

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            loss = 5 * tf.reduce_sum(model(x))
        return tape.gradient(loss, layer.kernel)

    with capture.session(path), capture.step():
        capture.watch(model, what=("input", "preactivation"), grad=True)
        assert step(tf.constant([[1.0], [-1.0]])).numpy().tolist() == [[5, -5]]
    assert capture.open(path).taps == ["d/input", "d/input/grad", "d/preactivation", "d/preactivation/grad"]
    assert values(path, "d/preactivation/grad")[0].tolist() == [[5, 0], [0, 5]]
    assert values(path, "d/input/grad")[0].tolist() == [[10], [-15]]


def test_grad_of_weights_of_several_inputs_and_of_logits_in_fit(path, keras):
    inputs = [keras.Input((1,)), keras.Input((1,))]
    head = keras.layers.Dense(1, "sigmoid", use_bias=False, kernel_initializer="ones", name="head")
    model = keras.Model(inputs, head(keras.layers.Subtract(name="minus")(inputs)))
    model.compile("sgd", "binary_crossentropy")
    with capture.session(path):
        capture.watch(model, "minus", what="input", grad=True)
        capture.watch(model, "head", what=("preactivation", "weight"), grad=True)
        with pytest.raises(ValueError, match="no gradient to record for what='batch'"):
            capture.watch(model, what="batch", grad=True)
        model.fit([np.float32([[3]]), np.float32([[1]])], np.zeros((1, 1)), verbose=0)
    p = 1 / (1 + np.exp(-2))
    expected = {"minus/input/0": p, "minus/input/1": -p, "head/preactivation": p, "head/kernel": 2 * p}
    run = capture.open(path)
    found = {name: values(path, name)[0].item() for name in run.taps if name.endswith("/grad")}
    assert found == pytest.approx({f"{name}/grad": value for name, value in expected.items()})


@pytest.mark.parametrize("kind", ["MultiHeadAttention", "Attention"])
def test_grad_of_attention_scores(path, keras, kind):
    x = tf.random.stateless_normal((2, 3, 4), (0, 0))
    layer = getattr(keras.layers, kind)(*[2, 2] * (kind != "Attention"), name="a")
    arguments = [[x, x]] if kind == "Attention" else [x, x]
    bias = tf.Variable(tf.zeros_like(layer(*arguments, return_attention_scores=True)[1]))

    def gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(*arguments) ** 2)
        return tape.gradient(loss, bias)

    with capture.patch(layer, {"a/attention": lambda scores: scores + bias}):
        expected = gradient()
    with capture.session(path):
        capture.watch(layer, what="attention", grad=True)
        gradient()
    np.testing.assert_allclose(values(path, "a/attention/grad"), [expected], rtol=1e-5)
    np.testing.assert_allclose(values(path, "a/attention")[0].sum(-1), 1, rtol=1e-5)


def test_weights_are_recorded_in_their_own_precision_from_the_call_that_builds_them(path, keras):
    keras.mixed_precision.set_global_policy("mixed_float16")
    layer = keras.layers.BatchNormalization(name="norm")
    with capture.session(path):
        capture.watch(layer, what="weight")
        layer(tf.constant([[1.0], [3.0]]), training=True)
    run = capture.open(path)
    found = {
        name: (record.value.dtype, record.value.item()) for name in run.taps for record in run.records(name)
    }
    assert found == {
        f"norm/{name}": (np.float32, value)
        for name, value in {"gamma": 1, "beta": 0, "moving_mean": 0, "moving_variance": 1}.items()
    }
