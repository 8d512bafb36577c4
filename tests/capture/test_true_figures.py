"""Whatever a step does, its records are all there, and each is the figure that its name says."""

import collections
import dataclasses
import importlib

import numpy as np
import pytest
import tensorflow as tf
from small_models import ONE, ZERO, scale
from stored import assert_close, column, records, values

import capture

QUIET = {"verbose": 0, "shuffle": False}


def by_for(dataset, body):
    for x in dataset:
        body(x)


def by_for_with_break(dataset, body):
    for x in dataset.repeat():
        body(x)
        if x[0, 0] == 3:
            break


def by_reduce(dataset, body):
    dataset.reduce(0, lambda count, x: (body(x), count + 1)[1])


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("loop", [by_for, by_for_with_break, by_reduce])
def test_a_loop_over_a_dataset_is_part_of_the_step(path, keras, loop, jit):
    model = scale(keras, 2.0)

    def body(x):
        with tf.GradientTape() as tape:
            loss = capture.tap("h", model(x), grad=True) ** 2
        return tape.gradient(loss, model.trainable_weights)

    @tf.function
    def epoch(dataset):
        capture.tap("before", tf.constant(0))
        loop(dataset, tf.function(body, jit_compile=True) if jit else body)
        capture.tap("after", tf.constant(0))

    dataset = tf.data.Dataset.from_tensor_slices(np.float32([[1], [2], [3]])).batch(1)
    with capture.session(path, steps=[7]):
        capture.watch(model, what="weight")
        for step in (6, 7):
            with capture.step(step):
                epoch(dataset)
    assert [(r.step, r.call, r.value.item()) for r in records(path, "h/grad")] == [
        (7, 0, 4),
        (7, 1, 8),
        (7, 2, 12),
    ]
    assert [(r.step, r.value.item()) for r in records(path, "d/kernel")] == [(7, 2)]
    order = capture.open(path).index().sort_values("seq")["name"].tolist()
    assert order == ["before", "d/kernel", *["h", "h/grad"] * 3, "after"]


def test_a_loop_over_a_dataset_that_was_traced_before_the_session_records(path):
    epoch = tf.function(lambda dataset: by_for(dataset, lambda x: capture.tap("x", x)))
    epoch(dataset := tf.data.Dataset.range(2))
    with capture.session(path, on_error="raise"):
        epoch(dataset)
    assert values(path, "x") == [0, 1]


def test_a_tap_in_a_dataset_that_was_built_before_the_session_is_named(tmp_path):
    def tapped(x):
        return capture.tap("early", x)

    dataset = tf.data.Dataset.range(2).map(tapped)
    with pytest.warns(capture.CaptureWarning, match="'early'.*tf.data"), capture.session(tmp_path / "a"):
        list(dataset)
    with capture.session(tmp_path / "b"):
        dataset = tf.data.Dataset.range(2).map(tapped)
        list(dataset)
    assert values(tmp_path / "b", "early") == [0, 1]


def test_a_tap_in_a_dataset_inside_an_earlier_dataset_is_named(path):
    def inner(count):
        return tf.data.Dataset.range(count).map(lambda x: capture.tap("inner", x))

    dataset = tf.data.Dataset.range(3).interleave(inner)
    with pytest.warns(capture.CaptureWarning, match="'inner'.*tf.data"), capture.session(path):
        list(dataset)


def test_a_script_whose_path_looks_like_a_librarys(tmp_path, path):
    script = tmp_path / "learn-keras/src/tensorflow/t.py"
    script.parent.mkdir(parents=True)
    code = """
import capture, tensorflow as tf
def build():
    @tf.function
    def f(x):
        with tf.name_scope("capture"):
            return capture.tap("x", x + 1)
    with capture.session(path):
        f(tf.constant(1))
    return capture.tensors(f, tf.constant(1)).set_index("name")["source"]
"""
    script.write_text(code)
    names = {"__name__": "t", "path": path}
    exec(compile(code, script, "exec"), names)
    assert names["build"]()["capture/add:0"] == f"{script}:7"
    assert values(path, "x") == [2]


@pytest.mark.parametrize("eager", [False, True])
def test_variables_and_layers_that_come_later_are_watched(path, eager):
    keras = importlib.import_module("keras")
    model = scale(keras)
    with capture.session(path):
        capture.watch(model, what=("weight", "weight_grad"))
        for change in (lambda: None, lambda: model.layers[0].enable_lora(2)):
            change()
            model.compile("sgd", "mse", run_eagerly=eager)
            model.fit(ONE, ZERO, **QUIET)
        model.add(keras.layers.Dropout(0.5, name="drop"))
        model.compile("sgd", "mse", run_eagerly=eager)
        seed = model.layers[-1].seed_generator.state.numpy()
        model.fit(ONE, ZERO, **QUIET)
    assert column(path, "d/lora_kernel_a/grad", "step") == [1, 2]
    assert column(path, "d/kernel", "step") == [0, 1, 2]
    assert_close(values(path, "drop/seed_generator_state"), [seed], tolerance=0)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_cell_of_a_stock_layer(path, keras, kind):
    layer = getattr(keras.layers, kind)(2, return_sequences=True, name="rnn")
    model = keras.Sequential([keras.Input((3, 1)), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x = np.float32([[[1], [2], [3]]])
    with capture.session(path):
        capture.watch(model, layer.cell, what=("output", "output_grad"))
        model.fit(x, np.zeros((1, 3, 2)), **QUIET)
    name = f"rnn/{layer.cell.name}/output/0"
    assert_close(values(path, name), list(np.swapaxes(model(x), 0, 1)))
    assert sorted(column(path, f"{name}/grad", "call")) == [0, 1, 2]


@pytest.mark.parametrize("built", [False, True])
def test_a_subclass_of_an_attention_layer_that_is_the_watched_model(path, keras, built):
    class SelfAttention(keras.layers.MultiHeadAttention):
        pass

    layer, x = SelfAttention(2, 2, name="own"), tf.random.normal((1, 3, 4))
    if built:
        layer(x, x)
    with capture.session(path):
        capture.watch(layer, what="attention")
        layer(x, x)
    assert_close(values(path, "own/attention"), [layer(x, x, return_attention_scores=True)[1]])


@pytest.mark.parametrize("derived", [False, True])
def test_each_loss_goes_to_the_model_whose_output_it_judges(path, keras, compiled, derived):
    g, d, unwatched = scale(keras, 2.0), scale(keras, 3.0), scale(keras, 5.0)
    mse, change = (
        keras.losses.MeanSquaredError(),
        (lambda t: -tf.reshape(t, [-1, 1])) if derived else lambda t: t,
    )

    @compiled
    def step(z):
        fake = g(z)
        changed = change(fake)
        verdict = d(fake)
        return mse(ZERO, changed), mse(ZERO, change(verdict)), mse(ZERO, change(unwatched(z)))

    with capture.session(path):
        capture.watch(g, what="batch", prefix="G")
        capture.watch(d, what="batch", prefix="D")
        with capture.step():
            step(tf.constant(ONE))
    assert_close(values(path, "G/batch/loss"), [[4]])
    assert_close(values(path, "D/batch/loss"), [[36]])


def test_a_loss_that_cannot_be_traced_to_one_of_several_models_is_reported(path, keras):
    g, d = scale(keras, 2.0), scale(keras, 3.0)
    with pytest.warns(capture.CaptureWarning, match="several models"), capture.session(path):
        capture.watch(g, what="batch", prefix="G")
        capture.watch(d, what="batch", prefix="D")
        keras.losses.MeanSquaredError()(ZERO, d(g(ONE)).numpy())
    assert not [name for name in capture.open(path).taps if "loss" in name]


def test_a_compiled_loss_stays_with_its_model_when_a_part_is_watched_too(path, keras):
    inner = scale(keras, 2.0)
    model = keras.Sequential([keras.Input((1,)), inner, scale(keras, 3.0)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    with capture.session(path):
        capture.watch(model, what="batch")
        capture.watch(inner, what="batch", prefix="inner")
        model.fit(ONE, ZERO, **QUIET)
    assert_close(values(path, "batch/loss"), [[36]])


@pytest.mark.parametrize(
    ("reduction", "expected"), [("mean_with_sample_weight", [2, 0]), ("mean", [1, 0]), ("sum", [1, 0])]
)
def test_the_losses_of_examples_give_the_reported_loss(path, reduction, expected):
    keras = importlib.import_module("keras")
    model = scale(keras)
    model.compile("sgd", keras.losses.MeanSquaredError(reduction=reduction))
    with capture.session(path):
        capture.watch(model, what="batch")
        logs = model.fit(np.float32([[1], [2]]), np.zeros(2), sample_weight=np.float32([1, 0]), **QUIET)
    assert_close(values(path, "batch/loss"), [expected])
    assert logs.history["loss"] == [(np.sum if reduction == "sum" else np.mean)(expected)]


@pytest.mark.parametrize(
    ("reductions", "expected"),
    [
        (("sum_over_batch_size", "sum"), [9, 36]),
        (("sum", "sum"), [5, 20]),
        (("sum_over_batch_size",) * 2, [5, 20]),
    ],
)
def test_the_losses_of_two_outputs_under_xla(path, keras, reductions, expected):
    x = keras.Input((1,))
    model = keras.Model(x, [scale(keras, 1.0)(x), scale(keras, 2.0)(x)])
    model.compile("sgd", [keras.losses.MeanSquaredError(reduction=r) for r in reductions], jit_compile=True)
    with capture.session(path):
        capture.watch(model, what="batch")
        logs = model.fit(np.float32([[1], [2]]), [np.zeros((2, 1))] * 2, **QUIET)
    assert_close(values(path, "batch/loss"), [expected])
    assert logs.history["loss"] == [(np.sum if set(reductions) == {"sum"} else np.mean)(expected)]


def test_a_loss_that_is_a_metric_too_is_stored_once(path, keras):
    model, loss = scale(keras), keras.losses.MeanSquaredError()
    model.compile("sgd", loss, metrics=[loss])
    with capture.session(path):
        capture.watch(model, what="batch")
        model.fit(np.float32([[1], [2]]), np.zeros(2), sample_weight=np.float32([1, 3]), **QUIET)
    assert_close(values(path, "batch/loss"), [[1, 12]])


def test_only_a_metric_keeps_a_loss_out_of_the_batch_whatever_the_functions_are_named(path, keras, compiled):
    class Error(keras.metrics.Mean):
        def update_state(self, y, y_pred):
            if y[0, 0] < 1:  # which needs AutoGraph
                y = y - 1
            super().update_state(keras.losses.MeanAbsoluteError()(y, y_pred))

    class Memory(keras.layers.Layer):
        def update_state(self):
            pass

        def call(self, x):
            return x

    model, metric = keras.Sequential([keras.Input((1,)), scale(keras), Memory(name="memory")]), Error()

    def update_state_of_agent(x):
        y_pred = model(x)
        metric.update_state(0 * x, y_pred)
        return keras.losses.MeanSquaredError()(0 * x, y_pred)

    with capture.session(path), capture.step():
        capture.watch(model, "memory", what=("batch", "output"))
        compiled(update_state_of_agent)(tf.constant([[1.0], [2.0]]))
    assert_close(values(path, "batch/loss"), [[1, 4]])
    assert_close(values(path, "memory/output"), [[[1], [2]]])
    assert float(metric.result()) == 2.5


def test_a_layer_that_runs_for_a_mask_or_a_shape_of_the_users_records_nothing(path, keras, compiled):
    def compute_mask(x):
        return capture.tap("x", x)

    class Masked(keras.layers.Layer):
        def call(self, x):
            return compute_mask(x)

        def compute_mask(self, x, mask=None):
            return compute_mask(x)[:, 0] > 0

        def compute_output_shape(self, shape):
            return compute_mask(tf.zeros(shape)).shape

    layer = Masked()
    with capture.session(path):
        compiled(lambda x: layer(x))(tf.ones((1, 1)))
        layer.compute_output_shape((1, 1))
    assert_close(values(path, "x"), [[[1]]])


def test_a_loss_that_a_layer_adds_is_not_the_batchs(path, keras):
    class Penalty(keras.layers.Layer):
        def call(self, x):
            self.add_loss(keras.losses.MeanAbsoluteError()(0 * x, x))
            return x

    model = keras.Sequential([keras.Input((1,)), scale(keras), Penalty()])
    model.compile("sgd", "mse")
    with capture.session(path):
        capture.watch(model, what="batch")
        model.fit(np.float32([[1], [2]]), np.zeros(2), **QUIET)
    assert_close(values(path, "batch/loss"), [[1, 4]])


def test_layers_that_adapt_are_watched(path, keras):
    words = keras.layers.TextVectorization(output_sequence_length=2, name="words")
    words.adapt(["a a b"])
    norm = keras.layers.Normalization(axis=None, name="norm")
    norm.adapt(np.float32([0, 4]))
    model = keras.Sequential([keras.Input((1,), dtype="string"), words, norm, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with capture.session(path):
        capture.watch(model, what=("input", "output", "weight", "weight_grad"))
        model.fit(tf.constant([["b a"]]), ZERO, **QUIET)
    assert_close(values(path, "words/output"), [[[3, 2]]])
    assert_close(values(path, "norm/output"), [[[0.5, 0]]])
    assert values(path, "norm/mean") == [2]


def test_a_loss_with_a_call_operator_of_its_own_is_reported(path, keras):
    class Tenfold(keras.losses.MeanSquaredError):
        def __call__(self, *args, **kwargs):
            return 10 * super().__call__(*args, **kwargs)

    model = scale(keras)
    model.compile("sgd", Tenfold())
    with pytest.warns(capture.CaptureWarning, match="Tenfold overrides"), capture.session(path):
        capture.watch(model, what="batch")
        model.fit(ONE, ZERO, **QUIET)


def test_ragged_targets(path):
    keras = importlib.import_module("tf_keras")
    model = scale(keras, shape=(None, 1), ragged=True)
    model.compile("sgd", "mse")
    x = tf.ragged.constant([[[1.0], [2.0]], [[3.0]]], ragged_rank=1)
    with capture.session(path):
        capture.watch(model, what="batch")
        (reported,) = model.fit(x, x * 0, **QUIET).history["loss"]
    (losses,) = values(path, "batch/loss")
    assert_close([losses, losses.mean()], [[10 / 3, 6], reported])


@pytest.mark.parametrize("ids", [[1, 1], [2, 0, 2, 1, 2], [0, 1]])
def test_the_rows_of_an_id_that_repeats_are_summed(path, compiled, ids):
    table = tf.Variable(tf.ones([3, 2]))

    @compiled
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, ids)[:, 0]) ** 2
        gradient = tape.gradient(loss, table)
        for keep in ("values", "stats"):
            capture.tap(keep, gradient, keep=keep, histogram=True)
        sparse = tf.SparseTensor(
            tf.cast(tf.stack([ids, 0 * ids], 1), tf.int64), 0 * ids + 2 * len(ids), [3, 2]
        )
        capture.tap("sparse", sparse, keep="stats")

    with capture.session(path):
        step(tf.constant(ids))
    sums = 2.0 * len(ids) * np.unique(ids, return_counts=True)[1]
    for name in ("values", "stats", "sparse"):
        rows = sums if name == "sparse" else np.concatenate([sums, 0 * sums])
        found = capture.open(path).stats(name).iloc[0][["count", "max", "l2", "mean", "zeros", "nans"]]
        assert_close(
            list(found), [rows.size, rows.max(), np.linalg.norm(rows), rows.mean(), sum(rows == 0), 0]
        )


@pytest.mark.parametrize("where", ["session", "watch"])
def test_examples_cuts_no_variable(path, keras, where):
    model = scale(keras, shape=(16,))
    model.compile("sgd", "mse")
    options = {"session": {}, "watch": {}} | {where: {"examples": 4}}
    with capture.session(path, **options["session"]):
        capture.watch(model, what=("output", "weight", "weight_grad", "update"), **options["watch"])
        model.fit(np.ones((8, 16)), np.zeros(8), **QUIET)
        capture.tap("by hand", model.weights[0])
    shapes = {name: values(path, name)[0].shape for name in capture.open(path).taps}
    assert shapes.pop("d/output") == (4, 1)
    assert shapes == dict.fromkeys(["d/kernel", "d/kernel/grad", "d/kernel/update", "by hand"], (16, 1))


@pytest.mark.parametrize("marked", [False, True])
def test_two_backward_passes_through_one_tap(path, compiled, marked):
    w = tf.Variable(3.0)

    @compiled
    def step():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = capture.tap("h", w, grad=True) ** 2
            penalty = inner.gradient(loss, w) ** 2
        return outer.gradient(penalty, w)

    with capture.session(path):
        for _ in range(2):
            (capture.step()(step) if marked else step)()
    found = [(r.step, r.call, r.backward, r.value) for r in records(path, "h/grad")]
    assert found == [(0, 0, 0, 6), (0, 0, 1, 24), (1, 0, 0, 6), (1, 0, 1, 24)]


@pytest.mark.parametrize("nested", [False, True])
def test_a_model_in_a_loop_stores_its_weights_once_a_step(path, keras, compiled, nested):
    model = scale(keras)
    call = tf.function(model) if nested else model

    @compiled
    def step(x):
        for _ in tf.range(50):
            x = call(x)
        return x

    with capture.session(path):
        capture.watch(model, what=("weight", "output"))
        for kernel in (1, -1):
            model.set_weights([kernel * ONE])
            with capture.step():
                step(tf.constant(ONE))
    assert [(r.step, r.value.item()) for r in records(path, "d/kernel")] == [(0, 1), (1, -1)]
    assert len(records(path, "d/output")) == 100


@pytest.mark.parametrize("first", [False, True])
def test_a_model_in_both_branches_stores_its_weights_whichever_runs(path, keras, compiled, first):
    model = scale(keras, 2.0)

    @compiled
    def step(flag):
        return tf.cond(flag, lambda: model(ONE), lambda: model(-ONE))

    with capture.session(path):
        capture.watch(model, what="weight")
        with capture.step():
            step(tf.constant(first))
    assert_close(values(path, "d/kernel"), [2 * ONE])


def test_a_train_step_that_may_skip_its_first_call_of_a_model_stores_its_weights(path, keras):
    part = scale(keras, 2.0)

    class Skipping(keras.Model):
        def train_step(self, data):
            x = data[0][0, 0]
            y = tf.cond(x > 0, lambda: part(ONE), lambda: tf.constant(ONE))
            return {"loss": tf.reduce_sum(y + part(ONE))}

    model = Skipping()
    model.compile("sgd")
    with capture.session(path):
        capture.watch(part, what="weight")
        model.fit(np.float32([[1], [-1]]), np.zeros((2, 1)), batch_size=1, **QUIET)
    assert [(r.step, r.value.item()) for r in records(path, "d/kernel")] == [(0, 2), (1, 2)]


def test_a_batch_of_numpy_arrays_and_python_numbers(path, keras, compiled):
    model = scale(keras, 2.0)
    layer = keras.layers.Rescaling(1.0, name="r")
    x, y = np.float32([[1], [2]]), np.float32([[0], [1]])

    @compiled
    def step():
        layer(x)
        return keras.losses.MeanSquaredError()(y, model(x), sample_weight=[1.0, 3.0])

    with capture.session(path):
        capture.watch(model, what="batch")
        capture.watch(layer, what="input")
        with capture.step():
            step()
        x[:] = 0
    expected = {"x": [[1], [2]], "y": [[0], [1]], "sample_weight": [1, 3], "loss": [4, 27]}
    assert {name: values(path, f"batch/{name}")[0].tolist() for name in expected} == expected
    assert_close(values(path, "r/input"), [[[1], [2]]])


class Outputs(collections.OrderedDict):
    pass


class Row(list):
    pass


class Pair(tuple):
    pass


def test_a_tap_gives_back_the_types_that_it_was_given(path):
    x = tf.constant(1.0)
    given = Outputs(row=Row([x]), pair=Pair([x, x]), default=collections.defaultdict(list, a=x))
    given.label = "kept"
    with capture.session(path), tf.GradientTape() as tape:
        tape.watch(x)
        result = capture.tap("all", given, grad=True)
        tape.gradient(sum([*result["row"], *result["pair"], result["default"]["a"]]), x)
    assert (type(result), result.label) == (Outputs, "kept")
    assert [type(part) for part in result.values()] == [Row, Pair, collections.defaultdict]
    assert given["row"][0] is x
    assert values(path, "all/row/0/grad") == [1]


def test_a_callback_that_has_no_hash(path, compiled):
    @dataclasses.dataclass
    class Collect:
        seen: list

        def __call__(self, record):
            self.seen.append(record.value.item())

    first, second = Collect([]), Collect([])
    step = compiled(lambda x: capture.tap("x", capture.tap("x", x, callback=first) + 1, callback=second))
    with capture.session(path):
        step(tf.constant(1))
    assert (first.seen, second.seen) == ([1], [2])


def test_every_op(path):
    def with_loop(x):
        for _ in tf.range(2):
            x = x + 1 if x > 3 else x + 2
        return x

    double, loop = tf.function(lambda x: 2 * x), tf.function(with_loop, jit_compile=True)
    with capture.session(path):
        capture.watch_ops(double, "*")
        capture.watch_ops(loop, "*", prefix="loop/")
        with pytest.raises(ValueError, match="empty"):
            capture.watch_ops(double, [])
        assert (double(tf.constant(3)), loop(tf.constant(3))) == (6, 6)
    assert (values(path, "Identity:0"), values(path, "loop/Identity:0")) == ([6], [6])


def test_a_tap_in_the_condition_of_a_compiled_loop_is_reported(path):
    @tf.function(jit_compile=True)
    def count(n):
        return tf.while_loop(lambda i: capture.tap("i", i) < n, lambda i: [i + 1], [0])[0]

    with pytest.warns(capture.CaptureWarning, match="condition of a loop"), capture.session(path) as session:
        assert count(tf.constant(2)) == 2
    assert session.dropped == {"i": 1}
