"""A kept step runs again as it ran."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import zarr
from planted import BATCH, FAULTS, build, data, hand_written
from private import LocalFiles, replace, replay_windows
from stored import column, values

import capture

FIT = {"batch_size": BATCH, "shuffle": False, "verbose": 0}
SLOW = pytest.mark.slow


def fit_and_note(keras, model, x, y, *callbacks, **options):
    """The weights after each call of the step."""
    after = []

    class Note(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            after.append(model.get_weights())

    model.fit(x, y, callbacks=[Note(), *callbacks], **FIT | options)
    return after


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=SLOW)])
def test_a_step_is_the_same_bit_for_bit_and_training_is_unchanged(path, keras, jit, monkeypatch):
    replace(monkeypatch, WINDOW_STEPS=8)
    x, y = data("healthy", steps=5)
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch, _: 0.1 / (1 + epoch))

    def model():
        keras.utils.set_random_seed(0)
        return build(keras, "healthy", dropout=keras is keras3, jit_compile=jit)

    with capture.session(path, replay=True, every=100) as session:
        after = fit_and_note(keras, model(), x[:-3], y[:-3], schedule, epochs=3)
        assert session.keep_step() == 14
    np.testing.assert_equal(fit_and_note(keras, model(), x[:-3], y[:-3], schedule, epochs=3), after)
    (part,) = (path / "replay").glob("*.json")
    assert [step["number"] for step in json.loads(part.read_text())["steps"]] == [*range(8, 15)]

    fresh = build(keras, "healthy", dropout=keras is keras3, jit_compile=jit)
    assert "loss" in capture.replay(path, fresh, eager=False)
    np.testing.assert_equal(fresh.get_weights(), after[14])


def test_a_replay_is_eager_and_is_recorded_under_its_own_number(tmp_path, path):
    x, y = data("healthy")
    with capture.session(path, replay=[2, 4]):
        after = fit_and_note(keras3, build(keras3, "healthy"), x, y)
    model, seen = build(keras3, "healthy"), []
    with capture.session(tmp_path / "again"):
        capture.watch(
            model, "first", what=("output", "batch"), callback=lambda _: seen.append(tf.executing_eagerly())
        )
        capture.replay(path, model, 4)
    assert column(tmp_path / "again", "first/output", "step") == [4]
    np.testing.assert_allclose(
        values(tmp_path / "again", "first/output")[0], x[32:40] @ after[3][0], rtol=1e-5
    )
    np.testing.assert_array_equal(values(tmp_path / "again", "batch/y")[0], y[32:40])


@pytest.mark.parametrize("loop", ["fit", "hand"])
@pytest.mark.slow
def test_the_replicas_of_a_job_are_run_in_turn_or_as_they_were(path, keras, loop, mirrored):
    strategy = mirrored
    dataset = tf.data.Dataset.from_tensor_slices(data("healthy")).batch(BATCH)

    def make(strategy):
        with strategy.scope():
            layers = keras.layers
            model = keras.Sequential(
                [keras.Input((4,)), layers.Dense(4), layers.BatchNormalization(), layers.Dense(3)]
            )
            model.compile(
                keras.optimizers.SGD(0.1, 0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            )
        return model, model if loop == "fit" else hand_written(model, strategy)

    model, step = make(strategy)
    with capture.session(path, replay=True) as session:
        loss = model.fit(dataset, shuffle=False, verbose=0).history["loss"][0] if loop == "fit" else None
        for batch in strategy.experimental_distribute_dataset(dataset) if loop == "hand" else ():
            with capture.step():
                loss = step(*batch)
        session.keep_step()
    for its_strategy, tolerance in ((tf.distribute.get_strategy(), 1e-5), (strategy, 0)):
        fresh, target = make(its_strategy)
        result = capture.replay(path, target, eager=False)
        assert float(result["loss"] if loop == "fit" else result) == pytest.approx(
            float(loss), rel=0.2 if loop == "fit" else 1e-5
        )
        for found, expected in zip(fresh.get_weights(), model.get_weights(), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_arguments_of_every_kind_and_changes_between_steps(path):
    total, table = tf.Variable(0.0), tf.Variable(tf.zeros(5000, tf.bfloat16))

    @tf.function
    def step(batch, scale, *, words):
        size = tf.cast(tf.reduce_sum(tf.strings.length(words)), tf.float32) + tf.cast(table[0], tf.float32)
        return total.assign_add(
            scale * tf.reduce_sum(batch["rows"]) + tf.sparse.reduce_sum(batch["few"]) + size
        )

    batch = {
        "rows": tf.ragged.constant([[1.0], [2.0, 3.0]]),
        "few": tf.sparse.from_dense([0.0, 4.0]),
        "no": None,
    }
    with capture.session(path, replay=True) as session:
        for number in range(5):
            if number == 2:
                table.assign(tf.ones_like(table))
            if number == 3:
                total.assign(1000.0)
            with capture.step():
                expected = float(step(batch, 2, words=tf.constant([b"a\0", b"", b"\xff"])))
        session.keep_step()
    table.assign(tf.zeros_like(table))
    assert expected == 1000 + 2 * (12 + 4 + 3 + 1) == float(capture.replay(path, step))

    (part,) = (path / "replay").glob("*.json")
    kept = json.loads(part.read_text())
    assert [step["number"] for step in kept["steps"]] == [2, 3, 4]
    assert zarr.open_array(path / kept["state"][0]["values"][0]["path"], mode="r")[...] == 2 * 19


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float32, tf.float64])
def test_a_result_is_at_fault_only_if_an_element_is_not_finite(path, dtype):
    w = tf.Variable(0.0)
    step = tf.function(lambda x: (w.assign_add(1.0), x))
    with capture.session(path, replay=True, on_nonfinite="ignore"):
        for value in (dtype.min, dtype.max, np.inf):
            with capture.step():
                step(tf.constant(value, dtype, [4]))
    assert capture.open(path).replayable == [2]


def test_the_batches_that_are_held_are_bounded(path, monkeypatch):
    replace(monkeypatch, WINDOW_BYTES=3000)
    w = tf.Variable(0.0)
    step = tf.function(lambda x: w.assign_add(tf.reduce_sum(x)))
    with capture.session(path, replay=True) as session:
        for _ in range(20):
            with capture.step():
                step(tf.ones(256))
            session.flush()
        assert replay_windows(session) == [3, 2]


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    path = tmp_path_factory.mktemp("kept") / "run"
    with capture.session(path, replay=[1]):
        build(keras3, "healthy").fit(*data("healthy"), **FIT)
    return path


def test_a_target_that_does_not_match_is_refused(kept):
    other = build(keras3, "healthy")
    other.compile("sgd", other.loss)
    with pytest.raises(ValueError, match=r"doesn't match the run: the run has the variable '.*adam"):
        capture.replay(kept, other)
    with pytest.raises(ValueError, match=r"'.*kernel' of shape \(4, 4\).*'.*embeddings' of shape \(5, 2\)"):
        capture.explain(kept, build(keras3, "id"))
    with pytest.raises(TypeError, match="compiled Keras model"):
        capture.explain(kept, print)
    with pytest.raises(ValueError, match="compile"):
        capture.explain(kept, keras3.Sequential([keras3.layers.Dense(1)]))
    with pytest.raises(ValueError, match=r"kept steps are \[1\]"):
        capture.replay(kept, other, 2)


@pytest.mark.parametrize("damage", ["missing", "changed", "part missing", "part changed"])
def test_a_damaged_step_says_so_and_an_overwrite_removes_it(kept, path, damage):
    shutil.copytree(kept, path)
    chunk = next(file for file in sorted((path / "replay").glob("*/*/c.0")) if file.is_file())
    file = next((path / "replay").glob("*.json")) if "part" in damage else chunk
    assert (capture.open(path).replayable, capture.open(path).complete) == ([1], True)
    file.unlink() if "missing" in damage else file.write_bytes(b"x" + file.read_bytes()[1:])
    if damage != "changed":  # which only reading the chunk shows
        run = capture.open(path)
        assert (run.replayable, run.complete) == ([], False)
        assert str(file.relative_to(path)) in repr(run)
    with pytest.raises(capture.StoreError, match="damaged"):
        capture.replay(path, build(keras3, "healthy"))
    with capture.session(path, if_exists="overwrite"):
        pass
    with pytest.raises(ValueError, match="no step to replay"):
        capture.replay(path, None)


def test_a_step_that_the_store_refuses_is_counted_and_can_be_kept_later(path):
    w = tf.Variable(0.0)
    step = tf.function(lambda x: w.assign_add(x))
    with (
        pytest.warns(capture.CaptureWarning, match="step 0 could not be kept"),
        capture.session(path, replay=True) as session,
    ):
        (path / "replay").touch()
        with capture.step():
            step(tf.constant(2.0))
        assert [session.keep_step(), session.keep_step()] == [None, None]
        (path / "replay").unlink()
        assert session.keep_step() == 0
    assert (session.run.replayable, session.run.dropped) == ([0], {"replay": 2})
    assert float(capture.replay(path, step)) == 2


def test_a_kept_step_whose_write_hangs_holds_up_no_record(path, monkeypatch):
    began, answer, write_all = threading.Event(), threading.Event(), LocalFiles.write_all

    def hanging(files, writes):
        writes = list(writes)
        if any(write.key.startswith("replay/") for write in writes):
            began.set()
            answer.wait()
            raise capture.StoreError("Too late.")
        write_all(files, writes)

    monkeypatch.setattr(LocalFiles, "write_all", hanging)
    w = tf.Variable(0.0)
    step = tf.function(lambda x: w.assign_add(capture.tap("x", x)))
    try:
        with (
            pytest.warns(capture.CaptureWarning, match="step 0 could not be kept.*not answered for 3 s"),
            capture.session(path, replay=[0], flush_every=0.1, stall_timeout=3) as session,
        ):
            for number in range(3):
                with capture.step():
                    step(tf.constant(1.0))
                assert number or began.wait(60)
            assert [record.step for record in itertools.islice(capture.open(path), 3)] == [0, 1, 2]
            assert session.dropped == {}
    finally:
        answer.set()
    assert (session.run.replayable, session.run.dropped) == ([], {"replay": 1})


def test_what_cannot_be_kept_is_said(tmp_path):
    w = tf.Variable(0.0)
    with (
        pytest.warns(capture.CaptureWarning) as caught,
        capture.session(tmp_path / "a", replay=True),
        capture.step(),
    ):
        tf.function(lambda batches: w.assign_add(next(batches)))(iter(tf.data.Dataset.from_tensors(1.0)))
    first, second = (str(one.message) for one in caught if one.category is capture.CaptureWarning)
    assert ("iterator" in first, "no training step" in second) == (True, True)

    first, second = tf.function(lambda: w.assign_add(1.0)), tf.function(lambda: w.read_value())
    with (
        pytest.warns(capture.CaptureWarning, match="before every call"),
        capture.session(tmp_path / "b", replay=True),
    ):
        for _ in range(5):
            with capture.step():
                first(), second()
    with capture.session(tmp_path / "c") as session, pytest.raises(RuntimeError, match="replay=True"):
        session.keep_step()


@pytest.mark.slow
def test_from_a_bucket_after_the_job_was_killed(s3):
    job = (
        "import os, sys, capture, keras, planted\n"
        "with capture.session(sys.argv[1], replay=True) as session:\n"
        "    planted.build(keras, 'sqrt').fit(*planted.data('sqrt'), batch_size=8, shuffle=False, verbose=0)\n"
        "    while not capture.open(sys.argv[1]).replayable: pass\n"
        "    os.kill(os.getpid(), 9)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", job, s3.url], env=environment, timeout=300).returncode == -9
    cause = capture.explain(s3.url, build(keras3, "sqrt"))
    assert (cause.step, cause.op, cause.examples) == (3, "SqrtGrad", [5])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sqrt", "label"])
def test_a_step_of_a_launched_job_of_two_workers(path, ray_connected, name):
    def train(strategy):
        import keras
        import planted

        with strategy.scope():
            model = planted.build(keras, name)
        model.fit(tf.data.Dataset.from_tensor_slices(planted.data(name)).batch(8), shuffle=False, verbose=0)

    with pytest.raises(Exception, match="label value of 7") if name == "label" else contextlib.nullcontext():
        capture.launch(train, path, workers=2, replay=True)
    cause = capture.explain(path, build(keras3, name))
    assert (cause.step, cause.op, cause.examples) == (3, FAULTS[name].op, [5])
