"""`format_2/` was written by version 0.1.0, and every later version must read it. Never write it again.

Its first attempt recorded the steps 0 to 5 and kept step 1 for replay. The second had a `max_size`, ran 2 and 3 again
and was killed. The third began at 8 and was killed too.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import capture

X = np.arange(3000, dtype="f4").reshape(10, 3, 100)


@pytest.mark.parametrize("first", ["nothing", "seal", "resume"])
def test_a_run_of_format_2_reads(tmp_path, first):
    path = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "run")
    if first == "seal":
        assert capture.seal(path) == 20
    elif first == "resume":
        with capture.session(path, if_exists="resume"), capture.step():
            capture.tap("later", tf.constant(1))

    run = capture.open(path)
    steps = [0, 1, 4, 5, 2, 3, 8, 9]
    shown = X[steps] * np.array([1, 1, 1, 1, -1, -1, 1, 1], "f4")[:, None, None]
    assert (run["x"].dims[1:], run["x"]["step"].values.tolist()) == (("example", "unit"), steps)
    np.testing.assert_array_equal(run["x"], shown)
    np.testing.assert_array_equal(run.array("x", attempt=0), X[:6])
    np.testing.assert_array_equal(run["y/grad"], np.ones((8, 2)))
    np.testing.assert_allclose(run.stats("summary")["mean"], shown.mean((1, 2)))
    assert run.histogram("summary")["count"].sum() == shown.size
    assert run.index("digest")["fingerprint"].tolist()[:2] == [10382055031271384241, 3691990610265498801]
    assert next(run.records("words")).value.to_list() == [[], [b"a", b"bc"]]
    assert (run.dropped, run.gaps, run.replayable) == ({}, [range(4, 8)], [1])
    if first == "resume":
        assert [(record.attempt, record.step) for record in run.records("later")] == [(3, 10)]


def test_its_kept_step_replays(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "run")
    w = tf.Variable(5.0, name="w")

    @tf.function
    def step(x):
        loss = tf.reduce_sum(capture.tap("y", w * x[0, :2]))
        w.assign_sub(0.0)
        return loss

    assert (float(capture.replay(path, step, 1)), float(w)) == (X[1, 0, :2].sum(), 1)
