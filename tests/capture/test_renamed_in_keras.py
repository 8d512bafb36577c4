"""A Keras with a private name renamed in its source works by itself. It must be refused, and give no wrong values."""

import subprocess
import sys

import pytest

PROGRAM = """
import importlib, importlib.machinery, re, sys

line, names = sys.argv[1], sys.argv[2:]
pattern, loader = re.compile(rf"\\b({'|'.join(names)})\\b".encode()), importlib.machinery.SourceFileLoader
get_code = loader.get_code

def renamed(self, module):
    source = self.get_data(self.path) if module.partition(".")[0] == line else b""
    if not pattern.search(source):
        return get_code(self, module)
    return self.source_to_code(pattern.sub(rb"\\1_renamed", source), self.path)

loader.get_code = renamed

import numpy as np
import capture

keras = importlib.import_module(line)
inputs = keras.Input((2, 1))
hidden = keras.layers.MultiHeadAttention(1, 1)(inputs, inputs)
model = keras.Model(inputs, keras.layers.LSTM(1, name="lstm")(hidden))
model.compile("adam", "mse", loss_weights=[3.0], run_eagerly=True)
x, y = np.ones((1, 2, 1)), np.ones((1, 1))
model.train_on_batch(x, y)

for what in ("output", "batch", "slot", "attention", "state"):
    try:
        with capture.session(what) as session:
            capture.watch(model, what=what)
            model.train_on_batch(x, y)
        assert session.run.taps
    except capture.CaptureError as error:
        assert f"{line} {keras.__version__}" in str(error), error
        print(what, re.search("`(.*)`", str(error))[1])
"""
EVERY = ("output", "batch", "slot", "attention", "state")
slow = pytest.mark.slow


def refused(tmp_path, line, *names):
    """For each `what` that is refused, the name that its error blames."""
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, line, *names], cwd=tmp_path, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return dict(map(str.split, done.stdout.splitlines()))


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("keras", {"batch": "_compile_loss", "attention": "_compute_attention"}),
        pytest.param("keras", {"batch": "_flat_losses", "attention": "_flash_attention"}, marks=slow),
        pytest.param("keras", {"batch": "reduce_values", "state": "return_all_outputs"}, marks=slow),
        pytest.param("tf_keras", {"batch": "_loss_weights", "slot": "_index_dict"}, marks=slow),
        pytest.param("tf_keras", {"state": "_could_use_gpu_kernel"}, marks=slow),
    ],
)
def test_only_the_features_that_need_a_name_are_refused(tmp_path, line, names):
    assert refused(tmp_path, line, *names.values()) == names


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("keras", "output_time_zero"),
        *(
            pytest.param("keras", name, marks=slow)
            for name in ("_keras_logits", "_keras_mask", "step_function")
        ),
        *(
            pytest.param("tf_keras", name, marks=slow)
            for name in ("output_time_zero", "_cluster_coordinator")
        ),
    ],
)
def test_a_session_is_refused_if_any_tap_could_be_wrong(tmp_path, line, name):
    assert refused(tmp_path, line, name) == dict.fromkeys(EVERY, name)
