"""Watching, peeking at and patching Keras models, against NumPy and against the bare run."""

import contextlib
import gc

import framework
import keras
import numpy as np
import pytest
from framework import only_jax
from keras import layers, ops
from stored import assert_close, assert_equal, column, values

import capture

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(24, 3)).astype("float32"), RNG.normal(size=(24, 1)).astype("float32")
FIT = {"batch_size": 4, "shuffle": False, "verbose": 0}
RATE = 0.125


def network(optimizer=None, dropout=0.0, **options):
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(5, "tanh", name="hidden"), layers.Dropout(dropout), layers.Dense(1, name="out")]
    model = keras.Sequential([keras.Input((3,)), *parts])
    model.compile(optimizer or keras.optimizers.SGD(RATE), "mse", **options)
    return model


def by_hand(weights, batches):
    """The records of plain gradient descent on `network`, by name."""
    (k1, b1, k2, b2), steps = map(np.float64, weights), []
    for rows in batches:
        x, y = X[rows], Y[rows]
        hidden = np.tanh(before := x @ k1 + b1)
        error = hidden @ k2 + b2 - y
        of_hidden = (of_out := 2 * error / len(x)) @ k2.T
        of_kernel = x.T @ (of_before := of_hidden * (1 - hidden**2))
        steps.append(
            {"hidden/input": x, "hidden/preactivation": before, "hidden/output": hidden}
            | {"hidden/output/grad": of_hidden, "hidden/kernel": k1, "hidden/kernel/grad": of_kernel}
            | {"hidden/kernel/update": -RATE * of_kernel, "batch/x": x, "batch/y": y, "batch/id": rows}
            | {"batch/y_pred": error + y, "batch/loss": error[:, 0] ** 2}
        )
        k1, b1 = k1 - RATE * of_kernel, b1 - RATE * of_before.sum(0)
        k2, b2 = k2 - RATE * hidden.T @ of_out, b2 - RATE * of_out.sum(0)
    return {name: [step[name] for step in steps] for name in steps[0]}


WHAT = ("input", "preactivation", "output", "output_grad", "weight", "weight_grad", "update", "batch", "id")


@pytest.mark.parametrize(
    ("options", "every"),
    [({}, 1), ({"run_eagerly": True}, 2), ({"steps_per_execution": 4}, 1), ({"steps_per_execution": 2}, 5)],
    ids=["compiled", "eager", "four steps a call", "some of a call's steps"],
)
def test_a_stock_fit(path, options, every):
    model = network(**options)
    expected = by_hand(model.get_weights(), np.arange(24).reshape(6, 4))
    with capture.session(path, every=every, on_error="raise"):
        capture.watch(model, what=WHAT)
        model.fit(X, Y, **FIT)
    for name, each in expected.items():
        assert column(path, name, "step") == list(range(0, 6, every)), name
        assert_close(values(path, name), each[::every])
    assert capture.open(path).complete


def test_evaluate_and_predict_have_modes_and_the_model_works_afterwards(path):
    model = network(steps_per_execution=2)
    before = model.predict(X, batch_size=8, verbose=0)
    with capture.session(path):
        capture.watch(model, "out", what=("output", "logs"))
        loss = model.evaluate(X, Y, batch_size=8, verbose=0)
        model.predict(X, batch_size=8, verbose=0)
    for mode in ("eval", "predict"):
        assert column(path, "out/output", "step", mode=mode) == [0, 1, 2]
        assert_close(values(path, "out/output", mode=mode), np.split(before, 3))
    assert_close(values(path, "logs/loss")[-1:], [loss])
    assert_equal([model.predict(X, batch_size=8, verbose=0)], [before])


def test_training_is_unchanged_by_a_watch_of_everything_and_by_replay(path):
    def train(session):
        model = network(keras.optimizers.Adam(0.01), dropout=0.5)
        with session or contextlib.nullcontext():
            if session:
                capture.watch(model, what=(*WHAT, "slot", "health"))
            model.fit(X, Y, epochs=2, validation_data=(X, Y), **FIT)
        return model

    bare, watched = train(None), train(capture.session(path, replay=True))
    assert_close(watched.get_weights(), bare.get_weights(), 1e-6)
    assert column(path, "health/loss", "epoch", mode="train") == [0] * 6 + [1] * 6
    assert_close(values(path, "out/kernel/slot/momentum")[-1:], [np.array(bare.optimizer.variables[-4])])


def test_gradients_have_no_loss_scale_in_them_and_an_overflow_is_no_fault(path):
    def scaler(scale):
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), initial_scale=scale)

    model = network(scaler(1024.0))
    expected = by_hand(model.get_weights(), [range(4), range(4, 8)])
    with capture.session(path):
        capture.watch(model, what=WHAT[:-1])
        model.fit(X[:8], Y[:8], **FIT)
    for name in ("hidden/output/grad", "hidden/kernel/grad", "hidden/kernel/update"):
        assert_close(values(path, name), expected[name])

    model, path = network(scaler(2.0**127)), path.with_name("overflow")
    with capture.session(path, on_nonfinite="raise", replay=True):
        capture.watch(model, what=("weight_grad", "update"))
        model.fit(X[:4], 100 * Y[:4], **FIT)
    assert not np.isfinite(values(path, "out/kernel/grad")[0]).all()
    assert not values(path, "out/kernel/update")[0].any()


def test_a_gradient_reaches_an_input_and_a_frozen_layer(path):
    model = network()
    expected, kernel = by_hand(model.get_weights(), [range(4)]), model.get_weights()[0]
    model.layers[0].trainable = False
    model.compile("sgd", "mse")
    with capture.session(path):
        capture.watch(model, "hidden", what=("input", "output"), grad=True)
        model.fit(X[:4], Y[:4], **FIT)
    (of_output,), (output,) = expected["hidden/output/grad"], expected["hidden/output"]
    assert_close(values(path, "hidden/output/grad"), [of_output])
    assert_close(values(path, "hidden/input/grad"), [(of_output * (1 - output**2)) @ kernel.T])


class Cell(layers.Layer):
    state_size = 3

    def call(self, x, states):
        total = capture.tap("total", states[0] + x, grad=True)
        return total, [total]


@pytest.mark.filterwarnings("ignore:Layer 'rnn'")
@pytest.mark.parametrize("unroll", [False, True])
def test_a_tap_in_a_cell_and_the_states_of_a_masked_backward_sequence(path, unroll):
    sequences = X.reshape(6, 4, 3).copy()
    sequences[:, 1] = 0
    rnn = layers.RNN(Cell(), go_backwards=True, unroll=unroll, name="rnn")
    model = keras.Sequential([keras.Input((4, 3)), layers.Masking(), rnn])
    with capture.session(path, exclude="total/grad"):
        capture.watch(model, "rnn", what="state")
        model.predict(sequences, verbose=0)
    totals = sequences[:, ::-1].cumsum(1)
    assert_close(values(path, "total"), totals.swapaxes(0, 1))
    assert_close(values(path, "rnn/state/h"), [totals[:, ::-1]])


@only_jax
def test_a_loop_and_a_branch_that_keras_has_first_traced_for_a_shape(path):
    def turn(carry, _):
        return capture.tap("turn", carry) * 2, None

    def branch(x):
        return capture.tap("branch", x)

    def call(x):
        return framework.jax.lax.cond(True, branch, ops.negative, ops.scan(turn, x, None, length=2)[0])

    with capture.session(path):
        model = keras.Sequential([keras.Input((3,), batch_size=4), layers.Lambda(call)])
        model.predict(X[:4], batch_size=4, verbose=0)
    assert_equal(values(path, "turn"), [X[:4], 2 * X[:4]])
    assert_equal(values(path, "branch"), [4 * X[:4]])


def test_attention_scores_with_their_gradient_and_a_patch_of_them(path):
    keras.utils.set_random_seed(0)
    inputs, attention = keras.Input((4, 3)), layers.MultiHeadAttention(2, 2, name="attention")
    model, x = keras.Model(inputs, attention(inputs, inputs)), X.reshape(6, 4, 3)
    model.compile("sgd", "mse")
    scores = np.array(attention(x, x, return_attention_scores=True)[1])
    with capture.patch(model, {"attention/attention": ops.zeros_like}):
        assert not model.predict(x, verbose=0).any()
    with capture.session(path):
        capture.watch(model, "attention", what="attention", prefix="beside")
        capture.watch(model, "attention", what="attention", grad=True)
        model.train_on_batch(x, x)
    for name in ("attention/attention", "beside/attention/attention"):
        assert_close(values(path, name), [scores])
    assert values(path, "attention/attention/grad")[0].shape == scores.shape


def test_taps_in_a_loss_in_a_custom_step_and_on_a_symbolic_tensor(path):
    class Custom(keras.Model):
        def train_step(self, *arguments):
            capture.tap("x", arguments[-1][0])
            return super().train_step(*arguments)

    inputs = keras.Input((3,))
    model = Custom(inputs, layers.Dense(1, kernel_initializer="zeros")(capture.tap("doubled", 2 * inputs)))
    model.compile(keras.optimizers.SGD(0.0), lambda y, output: capture.tap("error", output - y) ** 2)
    model.fit(X, Y, **FIT)
    with capture.session(path):
        model.fit(X, Y, **FIT)
    for name, whole in (("x", X), ("doubled", 2 * X), ("error", -Y)):
        assert_equal(values(path, name), np.split(whole, 6))


def test_peek_and_patch_reach_a_model_that_is_compiled_and_leave_it_as_it_was():
    model = network()
    (k1, b1, k2, b2), before = model.get_weights(), model.predict(X, verbose=0)
    seen = capture.peek(model, X, what=("output", "weight"))
    assert_close([seen["hidden/output"], seen["out/kernel"]], [np.tanh(X @ k1 + b1), k2])
    with capture.patch(model, {"hidden/output": lambda hidden: hidden * 0 + 1}):
        assert_close([model.predict(X, verbose=0)], [np.ones((24, 5)) @ k2 + b2])
    assert_equal([model.predict(X, verbose=0)], [before])
    with capture.patch(model, {"hidden/output/grad": ops.zeros_like}):
        model.fit(X, Y, **FIT)
    assert [(new == old).all() for new, old in zip(model.get_weights(), (k1, b1, k2, b2), strict=True)] == [
        *(True, True),
        *(False, False),
    ]
    with pytest.raises(ValueError, match="must keep that"), capture.patch(model, {"out/output": np.ones(7)}):
        model(X)


def test_peek_and_patch_reach_the_taps_of_a_compiled_function():
    step = framework.jit(framework.grad(lambda x: ops.sum(capture.tap("h", 2 * x, grad=True) ** 2)))
    x = ops.convert_to_tensor(X)
    step(x)
    seen = capture.peek(step, x)
    assert_equal([seen["h"], seen["h/grad"]], [2 * X, 4 * X])
    with capture.patch(step, {"h": lambda h: 3 * h}):
        assert_close([step(x)], [72 * X])
    assert_close([step(x)], [8 * X])


@only_jax
def test_a_patch_leaves_no_program_behind():
    @framework.jit
    def patched_often(x):
        return capture.tap("x", x)

    for factor in range(3):
        with capture.patch(patched_often, {"x": lambda x, factor=factor: x * factor}):
            assert_close([patched_often(X)], [X * factor])
    gc.collect()
    programs = framework.jax.devices()[0].client.live_executables()
    assert "jit_patched_often" not in [one.hlo_modules()[0].name for one in programs]


def test_a_patch_leaves_alone_a_teacher_that_shares_a_compiled_function():
    shared = framework.jit(lambda x: capture.tap("h", x))

    class Net(keras.Model):
        def call(self, x):
            return shared(x)

    student, teacher, x = Net(), Net(), ops.ones(1)

    def both(x):
        return [teacher(x), student(x), teacher(x)]

    for step in (both, framework.jit(both)):
        step(x)
        with capture.patch(student, {"h": ops.zeros_like}):
            assert np.ravel(step(x)).tolist() == [1, 0, 1]


def test_a_model_that_is_loaded_in_a_session_has_its_optimizer(path, tmp_path):
    model = network()
    model.optimizer.build(model.trainable_variables)
    model.optimizer.iterations.assign(7)
    with capture.session(path):
        capture.tap("x", ops.ones(1))
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert int(loaded.optimizer.iterations) == 7


def test_an_error_that_stops_fit_leaves_the_model_its_weights(path):
    model, x = network(), X.copy()
    x[9] = np.nan
    with capture.session(path, on_nonfinite="raise"):
        capture.watch(model, "out")
        with pytest.raises(capture.NonFiniteError):
            model.fit(x, Y, **FIT)
    assert (int(model.optimizer.iterations), column(path, "out/output", "step")) == (3, [0, 1, 2])


@pytest.mark.parametrize(
    ("activation", "loss", "rule"),
    [
        (None, "mse", None),
        ("sigmoid", "mse", "output-mismatch"),
        (None, lambda y, output: ops.mean((y[:, 0] - output) ** 2), "broadcast-loss"),
    ],
)
def test_the_verdict_names_the_layer_and_the_line(path, activation, loss, rule):
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(1).normal(size=(512, 3)).astype("float32")
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(16, "relu"), layers.Dense(1, activation, name="out")]
    )
    model.compile(keras.optimizers.Adam(0.01), loss)
    with capture.session(path):
        capture.watch(model, what="health")
        model.fit(x, 3 * x[:, :1], epochs=4, verbose=0)
    found = capture.check(path)
    assert [(one.rule, one.layer) for one in found[:1]] == [(rule, "out")] * bool(rule)
    assert found.verdict == ("faulty" if rule else "healthy")


def test_a_layer_behind_stop_gradient_is_named_though_the_rest_learns(path):
    cut = layers.Lambda(ops.stop_gradient, output_shape=(5,), name="cut")
    model = keras.Sequential([keras.Input((3,)), layers.Dense(5), cut, layers.Dense(1)])
    model.compile("sgd", "mse")
    with capture.session(path):
        capture.watch(model, what="health")
        model.fit(X, X[:, :1], **FIT)
    assert [(one.rule, one.layer) for one in capture.check(path)] == [("no-gradient", "cut")]


@only_jax
def test_a_hand_written_loop_of_stateless_calls(path):
    jax, model = framework.jax, network()
    optimizer, expected = model.optimizer, by_hand(model.get_weights(), np.arange(24).reshape(6, 4))
    optimizer.build(model.trainable_variables)
    others = [one.value for one in model.non_trainable_variables]

    @jax.value_and_grad
    def loss(weights, x, y):
        return keras.losses.MeanSquaredError()(y, model.stateless_call(weights, others, x)[0])

    @jax.jit
    def step(weights, slots, x, y):
        return optimizer.stateless_apply(slots, loss(weights, x, y)[1], weights)

    state = [one.value for one in model.trainable_variables], [one.value for one in optimizer.variables]
    with capture.session(path):
        capture.watch(model, what=(*WHAT[:-1], "health"))
        for x, y in zip(np.split(X, 6), np.split(Y, 6), strict=True):
            with capture.step():
                state = step(*state, x, y)
    for name in expected.keys() - {"batch/id"}:
        assert_close(values(path, name), expected[name])
    assert_close(values(path, "health/loss"), np.mean(expected["batch/loss"], 1))


@only_jax
@pytest.mark.parametrize("kind", ["data", "model"])
@pytest.mark.parametrize("keep", ["values", "stats"])
def test_a_sharded_value_is_read_whole(path, as_on_accelerator, kind, keep):
    api = keras.distribution
    layouts = api.LayoutMap(api.DeviceMesh((2, 2), ["batch", "model"], api.list_devices()))
    layouts["wide/kernel"] = (None, "model")
    spread = api.DataParallel() if kind == "data" else api.ModelParallel(layout_map=layouts)
    with spread.scope():
        model = keras.Sequential([keras.Input((3,)), layers.Dense(8, name="wide"), layers.Dense(1)])
        model.compile("sgd", "mse")
        kernel = model.get_weights()[0]
        assert len(model.weights[0].value.sharding.device_set) == 4
        with capture.session(path, keep=keep, replay=True):
            capture.watch(model, "wide", what=("output", "weight"))
            model.fit(X[:8], Y[:8], **FIT)
    stats = capture.open(path).stats("wide/output")
    assert stats["step"].tolist() == [0, 1]
    np.testing.assert_allclose(stats["std"][0], (X[:4] @ kernel).std(), 1e-5)
    assert capture.open(path).stats("wide/kernel")["count"].tolist() == [kernel.size] * 2
    if keep == "values":
        assert_close(
            [values(path, "wide/output")[0], values(path, "wide/kernel")[0]], [X[:4] @ kernel, kernel]
        )


@only_jax
def test_health_and_batch_with_explicit_sharding(path):
    jax, model = framework.jax, network()
    expected, others = (
        by_hand(model.get_weights(), [range(4)]),
        [one.value for one in model.non_trainable_variables],
    )

    @jax.jit
    @jax.grad
    def gradient(weights, x, y):
        return keras.losses.MeanSquaredError()(y, model.stateless_call(weights, others, x)[0])

    weights = model.get_weights()
    with (
        jax.set_mesh(jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Explicit,))),
        capture.session(path),
    ):
        capture.watch(model, what=("health", "batch"))
        with capture.step():
            gradient(weights, *jax.device_put((X[:4], Y[:4]), jax.P("batch")))
    assert_close(values(path, "batch/loss"), expected["batch/loss"])
    assert_close(values(path, "hidden/input/sample"), [X[:4]])


@only_jax
@pytest.mark.filterwarnings("ignore:The `native_serialization`")
def test_what_keras_runs_to_build_or_export_or_in_a_dataset_is_not_recorded(path, tmp_path):
    import tensorflow as tf

    double = framework.jit(lambda x: capture.tap("doubled", 2 * x))

    class Double(layers.Layer):
        def build(self, shape):
            double(ops.zeros((1, 3)))

        def call(self, x):
            return double(x)

    with capture.session(path):
        model = keras.Sequential([keras.Input((3,)), scale := layers.Rescaling(3, name="scale"), Double()])
        capture.watch(model, "scale", what="input")
        assert_close(list(tf.data.Dataset.from_tensors(X).map(scale)), [3 * X])
        model(X)
        model.export(tmp_path / "exported", verbose=False)
    assert_equal([*values(path, "scale/input"), *values(path, "doubled")], [X, 6 * X])
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_close([exported.serve(X)], [6 * X])


@pytest.mark.parametrize("weighted", [(40,), (40, 9)], ids=["examples", "positions"])
def test_health_samples_the_weight_of_each_row_that_it_samples(path, weighted):
    """Each target is its own weight."""
    weights = np.arange(np.prod(weighted), dtype="float32").reshape(40, -1)
    targets = np.broadcast_to(weights, (40, 9))[..., None]
    model = keras.Sequential([keras.Input((9, 1)), layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    with capture.session(path):
        capture.watch(model, what="health")
        model.train_on_batch(np.ones((40, 9, 1)), targets, sample_weight=weights)
    sampled, of_rows = (values(path, f"health/compared/0/{part}") for part in ("targets", "weights"))
    assert len(np.unique(sampled)) > 25
    assert_equal(of_rows, sampled)


@only_jax
def test_jax_finds_no_leaked_tracer_in_a_watched_model(path):
    model = network()
    expected = np.mean((model(X[:4]) - Y[:4]) ** 2)
    with framework.jax.checking_leaks(), capture.session(path, replay=True):
        capture.watch(model, what="health")
        model.fit(X[:4], Y[:4], sample_weight=np.ones(4), **FIT)
    assert_close(values(path, "health/loss"), [expected])
