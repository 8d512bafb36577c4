"""From a kept step to the op, layer, line and examples at fault."""

import contextlib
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
        "Step 3: SqrtGrad made the first Inf, in the backward pass of the layer 'odd', for example 5.\n  planted.py:"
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
    assert str(run.cause) in done.stderr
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
