"""`capture run`, in real processes, beside plain `python`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import capture

FIT = """
import os, sys
os.environ["TF_USE_LEGACY_KERAS"] = sys.argv[1]
import numpy as np
{imports}

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones", name="d")])
model.compile(keras.optimizers.SGD(0.0), "mse")
model.fit(np.arange(6.0)[:, None], np.zeros(6), batch_size=1, shuffle=False, verbose=0)
print(type(model).__module__.split(".")[0])
{ending}
"""

PROBE = """
import atexit, pickle, sys
import neighbour

class Own: ...

atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))) is Own))
print(__name__, __file__, __spec__, __package__, sys.argv, sys.path[0])
{ending}
"""


def python(folder, *arguments):
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True, check=False)


def capture_run(folder, flags, *arguments):
    return python(folder, "-m", "capture", "run", *flags.split(), *arguments)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("sys.exit(7)", 7),
        ("sys.exit('a message')", 1),
        ("neighbour.fail()", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("not valid Python", 1),
    ],
)
def test_the_script_cannot_tell_the_difference(tmp_path, ending, status):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code" / "neighbour.py").write_text("def fail():\n    raise ValueError('planted')\n")
    (tmp_path / "my code" / "train.py").write_text(PROBE.format(ending=ending))
    script = ["my code/train.py", "--", "--every", "x", "-h", "a b"]
    plain, ours = python(tmp_path, *script), capture_run(tmp_path, "--every 2", *script)
    assert ours.returncode == plain.returncode == status
    assert ours.stdout == plain.stdout
    assert ours.stderr == plain.stderr if status else "never imported TensorFlow" in ours.stderr
    assert not (tmp_path / "captures").exists()


def test_a_fitted_model_is_watched_as_the_flags_say(tmp_path):
    (tmp_path / "train.py").write_text(FIT.format(imports="import keras", ending="sys.exit(0)"))
    (tmp_path / "analysis.py").write_text("raise SystemExit('a file of the user was run')")
    done = capture_run(
        tmp_path,
        "-o run --every 2 --layers d --what output,weight_grad,attention --exclude */bias/*",
        "train.py",
        "0",
    )
    assert (done.returncode, done.stdout) == (0, "keras\n"), done.stderr
    assert "has attention scores" in done.stderr
    assert "capture: 6 records" in done.stderr
    run = capture.open(tmp_path / "run")
    assert run.complete
    assert run.taps == ["d/kernel/grad", "d/output"]
    np.testing.assert_allclose(run.rows("d/output").values.ravel(), [0, 2, 4])
    np.testing.assert_allclose(run.rows("d/kernel/grad").values.ravel(), [0, 8, 32])


def test_the_script_chooses_its_keras_and_its_failure_keeps_the_records(tmp_path):
    imports = "import tensorflow as tf\nkeras = tf.keras"
    (tmp_path / "train.py").write_text(FIT.format(imports=imports, ending="raise RuntimeError('planted')"))
    done = capture_run(tmp_path, "--keep stats --every log:1", "train.py", "1")
    assert (done.returncode, done.stdout) == (1, "tf_keras\n"), done.stderr
    trace = done.stderr[done.stderr.index("Traceback") :].splitlines()
    assert ("train.py" in trace[1], len(trace), trace[-1]) == (True, 4, "RuntimeError: planted")
    (path,) = (tmp_path / "captures").iterdir()
    assert str(path) in done.stderr
    assert not capture.open(path).complete
    assert list(capture.open(path).stats("d/output")["max"]) == [0, 1]


@pytest.mark.slow
def test_a_script_with_taps_of_its_own(tmp_path):
    (tmp_path / "analysis.py").write_text("owner = 'the user'")
    (tmp_path / "train.py").write_text(
        "import analysis, atexit\natexit.register(lambda: print(__import__('analysis').owner))\n"
        "from capture import tap\nimport tensorflow as tf\ntap('x', tf.ones(2))"
    )
    done = capture_run(tmp_path, "-o run --no-watch", "train.py")
    assert (done.returncode, done.stdout) == (0, "the user\n"), done.stderr
    assert capture.open(tmp_path / "run").rows("x").values.tolist() == [1, 1]
    size = sum(file.stat().st_size for file in (tmp_path / "run").glob("*/**/*") if file.is_file())
    summary = f"capture: 1 record, {size / 1000:.3g} kB, nothing dropped: {tmp_path / 'run'}"
    assert done.stderr.splitlines()[-1] == summary


@pytest.mark.parametrize(
    ("flags", "words"), [("--every 0", "`every` is 0"), ("--what outptu", "Did you mean 'output'")]
)
def test_a_bad_flag_stops_the_script_and_leaves_no_run(tmp_path, flags, words):
    (tmp_path / "train.py").write_text(
        "try:\n    import tensorflow\nexcept Exception:\n    pass\nprint('ran')"
    )
    done = capture_run(tmp_path, f"-o run {flags}", "train.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()


def test_with_no_flags_it_ends_with_the_verdict_that_the_docs_show(tmp_path):
    root = Path(__file__).parents[3]
    done = capture_run(tmp_path, "", str(root / "examples" / "train.py"))
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "Warning" not in done.stderr
    for page in ("README.md", "docs/tutorial.md"):
        shown = (root / page).read_text().split("$ capture run examples/train.py\n")[1].split("```")[0]
        assert shown.startswith("Faulty: 1 cause")
        assert shown in done.stderr
    (path,) = (tmp_path / "captures").iterdir()
    assert capture.open(path).options["replay"] is True


SEARCH = """
import keras, numpy as np, sys, tensorflow as tf
x = np.random.default_rng(0).normal(size=(640, 2)).astype("f4")
for activation in ("relu", None):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, activation)])
    optimizer = keras.optimizers.SGD(0.1)
    for batch in x.reshape(64, 10, 2):
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(batch[:, :1], model(batch))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
sys.exit(5)
"""


@pytest.mark.slow
def test_each_model_of_an_eager_search_gets_a_verdict(tmp_path):
    (tmp_path / "train.py").write_text(SEARCH)
    done = capture_run(tmp_path, "-o run", "train.py")
    assert done.returncode == 5
    assert "Warning" not in done.stderr
    assert "2 models: 1 faulty, 1 healthy.\nModel 'sequential'. Faulty" in done.stderr
    assert "output-mismatch in 'dense'" in done.stderr


FINE_TUNING = """
import keras, numpy as np
x = np.ones((16, 2), "f4")
x[9, 1] = np.nan
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3), keras.layers.Dense(1)])
for trainable, optimizer in [(False, keras.optimizers.Adam()), (True, "sgd")]:
    model.layers[0].trainable = trainable
    model.compile(optimizer, "mse")
    model.fit(x, np.ones(16), batch_size=4, shuffle=False, verbose=0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "line"), [("tensorflow", "keras"), ("tensorflow", "tf_keras"), ("jax", "keras")]
)
def test_a_step_is_explained_though_the_model_has_been_compiled_again(tmp_path, monkeypatch, backend, line):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    (tmp_path / "train.py").write_text(FINE_TUNING.replace("import keras,", f"import {line} as keras,"))
    done = capture_run(tmp_path, "-o run", "train.py")
    cause = capture.open(tmp_path / "run").cause
    assert cause is not None, done.stderr
    assert (cause.step, cause.phase, cause.examples) == (2, "input", [1])
