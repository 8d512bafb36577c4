"""A session, and what else a process does: forks and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from small_models import scale
from stored import column, values

import capture

FORKS = """
import atexit, multiprocessing, os, sys, time
# Runs after every other exit handler. TensorFlow's own teardown can wait forever for threads that a fork doesn't copy.
atexit.register(lambda parent=os.getpid(): os.getpid() == parent or os._exit(0))
import tensorflow as tf, capture
context = multiprocessing.get_context("fork")
with capture.session(sys.argv[1]) as session:
    capture.tap("x", tf.constant(1))
    for _ in range(5):
        with context.Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
        child = context.Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -15
    with capture.step():
        if (pid := os.fork()) == 0:
            session.flush()
            sys.exit()  # through both `with` blocks and the exit handlers
    assert os.waitpid(pid, 0)[1] == 0
    assert not capture.open(session.path).complete
    capture.tap("x", tf.constant(2))
"""


def test_a_forked_child_ends_and_leaves_the_run_alone(path):
    subprocess.run([sys.executable, "-c", FORKS, path], check=True, timeout=120)
    assert values(path, "x") == [1, 2]
    assert capture.open(path).complete


def interrupted_at(count, act):
    """Runs `act`, with Ctrl-C as `capture` makes its `count`th call. Returns whether it made that many."""
    calls = iter(range(count, -1, -1))

    def trace(frame, event, argument):
        if frame.f_globals.get("__name__", "").startswith("capture.") and next(calls, None) == 0:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        act()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, before)
    return False


@pytest.mark.slow
def test_ctrl_c_at_any_moment_of_opening_leaves_nothing_running_or_patched(tmp_path):
    with capture.session(tmp_path / "imports"):
        pass

    def patched():
        owners = (
            tf.GradientTape,
            type(tf.function(lambda: 0).get_concrete_function()),
            keras.Layer,
            *keras.Model.__mro__,
        )
        return [dict(vars(owner)) for owner in owners], sys.meta_path[:], signal.getsignal(signal.SIGTERM)

    threads, count, before = set(threading.enumerate()), 0, patched()
    while interrupted_at(count, (session := capture.session(tmp_path / str(count))).__enter__):
        assert set(threading.enumerate()) <= threads, count
        assert patched() == before, count
        count += 1
    session.__exit__(None, None, None)
    assert count > 100


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}])
def test_a_fit_after_ctrl_c_uses_no_step_number_again(path, keras, options):
    def interrupt(record):
        if record.value == 1:
            os.kill(os.getpid(), signal.SIGINT)

    model = scale(keras)
    model.compile("sgd", "mse", **options)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with capture.session(path):
            capture.watch(model, what="input", callback=interrupt)
            with pytest.raises(KeyboardInterrupt):
                model.fit(np.arange(4.0)[:, None], np.zeros(4), batch_size=1, shuffle=False, verbose=0)
            model.fit(np.full((2, 1), 9.0), np.zeros(2), batch_size=1, verbose=0)
    finally:
        signal.signal(signal.SIGINT, before)
    assert column(path, "d/input", "step") == [0, 1, 2, 3]
    assert np.ravel(values(path, "d/input")).tolist() == [0, 1, 9, 9]
