"""From a loss spike to its cause, and to what would have happened without it."""

import subprocess
import sys

import keras as keras3
import numpy as np
import pytest
import spiky
import tensorflow as tf
from spiky import BATCH, STEP

import capture

SLOW = pytest.mark.slow


def some_slow(cases, *quick):
    return [pytest.param(one, marks=() if one in quick else SLOW, id=one.__name__) for one in cases]


@pytest.fixture(autouse=True)
def seeded():
    keras3.utils.set_random_seed(0)


def record(path, job, **options):
    with capture.session(path, replay=True, on_error="raise"):
        job.fit(**options)
    return capture.open(path)


@pytest.mark.parametrize(
    "plant", some_slow(spiky.PLANTED, spiky.corrupt_image_under_batch_normalization, spiky.reset_optimizer)
)
def test_a_planted_spike_is_kept_and_explained(path, plant):
    job, phase, examples, layer = plant(keras3)
    run = record(path, job)
    assert STEP <= run.replayable[0] <= STEP + 8 * (phase == "update")
    assert run.complete

    model = plant(keras3)[0].model
    before = model.get_weights()
    cause = capture.explain(run, model)
    assert (cause.step, cause.op, cause.phase, cause.examples) == (STEP, None, phase, examples), cause
    assert layer in (..., cause.layer)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("train", some_slow(spiky.HEALTHY, spiky.another_dataset))
def test_a_healthy_run_keeps_nothing(path, train):
    with capture.session(path, replay=True):
        train(keras3)
    assert capture.open(path).replayable == []


def losses_and_weights(job, batches, before_step=lambda step: None):
    """Trains with no session."""
    losses = {}
    for step, batch in batches.items():
        before_step(step)
        job.model.reset_metrics()
        losses[step] = float(job.model.train_on_batch(*(part[batch] for part in job.data)))
    return losses, job.model.get_weights()


def assert_same_training(table, model, expected):
    losses, weights = expected
    assert table.index.tolist() == list(range(STEP, table.index[-1] + 1))
    np.testing.assert_allclose(
        table["what_if"], [losses.get(step, np.nan) for step in table.index], 1e-3, 1e-4
    )
    for found, wanted in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-3)


def all_batches(last=STEP + 32):
    return {step: np.arange(step * BATCH, (step + 1) * BATCH) for step in range(last + 1)}


def seeded_job(plant, keras=keras3, **options):
    keras.utils.set_random_seed(0)
    return plant(keras, **options)[0]


def test_what_if_trains_as_a_job_without_that_batch_or_those_examples_does(path, keras):
    run, model = record(path, seeded_job(spiky.corrupt_image, keras)), spiky.cnn(keras)
    batches = all_batches()
    same = capture.what_if(run, model)
    assert_same_training(same, model, losses_and_weights(seeded_job(spiky.corrupt_image, keras), batches))
    np.testing.assert_allclose(same["loss"], same["what_if"], 1e-4)

    batches[STEP] = np.delete(batches[STEP], 7)
    expected = losses_and_weights(seeded_job(spiky.corrupt_image, keras), batches)
    assert_same_training(capture.what_if(run, model, skip=[7]), model, expected)
    del batches[STEP]
    expected = losses_and_weights(seeded_job(spiky.corrupt_image, keras), batches)
    assert_same_training(capture.what_if(run, model, skip=True), model, expected)

    for wrong, message in [
        ({"skip": [32]}, "has 32"),
        ({"skip": 7}, "a list"),
        ({"learning_rate": "0.1"}, "a number"),
        ({"step": 3}, "was not kept"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            capture.what_if(run, model, **wrong)


@pytest.mark.parametrize(
    "plant",
    some_slow(
        [spiky.learning_rate_set_by_a_callback, spiky.learning_rate_in_a_schedule],
        spiky.learning_rate_in_a_schedule,
    ),
)
def test_what_if_goes_back_to_the_update_at_fault_with_another_learning_rate(path, plant):
    run, model = record(path, seeded_job(plant)), plant(keras3)[0].model
    table = capture.what_if(run, model, STEP, learning_rate=0.005)
    expected = losses_and_weights(
        seeded_job(lambda keras: [spiky.Job(spiky.cnn(keras), spiky.digits())]), all_batches(table.index[-1])
    )
    assert table.index[-1] == run.replayable[0] + 32
    assert_same_training(table, model, expected)


def test_steps_that_do_not_reproduce_give_no_result(path):
    run, other = record(path, spiky.corrupt_image(keras3)[0]), spiky.cnn(keras3)
    other.optimizer.beta_1 = 0.0
    before = other.get_weights()
    with pytest.raises(capture.ReplayError, match=f"With nothing changed, step {STEP}"):
        capture.what_if(run, other, skip=True)
    with pytest.raises(capture.ReplayError, match="does not reproduce"):
        capture.explain(run, other)
    np.testing.assert_equal(other.get_weights(), before)


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("mixed_float16", {"steps_per_execution": 8}),
        pytest.param("float32", {"jit_compile": True, "steps_per_execution": 4}, marks=SLOW),
        pytest.param("mixed_bfloat16", {"jit_compile": True}, marks=SLOW),
    ],
)
def test_a_shuffled_example_is_named_by_its_id(path, keras, policy, options):
    def build():
        layers = [
            keras.Input((8, 8, 1)),
            keras.layers.Flatten(name="flat"),
            keras.layers.Dense(32, "relu", name="hidden"),
        ]
        model = keras.Sequential([*layers, keras.layers.Dense(10, dtype="float32")])
        model.compile(
            keras.optimizers.Adam(0.005), keras.losses.SparseCategoricalCrossentropy(True), **options
        )
        return model

    keras.mixed_precision.set_global_policy(policy)
    (x, y), model = spiky.digits(), build()
    with capture.session(path, replay=True, on_error="raise"):
        capture.watch(model, what="id")
        spiky.Job(model, [x, y]).fit(shuffle=True)
        x[1234] = 255 * (1 - x[1234])
        spiky.Job(model, [x, y]).fit(shuffle=True)
    cause = capture.explain(path, build())
    assert (cause.phase, cause.ids, cause.layer) == ("input", [1234], "flat"), cause
    assert "(id 1234)" in str(cause)
    table = capture.what_if(path, build(), skip=cause.examples)
    assert table["what_if"].max() < 1 < table["loss"].max()


def hand_written(strategy, jit=False):
    with strategy.scope():
        keras3.utils.set_random_seed(0)
        model, optimizer = spiky.cnn(keras3), keras3.optimizers.Adam(0.005)
        optimizer.build(model.trainable_variables)

    def step(x, y):
        with tf.GradientTape() as tape:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.nn.compute_average_loss(each)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return tf.function(lambda x, y: strategy.reduce("SUM", strategy.run(step, (x, y)), None), jit_compile=jit)


@pytest.mark.parametrize(
    "way", ["xla", pytest.param("graph", marks=SLOW), pytest.param("mirrored", marks=SLOW)]
)
def test_a_hand_written_loop(path, way, mirrored):
    alone = tf.distribute.get_strategy()
    strategy, (x, y) = mirrored if way == "mirrored" else alone, spiky.digits()
    x[spiky.rows(21)] = 255 * (1 - x[spiky.rows(21)])
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH, drop_remainder=True)
    with capture.session(path, replay=True, on_error="raise"):
        train = capture.step()(hand_written(strategy, way == "xla"))
        losses = [float(train(*batch)) for batch in strategy.experimental_distribute_dataset(batches)]
    target = hand_written(alone, way == "xla")
    cause = capture.explain(path, target)
    assert (cause.step, cause.examples, cause.layer) == (STEP, [21], "conv"), cause
    table = capture.what_if(path, target, skip=cause.examples)
    np.testing.assert_allclose(table["loss"], losses[STEP : STEP + 33], 1e-5)
    assert table["what_if"].max() < 1


def test_only_the_first_three_spikes_are_kept_and_a_lasting_rise_is_one(path):
    w = tf.Variable(1.0)

    @tf.function
    def train(x):
        with tf.GradientTape() as tape:
            loss = w * x
        w.assign_sub(0 * tape.gradient(loss, w))

    losses = np.r_[np.ones(40), np.full(160, 5.0)].astype("float32")
    losses[[3, 110, 125, 190]] = 50  # the first is too early to tell, and hides no other
    with capture.session(path, replay=True):
        for loss in losses:
            capture.step()(train)(tf.constant(loss))
    assert capture.open(path).replayable == [40, 110, 125]
    assert capture.what_if(path, train, 110)["loss"].tolist() == losses[110:143].tolist()
    assert [(finding.rule, finding.step) for finding in capture.check(path)] == [("loss-spike", 40)]


def test_what_if_needs_the_losses_of_the_job(path):
    train, batch = hand_written(tf.distribute.get_strategy()), tuple(map(tf.constant, spiky.digits(BATCH)))
    train(*batch)
    with (
        pytest.warns(capture.CaptureWarning, match="can't notice its loss spikes"),
        capture.session(path, replay=[0]),
    ):
        capture.step()(train)(*batch)
    with pytest.raises(capture.ReplayError, match="was not recorded"):
        capture.what_if(path, train)


@pytest.mark.slow
def test_capture_run_gives_the_spike_as_its_verdict(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        f"import sys; sys.path.append({spiky.__file__.removesuffix('spiky.py')!r})\n"
        "import keras, spiky\nkeras.utils.set_random_seed(0)\nspiky.corrupt_image(keras)[0].fit()\n"
    )
    command = [sys.executable, "-m", "capture", "run", "-o", tmp_path / "run", "--replay", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "because of example 7" in done.stdout + done.stderr
    first = capture.check(tmp_path / "run")[0]
    assert (first.rule, first.step, first.layer) == ("loss-spike", STEP, "conv")
    assert "what_if" in first.advice
