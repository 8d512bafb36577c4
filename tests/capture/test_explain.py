"""From a kept step to the op, layer, line and examples at fault."""

import contextlib
import runpy
import subprocess
import sys

import keras as keras3
import numpy as np
import planted
import pytest
import tensorflow as tf
from planted import BATCH, FAULTS, ROW, STEP, build, data, hand_written

import capture

FIT = {"batch_size": BATCH, "shuffle": False, "verbose": 0}
SLOW = pytest.mark.slow


def recording(path, **options):
    return capture.session(path, replay=True, on_nonfinite="ignore", on_error="raise", **options)


def assert_cause(cause, name, examples=None):
    fault = FAULTS[name]
    expected = fault.step, fault.op, fault.phase, fault.layer, examples or fault.examples
    assert (cause.step, cause.op, cause.phase, cause.layer, cause.examples) == expected, cause
    assert cause.source == (fault.mark and planted.line_of(fault.mark))


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize(
    ("flavor", "jit"),
    [
        ("keras", False),
        *(
            pytest.param(*way, marks=SLOW)
            for way in [("keras", True), ("tf_keras", False), ("tf_keras", True)]
        ),
    ],
)
def test_a_planted_fault(path, flavor, jit, name):
    keras = pytest.importorskip(flavor)
    keras.utils.set_random_seed(0)
    # XLA passes over an id that is out of range, and on a CPU it computes float16 in float32.
    silent = jit and name in ("id", "float16")
    with (
        contextlib.suppress(tf.errors.InvalidArgumentError),
        capture.session(path, replay=[STEP] * silent, on_nonfinite="ignore"),
    ):
        build(keras, name, jit_compile=jit).fit(*data(name), **FIT)
    assert capture.open(path).replayable[0] == FAULTS[name].step

    model = build(keras, name, jit_compile=jit)
    before = model.get_weights()
    cause = capture.explain(path, model)
    if flavor == "tf_keras" and name == "id":
        cause = capture.Cause(**vars(cause) | {"op": cause.op.replace("ResourceGather", "GatherV2")})
    assert_cause(cause, name)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=SLOW)])
def test_a_hand_written_loop(path, keras, jit):
    step = hand_written(build(keras, "sqrt"), jit_compile=jit)
    with pytest.warns(capture.CaptureWarning, match=r"step 3 left.*first.*kernel.*capture.explain\("):  # noqa: SIM117
        with capture.session(path, replay=True):
            for x, y in tf.data.Dataset.from_tensor_slices(data("sqrt")).batch(BATCH):
                with capture.step():
                    step(x, y=y)
    cause = capture.explain(capture.open(path), hand_written(build(keras, "sqrt"), jit_compile=jit))
    assert_cause(cause, "sqrt")
    assert str(cause).startswith(
        "Step 3: SqrtGrad made the first Inf, in the backward pass of the layer 'odd', on example 5.\n  planted.py:"
    )


def test_a_custom_train_step_with_dropout_several_steps_a_call_and_a_shuffled_generator(path):
    class Custom(keras3.Model):
        def __init__(self):
            super().__init__()
            self.net = build(keras3, "sqrt", dropout=True)
            self.net.name = "net"
            self.compile("sgd", steps_per_execution=4)

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.net(batch["x"], training=True) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.net.trainable_weights), self.net.trainable_weights)
            return {"loss": loss}

    x, seen = data("sqrt")[0], []

    def batches():
        for rows in np.random.default_rng(1).permutation(len(x)).reshape(-1, BATCH):
            seen.append(rows.tolist())
            yield {"x": x[rows]}

    dataset = tf.data.Dataset.from_generator(batches, output_signature={"x": tf.TensorSpec([None, 4])})
    with recording(path):
        Custom().fit(dataset, steps_per_epoch=6, shuffle=False, verbose=0)
    step, row = np.argwhere(np.array(seen[:6]) == STEP * BATCH + ROW)[0]
    cause = capture.explain(path, Custom())
    assert (cause.step, cause.op, cause.layer, cause.examples) == (step, "SqrtGrad", "net/odd", [row])


@pytest.mark.parametrize("loop", ["fit", pytest.param("hand", marks=SLOW)])
@pytest.mark.slow
def test_a_mirrored_step_is_explained_on_one_replica(path, keras, loop, mirrored):
    strategy = mirrored
    dataset = tf.data.Dataset.from_tensor_slices(data("sqrt")).batch(BATCH)
    with recording(path), strategy.scope():
        model = build(keras, "sqrt")
        if loop == "fit":
            model.fit(dataset, shuffle=False, verbose=0)
        step = hand_written(model, strategy)
        for batch in strategy.experimental_distribute_dataset(dataset) if loop == "hand" else ():
            with capture.step():
                step(*batch)
    alone = build(keras, "sqrt")
    assert_cause(
        capture.explain(path, alone if loop == "fit" else hand_written(alone, tf.distribute.get_strategy())),
        "sqrt",
    )
    assert_cause(capture.explain(path, model if loop == "fit" else step), "sqrt")


def test_a_nan_that_only_xla_makes(path):
    w = tf.Variable(1.0)

    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x * tf.sqrt(w * x))  # at 0, eager code takes the gradient of the root for 0
        w.assign_sub(0.1 * tape.gradient(loss, w))

    with recording(path), capture.step():
        step(tf.constant([1.0, 0.0]))
    cause = capture.explain(path, step)
    assert (cause.op, cause.examples) == ("SqrtGrad", [1])


def test_a_healthy_model_with_masks_has_no_cause(path):
    with capture.session(path, replay=[2]):
        build(keras3, "healthy").fit(*data("healthy"), **FIT)
    assert capture.open(path).replayable == [2]
    assert capture.explain(path, build(keras3, "healthy")) is None


@pytest.mark.parametrize("persistent", [False, pytest.param(True, marks=SLOW)])
def test_a_step_that_the_loss_scaler_skips_counts_only_once_the_scale_is_gone(path, keras, persistent):
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, y = data("sqrt", steps=20)
    x[ROW :: BATCH if persistent else len(x)] = 0
    with recording(path):
        build(keras, "sqrt").fit(x, y, **FIT)
    assert capture.open(path).replayable == [14] * persistent  # from 2**15 down to 1
    if persistent:
        cause = capture.explain(path, build(keras, "sqrt"))
        assert (cause.op, cause.examples) == ("SqrtGrad", [ROW])


@pytest.mark.parametrize("source", ["random", "python", "code"])
def test_a_step_that_does_not_reproduce_gets_no_cause(path, source):
    w, values = tf.Variable(1.0), iter([1.0, -1.0, *[1.0] * 9])

    def make(sign=1.0):
        draw = {
            "random": lambda x: (
                x + 0 * tf.random.uniform([]) if sign < 0 else tf.abs(x) + 0 * tf.random.uniform([])
            ),
            "python": lambda _: tf.ensure_shape(tf.py_function(lambda: next(values), [], tf.float32), []),
            "code": lambda x: x if sign < 0 else tf.abs(x),
        }[source]
        return tf.function(lambda x: w.assign_add(tf.math.log(draw(x))), autograph=False)

    step = make(-1.0)
    with recording(path):
        for x in (1.0, -1.0):
            with capture.step():
                step(tf.constant(x))
    words = {"random": "RandomUniform", "python": "EagerPyFunc", "code": "no bad value"}[source]
    with pytest.raises(capture.ReplayError, match=f"Step 1 does not reproduce.*{words}"):
        capture.explain(path, make())
    assert np.isnan(w)


def test_a_nan_in_a_tap_keeps_its_step_and_the_error_says_how_to_explain_it(tmp_path):
    w = tf.Variable(1.0)
    for replay, words in ((False, "replay=True"), (True, r"capture.explain\('.*True', model\)")):
        step = tf.function(lambda x: w.assign_add(tf.maximum(capture.tap("log", tf.math.log(x)), 0)))
        with (  # noqa: PT012
            pytest.raises(capture.NonFiniteError, match=f"'log'.*{words}"),
            capture.session(tmp_path / str(replay), replay=replay, on_nonfinite="raise"),
        ):
            for x in (1.0, 1.0, 0.0, 1.0):
                with capture.step():
                    step(tf.constant(x))
    run = capture.open(tmp_path / "True")
    assert (run.replayable, run.taps, run.dropped) == ([2], ["log"], {})
    assert capture.explain(run, step) is None  # it reached neither the result nor the variable


def test_capture_run_explains_as_the_script_ends(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import sys; sys.path.append({str(planted.Path(planted.__file__).parent)!r})\n"
        "import keras, planted\n"
        "planted.build(keras, 'sqrt').fit(*planted.data('sqrt'), batch_size=8, shuffle=False, verbose=0)\n"
        "sys.exit(3)"
    )
    command = [sys.executable, "-m", "capture", "run", "-o", "run", "--replay", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 3
    run = capture.open(tmp_path / "run")
    assert_cause(run.cause, "sqrt")
    assert "SqrtGrad made the first Inf" in " ".join(done.stderr.split())
    first = capture.check(run)[0]
    assert (first.rule, first.name, first.step) == ("cause", "odd", STEP)
    capture.report(run, tmp_path / "report.html")
    assert "SqrtGrad made the first" in (tmp_path / "report.html").read_text()


def explained(path, step, *batch):
    with contextlib.suppress(tf.errors.InvalidArgumentError), recording(path), capture.step():
        step(*batch)
    return capture.explain(path, step)


def descend(forward, **options):
    w = tf.Variable(1.0)

    def step(*batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(w, *batch))
        w.assign_sub(tape.gradient(loss, w))
        return loss

    return tf.function(step, autograph=False, **options)


def test_a_step_with_an_input_signature(path):
    step = descend(lambda w, x: w * tf.math.log(x), input_signature=[tf.TensorSpec([None])])
    assert explained(path, step, tf.constant([1.0, 0.0])).examples == [1]


@pytest.mark.parametrize(
    ("forward", "batch"),
    [
        (lambda w, x: w * tf.math.log(x.flat_values), lambda: [tf.ragged.constant([[1.0, 1, 1], [1], [0]])]),
        (lambda w, weights, x: w * tf.math.log(x), lambda: [tf.ones(2), tf.constant([[1.0], [1], [0]])]),
        (lambda w, x: w * tf.where(x == 0, 0.0, tf.math.log(x)), lambda: [tf.constant([0.0, 1, -1])]),
    ],
    ids=["ragged", "after what is no batch", "beside one that is left out"],
)
def test_the_example_at_fault(path, forward, batch):
    assert explained(path, descend(forward), *batch()).examples == [2]


def test_the_line_inside_map_fn(path):
    step = descend(lambda w, x: tf.map_fn(planted.square_root, w * x))
    assert explained(path, step, tf.zeros((1, 2))).source == planted.line_of("sqrt")


@pytest.mark.parametrize("kind", ["plain", "recomputed", "custom"])
def test_a_module_is_named_whatever_makes_its_gradient(path, kind):
    class Inner(tf.Module):
        def __call__(self, x):
            if kind == "custom":
                return tf.custom_gradient(lambda x: (x * 1, lambda gradient: gradient / x))(x)
            return (tf.recompute_grad(tf.sqrt) if kind == "recomputed" else tf.sqrt)(x)

    class Outer(tf.Module):
        def __call__(self, w, x):
            return self.parts[1](self.parts[0](w) * x)

    model = Outer()
    model.parts = [Inner(), Inner()]
    cause = explained(path, descend(model), tf.constant([1.0, 0.0]))
    assert (cause.phase, cause.layer, cause.examples) == ("backward", "inner_1", [1])


def test_a_graph_with_no_python_code_is_blamed_and_not_its_variable(path):
    v = tf.Variable(1.0)
    log = tf.function(lambda x: tf.math.log(v * x), autograph=False).get_concrete_function(tf.ones(2))
    cause = explained(path, descend(lambda w, x: w * tf.stop_gradient(log(x))), tf.constant([1.0, 0.0]))
    assert str(cause).startswith("Step 0: PartitionedCall made the first Inf")


def test_an_error_on_the_second_replica(path, mirrored):
    with mirrored.scope():
        w = tf.Variable([1.0, 2.0])

    def gradient(ids):
        with tf.GradientTape() as tape:
            loss = tf.gather(w * 1, ids)
        return tf.convert_to_tensor(tape.gradient(loss, w))

    ids = mirrored.experimental_distribute_values_from_function(
        lambda context: tf.constant([0, 1 + context.replica_id_in_sync_group])
    )
    cause = explained(path, tf.function(lambda ids: mirrored.run(gradient, (ids,)), autograph=False), ids)
    assert (cause.op, cause.phase, cause.examples) == ("GatherV2", "forward", [3])


def test_variables_that_look_alike_are_paired_by_their_numbers(path):
    def make(*names):
        made = {name: tf.Variable(float(name[-1]), name=name) for name in names}
        first, second = (made[name] for name in sorted(names))
        return tf.function(lambda: first.assign_add(10 * second), autograph=False)

    with capture.session(path, replay=[0]), capture.step():
        make("w_1", "w_2")()
    assert float(capture.replay(path, make("w_4", "w_3"))) == 21


@pytest.mark.parametrize(
    ("forward", "x", "examples"),
    [
        (lambda w, x: w * tf.math.log(tf.transpose(x)), [[1, 1], [0, 1]], [1]),
        (lambda w, x: w * tf.math.log(x[x >= 0]), [[1, 0], [-1, -1]], [0]),
        (lambda w, x: w * tf.reduce_sum(x[:, 1]), [[np.nan, 1], [1, np.nan]], [1]),
        (lambda w, x: w * tf.exp(tf.reduce_mean(x) + x * 0), [1, 2, 3, 1e4, 4], [3]),
        (lambda w, x: w * tf.math.log(x * 0), [2, 5, 1, 7], []),
    ],
    ids=["transposed", "masked", "beside a harmless one", "coupled", "whatever the example"],
)
def test_an_example_is_established_by_experiment(path, forward, x, examples):
    assert explained(path, descend(forward), tf.constant(x, tf.float32)).examples == examples


def test_a_nan_that_is_masked_too_late_leaks_through_the_backward_pass(path):
    def forward(w, batch):
        scaled = w * batch["age"]
        return tf.where(tf.math.is_nan(batch["age"]), 0.0, scaled) + batch["height"]

    cause = explained(path, descend(forward), {"age": tf.constant([1, np.nan, 3]), "height": tf.ones(3)})
    assert (cause.op, cause.examples) == ("Input", [1])
    assert cause.source == f"{__file__}:{forward.__code__.co_firstlineno + 1}"
    assert "The input 'age' holds a NaN" in str(cause)
    assert "leaks through the backward pass" in str(cause)


def test_the_line_is_the_users_and_not_an_installed_packages(tmp_path, path):
    file = tmp_path / "site-packages" / "densities.py"
    file.parent.mkdir()
    file.write_text(
        "import tensorflow as tf\n\ndef normal(x, scale):\n    return tf.math.log(scale) + (x / scale) ** 2\n"
    )
    normal = runpy.run_path(str(file))["normal"]

    def forward(w, scale):
        return normal(w, scale)

    cause = explained(path, descend(forward), tf.constant([1.0, 2.0, -1.0]))
    assert (cause.op, cause.examples) == ("Log", [2])
    assert cause.source == f"{__file__}:{forward.__code__.co_firstlineno + 1}"


def ctc(keras):
    y = np.tile([1, 2, 0, 0], (16, 1))
    y[10] = [1, 1, 1, 1]  # needs 7 time steps

    def loss(y, logits):
        lengths = tf.math.count_nonzero(y, 1, dtype=tf.int32)
        return keras.backend.ctc_batch_cost(
            y, tf.nn.softmax(logits)[..., ::-1], lengths[:, None] * 0 + 5, lengths[:, None]
        )

    return np.ones((16, 5, 3), "float32"), y, loss


def focal(keras):
    x = np.zeros((16, 3), "float32")
    x[10] = 1e4  # so sure that 1 - p is 0

    def loss(y, logits):
        p = tf.reduce_max(tf.sigmoid(logits), -1)
        return -((1 - p) ** 0.3) * tf.math.log(p)

    return x, np.zeros(16), loss


def label_out_of_range(keras):
    return (
        np.ones((16, 3), "float32"),
        (np.arange(16) == 10) * 4,
        keras.losses.SparseCategoricalCrossentropy(True),
    )


def missing_label(keras):
    y = np.ones((16, 4), "float32")
    y[10, 1] = np.nan
    return np.ones((16, 3), "float32"), y, lambda y, p: tf.where(tf.math.is_nan(y), 0.0, (y - p) ** 2)


@pytest.mark.parametrize(
    "situation", [pytest.param(ctc, marks=SLOW), focal, label_out_of_range, missing_label]
)
def test_the_example_that_a_loss_cannot_take(path, situation):
    keras = pytest.importorskip("tf_keras") if situation is ctc else keras3
    keras.utils.set_random_seed(0)
    x, y, loss = situation(keras)
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(4)])
    model.compile("sgd", loss, jit_compile=False)
    with contextlib.suppress(tf.errors.InvalidArgumentError), recording(path):
        model.fit(x, y, 8, shuffle=False, verbose=0)
    cause = capture.explain(path, model)
    assert (cause.step, cause.examples) == (1, [2]), cause


def logarithm(keras, *metrics):
    layers = [
        keras.layers.Lambda(tf.math.log, name="log"),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.compile("sgd", "mse", metrics=list(metrics), jit_compile=False)
    return model


def test_a_nan_in_validation_is_kept_with_the_weights_that_it_had(path, keras):
    x, y = np.random.default_rng(0).uniform(1, 2, (24, 2)), np.ones(24)
    held_out = x.copy()
    held_out[13] = -1
    model, weights = logarithm(keras), []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: weights.append(model.get_weights())
    )
    with pytest.warns(capture.CaptureWarning, match="Eval step 1 left"), capture.session(path, replay=True):
        model.fit(x, y, 8, epochs=2, validation_data=(held_out, y), callbacks=[note], verbose=0)
    assert capture.open(path).complete
    other = logarithm(keras)
    cause = capture.explain(path, other)
    assert (cause.mode, cause.step, cause.op, cause.layer, cause.examples) == ("eval", 1, "Log", "log", [5])
    capture.replay(path, other)
    np.testing.assert_equal(other.get_weights(), weights[0])
    assert "non-finite" in [finding.rule for finding in capture.check(path)]


@pytest.mark.parametrize("allowed", [[], ["ratio"]])
def test_a_metric_that_is_nan_on_purpose_does_not_use_up_the_kept_step(path, keras, allowed):
    def ratio(y, prediction):
        return y / y

    x, y = np.random.default_rng(0).uniform(1, 2, (24, 2)), np.ones((24, 1))
    y[3], x[21] = 0, -1
    with recording(path, allow_nonfinite=allowed):
        logarithm(keras, ratio).fit(x, y, 8, shuffle=False, verbose=0)
    cause = capture.explain(path, logarithm(keras, ratio))
    assert (cause.step, cause.op, cause.examples) == ((2, "Log", [5]) if allowed else (0, "RealDiv", [3]))


def test_the_step_at_fault_is_explained_before_one_that_was_asked_for(path):
    step = descend(lambda w, x: w * tf.math.log(x))
    with capture.session(path, replay=[1], on_nonfinite="ignore"):
        for x in (1.0, 2.0, 3.0, 0.0):
            capture.step()(step)(tf.constant([x]))
    assert (capture.open(path).replayable, capture.explain(path, step).step) == ([1, 3], 3)


@pytest.mark.parametrize("state", ["an iterator", "a lookup table"])
def test_a_step_with_state_that_is_no_variable_is_refused(path, state):
    numbers = iter(tf.data.Dataset.range(5, output_type=tf.float32))
    table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.float32, 0.0)
    take = (lambda: next(numbers)) if state == "an iterator" else lambda: table.lookup(tf.constant(1))
    with pytest.raises(capture.ReplayError, match=state):
        explained(path, descend(lambda w: w * tf.math.log(take())))
    assert next(numbers) == (state == "an iterator")


@pytest.mark.slow
def test_capture_run_explains_the_trial_of_a_search_that_went_wrong(tmp_path):
    (tmp_path / "search.py").write_text(
        "import keras, numpy as np\n"
        "for activation in ('exponential', 'relu'):\n"
        "    layer = keras.layers.Dense(2, activation, kernel_initializer='ones')\n"
        "    model = keras.Sequential([keras.Input((2,)), layer])\n"
        "    model.compile('sgd', 'mae')\n"
        "    model.fit(np.full((8, 2), 100.0), np.ones((8, 2)), 4, verbose=0)\n"
    )
    command = [sys.executable, "-m", "capture", "run", "-o", "run", "--replay", "search.py"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    cause = capture.open(tmp_path / "run").cause
    assert (cause.step, cause.op, cause.layer) == (0, "Exp", "dense")
