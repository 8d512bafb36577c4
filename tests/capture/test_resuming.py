"""Which steps a run has after its job has started again."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from stored import column, values

import capture

X = np.arange(10.0)[:, None]


def loop(path, values, *, numbers=None, **options):
    with capture.session(path, if_exists="resume", on_nonfinite="ignore", **options):
        for place, value in enumerate(values):
            with capture.step(numbers and numbers[place]):
                capture.tap("loss", tf.constant(float(value)))


def model_of(keras):
    inputs = keras.Input((1,))
    model = keras.Model(inputs, keras.layers.Dense(1)(capture.tap("x", inputs)))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


@pytest.mark.parametrize("every", [1, 7])
def test_a_resumed_loop_goes_on_counting(path, every):
    loop(path, range(100), every=every)
    loop(path, [])
    loop(path, range(100, 160), every=every)
    assert values(path, "loss") == column(path, "loss", "step") == list(range(0, 160, every))
    assert capture.open(path).complete


@pytest.mark.parametrize("every", [1, 4])
def test_so_does_each_tap_outside_any_step(path, compiled, every):
    often, rarely = compiled(lambda x: capture.tap("often", x)), compiled(lambda x: capture.tap("rarely", x))
    for first in (0, 10):
        with capture.session(path, if_exists="resume", every=every):
            for number in range(first, first + 10):
                often(tf.constant(number))
                if number % 2 == 0:
                    rarely(tf.constant(number // 2))
    assert values(path, "often") == column(path, "often", "step") == list(range(0, 20, every))
    assert values(path, "rarely") == column(path, "rarely", "step") == list(range(0, 10, every))


def test_so_do_two_fits_and_their_validation(path, keras):
    for _ in range(2):
        with capture.session(path, if_exists="resume"):
            model_of(keras).fit(X, X, 2, epochs=2, validation_data=(X[:2], X[:2]), verbose=0)
    assert column(path, "x", "step", mode="train") == list(range(20))
    assert column(path, "x", "step", mode="eval") == list(range(4))
    assert column(path, "x", "train_step", mode="eval") == [4, 9, 14, 19]


@pytest.mark.parametrize(
    "how", [{"start_step": 50}, {"numbers": range(50, 61)}], ids=["start_step", "numbers"]
)
def test_a_job_that_goes_back_replaces_all_that_came_after(path, how):
    loop(path, [*range(80), *[np.nan] * 20])
    loop(path, range(50, 61), **how)
    run = capture.open(path)
    assert values(path, "loss") == list(range(61))
    assert (run.first_nonfinite(), run.complete) == (None, True)
    assert "non-finite" not in [finding.rule for finding in capture.check(run)]
    first = capture.open(path, attempt=0)
    assert list(run.index("loss", attempt=0)["step"]) == list(first.index()["step"]) == list(range(100))
    assert first.first_nonfinite().step == 80
    assert "non-finite" in [finding.rule for finding in capture.check(first)]

    loop(path, [61])
    assert values(path, "loss") == column(path, "loss", "step") == list(range(62))


def test_going_back_counts_though_nothing_has_been_sampled_since(path):
    loop(path, range(100), every=10)
    with pytest.warns(capture.CaptureWarning, match="gave no record"):
        loop(path, range(51, 55), every=10, start_step=51)
    assert values(path, "loss") == list(range(0, 51, 10))


@pytest.mark.parametrize(("save_freq", "crash_at", "kept"), [("epoch", 3, 0), (4, 13, 12)])
def test_a_backup_is_gone_back_to_wherever_it_was_made(tmp_path, path, keras, save_freq, crash_at, kept):
    def fit(crash_at):
        def crash(batch, logs):
            if next(ran) == crash_at:
                raise KeyError

        ran, model = iter(range(100)), model_of(keras)
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), save_freq)
        callbacks = [backup, keras.callbacks.LambdaCallback(on_train_batch_end=crash)]
        with capture.session(path, if_exists="resume"):
            model.fit(X, X, 1, epochs=2, callbacks=callbacks, verbose=0)
        return int(model.optimizer.iterations.numpy())

    with pytest.raises(KeyError):
        fit(crash_at)
    updates = fit(None)
    assert column(path, "x", "step") == list(range(updates))
    assert column(path, "x", "attempt") == [0] * kept + [1] * (updates - kept)
    assert fit(None) + updates == len(values(path, "x"))


def test_every_kind_of_checkpoint_waits_for_the_records_before_it(tmp_path, path, keras):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    checkpoint = tf.train.Checkpoint(step=tf.Variable(0))
    savers = [
        lambda: checkpoint.save(str(tmp_path / "a")),
        tf.train.CheckpointManager(checkpoint, tmp_path / "b", 1).save,
        lambda: tf.saved_model.save(checkpoint, str(tmp_path / "c")),
        lambda: model.save(str(tmp_path / "d.keras")),
        lambda: keras.models.save_model(model, str(tmp_path / "e.h5")),
        lambda: model.save_weights(str(tmp_path / "f.weights.h5")),
    ]
    with capture.session(path, flush_every=1000):
        for number, save in enumerate(savers):
            capture.step()(capture.tap)("x", tf.constant(number))
            save()
            assert values(path, "x") == list(range(number + 1))


@pytest.mark.parametrize("name", ["a", "b.keras", "c.h5", "d.weights.h5"])
def test_a_loop_with_no_numbers_goes_back_to_the_checkpoint_that_it_restores(tmp_path, path, keras, name):
    model, file = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), str(tmp_path / name)
    checkpoint = tf.train.Checkpoint(step=tf.Variable(0))
    save, restore = {
        "a": (checkpoint.write, checkpoint.read),
        "d.weights.h5": (model.save_weights, model.load_weights),
    }.get(name, (model.save, keras.models.load_model))

    def attempt(steps, saves=(), *, restores=True, mode="train"):
        with capture.session(path, if_exists="resume"):
            if restores:
                restore(file)
            for number in steps:
                capture.step(mode=mode)(capture.tap)(mode, tf.constant(number))
                if number in saves:
                    save(file)

    attempt(range(8), saves=[1, 4], restores=False)
    attempt(range(2), mode="eval")  # a job that doesn't train replaces nothing
    assert values(path, "train") == list(range(8))
    attempt(range(5, 7))
    attempt(range(7, 9), restores=False)
    assert values(path, "train") == column(path, "train", "step") == list(range(9))
    assert column(path, "train", "attempt") == [0] * 5 + [2] * 2 + [3] * 2


KILLED = """
import os, signal, sys, tensorflow as tf, capture
folder, stride = sys.argv[1], 10
step = tf.function(lambda x: capture.tap("loss", x))
with capture.session(f"{folder}/run", flush_every=1000):
    for number in range(0, 100 * stride, stride):
        with capture.step(number):
            step(tf.constant(float(number)))
            if number == 49 * stride:
                tf.train.Checkpoint(step=tf.Variable(number)).save(f"{folder}/checkpoint")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_after_a_kill_there_is_no_gap_up_to_the_checkpoint_and_any_other_is_found(tmp_path, path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path])
    assert killed.returncode == -signal.SIGKILL

    loop(path, [1000], numbers=[1000])  # as from a checkpoint that capture didn't see
    run = capture.open(path)
    assert (run.gaps, run.complete, run.closed) == ([range(500, 1000)], False, True)
    assert "steps 500 to 999 are missing" in repr(run)

    loop(path, range(500, 1100, 10), numbers=range(500, 1100, 10))
    run.refresh()
    assert (run.gaps, run.complete) == ([], True)
    assert values(path, "loss") == list(range(0, 1100, 10))


def test_a_kept_step_goes_with_its_attempt_and_can_still_be_explained(path):
    w = tf.Variable(1.0)
    train = tf.function(lambda x: w.assign_add(tf.math.log(capture.tap("x", x))))
    for first, inputs in [(0, [1.0, 2.0, -1.0]), (1, [2.0, 3.0])]:
        w.assign(1.0)
        with capture.session(path, if_exists="resume", start_step=first, replay=True, on_nonfinite="ignore"):
            for x in inputs:
                capture.step()(train)(tf.constant(x))
    assert (capture.open(path).replayable, capture.open(path, attempt=0).replayable) == ([], [2])
    assert capture.explain(path, train).op == "Log"
