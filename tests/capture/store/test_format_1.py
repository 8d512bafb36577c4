"""`format_1/` was written by version 0.1.0, and every later version must read it. Never write it again.

Its first attempt ended on an exception. Its second was cut off, and left a live file.
"""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from synthetic import writing

import capture

X = np.arange(1800, dtype="f4").reshape(6, 3, 100)


@pytest.mark.parametrize("first", ["nothing", "seal", "resume"])
def test_a_run_of_format_1_reads(tmp_path, first):
    path = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    if first == "seal":
        assert capture.seal(path) == 5
    elif first == "resume":
        with writing(path, if_exists="resume") as run:
            assert (run.transport.attempt, run.transport.next_steps) == (2, {"train": 8, "eval": 1})

    run = capture.open(path)
    assert run.taps == ["dense/output", "embedding/grad", "half", "summary", "words"]
    assert (run.dropped, run.closed, run.gaps) == ({"huge": 2}, first == "resume", [])
    rows = run.rows("dense/output")
    assert rows.dims == ("example", "unit")
    np.testing.assert_array_equal(rows, np.concatenate([*X[:3], *-X[3:], *X[:2, :2]]))
    np.testing.assert_array_equal(capture.open(path, attempt="all")["dense/output"].sel(attempt=0), X[:4])
    half = run.first_nonfinite()
    assert (half.step, half.value.dtype, half.value.tolist()) == (1, ml_dtypes.bfloat16, [1.5, -np.inf])
    assert next(run.records("words", mode="eval")).value.to_list() == [[], [b"a", b"bc"]]
    assert run["embedding/grad"].values.tolist() == [[[0, 0], [0, 0], [1, 2]]]
    assert run.stats("summary")[["count", "zeros", "l2"]].values.tolist() == [[3, 1, pytest.approx(5)]]
    assert run.histogram("summary").query("count > 0")["lower"].tolist() == [0, 2, 4]
