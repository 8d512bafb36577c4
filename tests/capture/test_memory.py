"""Memory stays flat over many sessions and over many steps. `benchmarks/memory.py` measures it."""

import gc
import re
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import pytest
import tensorflow as tf
from small_models import ONE, ZERO, scale
from stored import values
from tensorflow.python.eager import context

import capture


def live_objects():
    for _ in range(3):  # a graph lets go of its callees only as it is collected
        gc.collect()
    return Counter(type(one).__name__ for one in gc.get_objects())


def test_sessions_that_watch_one_compiled_model_keep_no_graph_and_compile_once(tmp_path, keras):
    model = scale(keras)
    model.compile(keras.optimizers.SGD(0.25), "mse", jit_compile=True)
    model.train_on_batch(ONE, ZERO)
    graphs, functions = [], []
    for number in range(4):
        with capture.session(tmp_path / str(number), on_error="raise"):
            capture.watch(model, what=("output", "output_grad") if number % 2 else "weight")
            model.train_on_batch(ONE, ZERO)
            graphs.append(live_objects()["FuncGraph"])
            # XLA keeps a program for each name that it has ever run.
            functions.append(
                {name for name in context.context().list_function_names() if "inference" in name}
            )
    assert graphs[2] == graphs[3]
    assert functions[1] == functions[2] == functions[3]
    assert (values(tmp_path / "2", "d/kernel"), values(tmp_path / "3", "d/output/grad")) == ([1 / 8], [1 / 8])


def test_a_gradient_tap_does_not_keep_its_graph(path):
    with capture.session(path), tf.GradientTape() as tape:
        function = tf.function(lambda x: capture.tap("x", x, grad=True))
        tape.watch(x := tf.constant(1.0))
        tape.gradient(function(x), x)
    graph = weakref.ref(function.get_concrete_function(x).graph)
    del function, tape
    live_objects()
    assert graph() is None


def test_compiled_steps_leave_no_objects(path):
    step, counts = tf.function(lambda x: capture.tap("x", x), jit_compile=True), []
    with capture.session(path) as session:
        for _ in range(3):
            for _ in range(1000):
                with capture.step():
                    step(ONE)
            session.flush()
            counts.append(live_objects().total())
    assert counts[2] - counts[1] < 200


@pytest.mark.slow
def test_resident_memory_over_100_sessions_and_100_000_steps():
    script = Path(__file__).parents[2] / "benchmarks" / "memory.py"
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    sessions, steps = map(float, re.findall(r": (\S+) MB", printed))
    assert sessions < 20, printed
    assert steps < 64, printed  # the index's rows wait in memory, up to 32 MiB of them
