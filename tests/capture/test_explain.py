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
    x[0] = 1 if persistent else 1e9  # whose loss stays in Keras's running mean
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
