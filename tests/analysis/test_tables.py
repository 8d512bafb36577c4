import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from private import replace
from synthetic import writing

import capture
from capture import Ragged, Sparse

STATISTICS = ["count", "min", "max", "mean", "std", "l2", "zeros", "nans", "infs"]


def by_numpy(values):
    x = np.concatenate([np.ravel(value) for value in values]).astype("f8")
    ok = x[np.isfinite(x)]
    counts = [(x == 0).sum(), np.isnan(x).sum(), np.isinf(x).sum()]
    return [x.size, ok.min(), ok.max(), ok.mean(), ok.std(), np.linalg.norm(ok), *counts]


@pytest.mark.parametrize(("size", "stats"), [(8, False), (1000, False), (1000, True)])
def test_statistics_are_the_same_however_they_were_kept_and_merge_exactly(tmp_path, size, stats):
    random = np.random.default_rng(size)
    values = {(s, r): 1e6 + random.normal(r, 1 + s, size * (1 + r)) for s in range(3) for r in range(2)}
    values[1, 0][:3] = 0, np.nan, -np.inf
    with writing(tmp_path) as run:
        for (step, replica), value in values.items():
            run.tap("x", value, step=step, replica=replica, epoch=0, stats=stats)
        run.tap("x", np.full(size, np.nan), step=2, replica=2, epoch=0, stats=stats)
        run.tap("x", np.ones(size), step=0, mode="eval", train_step=2, stats=stats)
    run = capture.open(tmp_path)
    each = run.stats("x", mode="train", replica=[0, 1])
    np.testing.assert_allclose(each[STATISTICS], [by_numpy([value]) for value in values.values()], rtol=1e-9)
    scanned = pd.concat(run.scan("x", mode="train", replica=[0, 1])).sort_values(["step", "replica"])
    pd.testing.assert_frame_equal(scanned.reset_index(drop=True), each)

    values[2, 2] = np.full(size, np.nan)
    steps = [by_numpy([v for (s, _), v in values.items() if s == step]) for step in range(3)]
    merged = run.stats("x", by="step")
    np.testing.assert_allclose(merged[STATISTICS], [*steps, by_numpy([np.ones(size)])], rtol=1e-9)
    assert merged[["mode", "step", "train_step", "records"]].values.tolist() == [
        ["train", 0, 0, 2],
        ["train", 1, 1, 2],
        ["train", 2, 2, 3],
        ["eval", 0, 2, 1],
    ]
    whole = run.stats("x", by=(), mode="train")
    np.testing.assert_allclose(whole[STATISTICS], [by_numpy(values.values())], rtol=1e-9)


def test_scan_can_leave_values_unread(tmp_path):
    with writing(tmp_path) as run:
        run.tap("small", np.ones(256))
        run.tap("large", np.ones(257))
    for chunk in tmp_path.glob("values/*/*/c.*"):
        chunk.unlink()
    (frame,) = capture.open(tmp_path).scan(columns=["name", "count"], compute=False)
    assert frame.values.tolist() == [["large", pd.NA], ["small", 256]]
    with pytest.raises(ValueError, match="'avg' is not a column"):
        capture.open(tmp_path).scan(columns=["avg"])


def test_histograms_merge_across_values_and_statistics(tmp_path):
    values = np.abs(np.random.default_rng(0).normal(size=(4, 500)))
    with writing(tmp_path) as run:
        for row, value in enumerate(values):
            run.tap("x", value, step=row // 2, replica=row % 2, stats=row > 0)
    run = capture.open(tmp_path)
    cases = [(run.histogram("x"), values), (run.histogram("x", by="step").query("step == 0"), values[:2])]
    for found, x in cases:
        assert found["count"].tolist() == [((b.lower <= x) & (x < b.upper)).sum() for b in found.itertuples()]
        assert found["count"].sum() == x.size


def test_to_arrow(tmp_path):
    with writing(tmp_path) as run:
        run.taps("x", np.arange(12).reshape(2, 3, 2).astype(ml_dtypes.bfloat16))
        run.tap("x", np.ones(1, ml_dtypes.bfloat16), step=2, stats=True)
        run.taps("dense", np.arange(4, dtype="i2").reshape(2, 2), epoch=3)
        run.tap("complex", np.complex64(1 + 2j))
        run.tap("text", Ragged(np.array([b"a", b"\xff"], object), (np.array([0, 0, 2]),)))
        run.tap("sparse", Sparse(np.array([[1, 2]]), np.array([5.0]), (3, 3)))
    run = capture.open(tmp_path)

    def read(name, *columns, **where):
        return [
            tuple(row.values()) for row in run.to_arrow(name, **where).read_all().select(columns).to_pylist()
        ]

    assert read("x", "step", "shape", "value") == [
        (0, [3, 2], [0, 1, 2, 3, 4, 5]),
        (1, [3, 2], [6, 7, 8, 9, 10, 11]),
        (2, [1], None),
    ]
    assert read("dense", "name", "epoch", "value") == [("dense", 3, [0, 1]), ("dense", 3, [2, 3])]
    assert read("dense", "value", step=9) == []
    assert read("complex", "value") == [([{"real": 1, "imag": 2}],)]
    assert read("text", "value", "row_splits") == [([b"a", b"\xff"], [[0, 0, 2]])]
    assert read("sparse", "value", "indices", "shape") == [([5.0], [[1, 2]], [3, 3])]


def test_to_pandas_has_a_row_for_each_element(tmp_path):
    with writing(tmp_path) as run:
        run.taps("loss", np.array([0.5, 0.25]))
        run.tap("x", np.array([[1, 2], [3, 4]]), dims=("example", "time"))
        run.tap("x", np.array([[5]]), step=1)
        run.tap("x", Sparse(np.array([[7]]), np.array([[6]]), (9, 1)), step=2)
    run = capture.open(tmp_path)
    assert run.to_pandas("loss")[["step", "value"]].values.tolist() == [[0, 0.5], [1, 0.25]]
    assert run.to_pandas("loss", step=5).empty
    assert run.to_pandas("x")[["step", "example", "time", "value"]].values.tolist() == [
        *([0, row, column, 1 + 2 * row + column] for row in range(2) for column in range(2)),
        [1, 0, 0, 5],
        [2, 7, 0, 6],
    ]


def test_to_pandas_says_why_a_table_of_statistics_is_empty(tmp_path):
    with writing(tmp_path) as run:
        run.tap("x", np.ones(2), stats=True)
    with pytest.warns(capture.CaptureWarning, match="have no values"):
        assert capture.open(tmp_path).to_pandas("x").empty


@pytest.mark.slow
def test_to_ray(tmp_path, ray_connected, monkeypatch):
    replace(monkeypatch, BATCH_BYTES=1024)
    values = np.arange(200.0).reshape(40, 5)
    with writing(tmp_path) as run:
        run.taps("x", values)
    rows = sorted(capture.open(tmp_path).to_ray("x").take_all(), key=lambda row: row["step"])
    np.testing.assert_array_equal([row["value"] for row in rows], values)
