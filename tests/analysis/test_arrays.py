import pickle

import ml_dtypes
import numpy as np
import psutil
import pytest
import xarray as xr
from private import replace
from synthetic import writing

import capture
from capture import Ragged, Sparse

VALUES = np.random.default_rng(0).normal(size=(6, 2, 4, 3)).astype("f4")  # step, replica, example, unit


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    with writing(path) as run:
        for step in range(6):
            for replica in range(2):
                where = {"step": step, "replica": replica, "epoch": step // 3}
                run.tap("a", VALUES[step, replica], dims=("example", "unit"), **where)
                run.tap("loss", VALUES[step, replica].mean(), **where)
                if step % 2 == 0:
                    run.tap("a/grad", 2 * VALUES[step, replica], dims=("example", "unit"), **where)
                    run.tap("label", np.arange(4) + 10 * step + 5 * replica, **where)
        run.tap("a", VALUES[0, 0, :3], mode="eval", dims=("example", "unit"))
        run.tap("summary", VALUES[0], stats=True)
    return path


@pytest.fixture
def run(path):
    return capture.open(path)


def test_sel_takes_any_mix_and_keeps_record(run):
    a = run["a"]
    assert (a.dims, a.shape, a.name) == (("record", "example", "unit"), (13, 4, 3), "a")
    np.testing.assert_array_equal(a.sel(step=2, replica=1), VALUES[2, 1][None])
    np.testing.assert_array_equal(a.sel(step=slice(1, 3), replica=0), VALUES[1:4, 0])
    np.testing.assert_array_equal(a.sel(step=[1, 4], mode="train").sel(epoch=1), VALUES[4])
    np.testing.assert_array_equal(a.sel(step=99, method="nearest"), VALUES[5])
    np.testing.assert_array_equal(a.sel(epoch=None).mode, ["eval"])
    np.testing.assert_array_equal(
        a.sel(mode="train").isel(unit=1, example=[3, 0]), VALUES.reshape(12, 4, 3)[:, [3, 0], 1]
    )
    np.testing.assert_array_equal(a[[5, 1, 5], ::-1], VALUES.reshape(12, 4, 3)[[5, 1, 5], ::-1])
    assert (a[3].step, a[3].replica, a[3, 1, 2]) == (1, 1, VALUES[1, 1, 1, 2])
    assert a.sel(step=slice(50, 60)).values.shape == (0, 4, 3)
    with pytest.raises(KeyError, match="No record has step=50"):
        a.sel(step=50)


def test_everyday_xarray_works(run):
    a, grad = run["a"].sel(mode="train"), run["a/grad"]
    np.testing.assert_allclose(a.groupby("step").mean(), VALUES.mean(1), atol=1e-6)
    np.testing.assert_allclose(a.groupby("epoch").mean(...), VALUES.reshape(2, -1).mean(1), atol=1e-6)
    np.testing.assert_array_equal((grad - a).sel(step=4), VALUES[4])
    assert xr.align(a, grad, join="outer")[1].sel(step=1).isnull().all()
    assert xr.concat([a.sel(step=0), a.sel(step=5)], "record").sel(replica=1).step.values.tolist() == [0, 5]
    assert a.where(a.step > 4, drop=True).shape == (2, 4, 3)
    assert a.sortby("replica").step.values.tolist() == [*range(6)] * 2
    assert xr.merge([a, grad], join="outer").sizes["record"] == 12
    np.testing.assert_allclose(a.chunk(record=5).groupby("step").mean(), VALUES.mean(1), atol=1e-6)
    with pytest.raises(ValueError, match="no record in common"):
        a.sel(step=1) - a.sel(step=0)
    assert a.rename(record="r").sel(step=1).dims[0] == "r"
    assert "step" in repr(a)
    xr.testing.assert_identical(pickle.loads(pickle.dumps(run["a"])), run["a"].copy())


@pytest.mark.parametrize(
    ("dtype", "padding"),
    [("f2", np.nan), (ml_dtypes.bfloat16, np.nan), ("i4", 0), (bool, False), (object, b"")],
)
def test_shapes_that_differ_are_padded(tmp_path, dtype, padding):
    one = b"x" if dtype is object else 1
    with writing(tmp_path) as run:
        run.tap("x", np.full((2, 1, 3), one, dtype))
        run.tap("x", np.full((1, 2, 3), one, dtype), step=1)
    x = capture.open(tmp_path)["x"]
    expected = np.full((2, 2, 2, 3), padding, dtype)
    expected[0, :, :1] = expected[1, :1] = one
    assert (x.dtype, x.dims) == (expected.dtype, ("record", "dim_0", "dim_1", "dim_2"))
    assert repr(x.values.tolist()) == repr(expected.tolist())
    assert (x.dim_0_size.values.tolist(), x.dim_1_size.values.tolist()) == ([2, 1], [1, 2])
    assert "dim_2_size" not in x.coords


def test_rows_join_records_with_no_padding(run):
    rows = run.rows("a")
    expected = np.concatenate([VALUES.reshape(-1, 3), VALUES[0, 0, :3]])
    assert rows.dims == ("example", "unit")
    np.testing.assert_array_equal(rows[[50, 2, 3, 17], 1:], expected[[50, 2, 3, 17], 1:])
    np.testing.assert_array_equal(rows[6:13], expected[6:13])
    np.testing.assert_array_equal(rows.sel(step=3), VALUES[3].reshape(-1, 3))
    np.testing.assert_array_equal(rows, expected)
    np.testing.assert_array_equal((run.rows("a/grad") - rows).sel(step=2), VALUES[2].reshape(-1, 3))
    assert (run.rows("loss").dims, run.rows("loss").shape) == (("row",), (12,))


def test_examples_line_taps_up_across_replicas(run):
    found = run.examples(["label", "a", "loss", "a/grad"])
    assert found.sizes == {"example": 24, "unit": 3}
    one = found.isel(example=int(np.flatnonzero(found["label"] == 27)[0]))
    assert (one.step, one.replica, one["loss"]) == (2, 1, VALUES[2, 1].mean())
    np.testing.assert_array_equal(one["a"], VALUES[2, 1, 2])
    np.testing.assert_array_equal(
        found["loss"], np.repeat([v.mean() for v in VALUES[::2].reshape(6, 4, 3)], 4)
    )


def test_an_axis_may_have_the_name_of_a_key(tmp_path):
    with writing(tmp_path) as run:
        run.tap("h", np.ones((2, 5, 3)), dims=("example", "time", "step"))
    run = capture.open(tmp_path)
    for h in (run["h"], run.rows("h"), run.examples("h")["h"]):
        assert h.sum(["time", "step"]).sel(record_step=0).values.ravel().tolist() == [15, 15]


def test_what_makes_no_array_is_explained(tmp_path):
    with writing(tmp_path) as run:
        run.tap("ragged", Ragged(np.arange(3), (np.array([0, 1, 3]),)))
        run.tap("stats", np.ones(2), stats=True)
        for step, (ranks, tails, dtype) in enumerate([((2,), (2, 3), "f4"), ((2, 2), (5, 4), "f8")]):
            run.tap("ranks", np.ones(ranks), step=step)
            run.tap("tails", np.ones(tails), step=step)
            run.tap("dtypes", np.ones(2, dtype), step=step)
    run = capture.open(tmp_path)
    causes = {
        "ragged": "is ragged",
        "stats": "Only statistics",
        "ranks": "different ranks",
        "dtypes": "several",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            run[name]
    with pytest.raises(ValueError, match=r"\(3,\) and \(4,\)"):
        run.rows("tails")
    with pytest.raises(ValueError, match="'tails' has 5 rows and 'dtypes' has 2"):
        run.examples(["tails", "dtypes"], step=1)
    assert run.array("dtypes", step=1).dtype == "f8"


def test_sparse_values_are_dense_and_statistics_records_are_left_out(tmp_path):
    with writing(tmp_path) as run:
        run.tap("x", Sparse(np.array([[2], [0], [2]]), np.ones((3, 2)), (3, 2)))
        run.tap("x", np.ones((3, 2)), step=1, stats=True)
    run = capture.open(tmp_path)
    assert run["x"].values.tolist() == [run.rows("x").values.tolist()] == [[[1, 1], [0, 0], [2, 2]]]


def test_the_xarray_engine(path):
    tree = xr.open_datatree(path, engine="capture")
    assert sorted(tree.children) == ["a", "a%2Fgrad", "label", "loss", "summary"]
    np.testing.assert_array_equal(tree["a%2Fgrad"]["value"].sel(step=2), 2 * VALUES[2])
    assert "Only statistics" in tree["summary"].attrs["no_value"]
    assert xr.open_datatree(path, engine="capture", chunks={})["a"]["value"].chunks
    for group in ("a/grad", "/a%2Fgrad"):
        value = xr.open_dataset(path, engine="capture", group=group, chunks={})["value"]
        assert value.chunks
        np.testing.assert_allclose(value.sel(replica=1).sum("record"), 2 * VALUES[::2, 1].sum(0), atol=1e-5)
    with pytest.raises(ValueError, match="group="):
        xr.open_dataset(path, engine="capture")


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads")
def test_only_what_is_asked_for_is_read(tmp_path):
    values = np.random.default_rng(0).random((400, 128, 256), "f4")  # 50 MiB
    with writing(tmp_path) as run:
        run.taps("x", values)

    def mebibytes_read(action):
        action()  # imports read files too
        before = psutil.Process().io_counters().read_chars
        action()
        return (psutil.Process().io_counters().read_chars - before) / 2**20

    def run():
        return capture.open(tmp_path)

    assert (
        mebibytes_read(lambda: (run().index(), repr(run()["x"]), run().rows("x"), run().records("x"))) < 0.5
    )
    assert 2 < mebibytes_read(lambda: run()["x"].sel(step=200).values) < 2.5
    assert 2 < mebibytes_read(lambda: run().rows("x")[-5:].values) < 2.5
    assert 2 < mebibytes_read(lambda: next(run().records("x"))) < 2.5
    assert 2 < mebibytes_read(lambda: xr.open_dataset(tmp_path, engine="capture").sel(step=9).load()) < 2.5
    assert 50 < mebibytes_read(lambda: run()["x"].values) < 51


def test_keys_that_all_records_share_work_as_other_coordinates_do(run):
    grad = run["a/grad"]
    assert grad.mode.values.tolist() == ["train"] * 6
    np.testing.assert_allclose(grad.groupby("mode").sum(), 2 * VALUES[::2].sum((0, 1))[None], atol=1e-5)
    both = xr.concat([grad.sel(mode="train"), run.array("a", mode="eval").pad(example=(0, 1))], "record")
    assert both.mode.values.tolist() == ["train"] * 6 + ["eval"]
    xr.testing.assert_identical(pickle.loads(pickle.dumps(grad)), grad)


def test_an_array_that_is_asked_for_again_is_a_new_one_and_reads_no_index(run, monkeypatch):
    first = run["a"].load()
    first.values[:], first["example_size"].values[:] = 7, 7
    first["step"].attrs["unit"] = "batches"
    monkeypatch.delattr("pyarrow.parquet.ParquetFile.read_row_groups")
    again = run["a"]
    np.testing.assert_array_equal(again.sel(mode="train", replica=1), VALUES[:, 1])
    assert (sorted(again["example_size"].values), again["step"].attrs) == ([3] + [4] * 12, {})


def test_an_array_that_is_asked_for_again_follows_the_run(tmp_path):
    with writing(tmp_path) as job:
        job.tap("a", 1.0)
        job.flush()
        run = capture.open(tmp_path)
        job.tap("a", 2.0, step=1)
        assert run["a"].values.tolist() == [1]
    assert run["a"].values.tolist() == [1]
    run.refresh()
    assert run["a"].values.tolist() == [1, 2]
    with writing(tmp_path, if_exists="overwrite"), pytest.raises(capture.StoreError, match="overwritten"):
        run["a"]


def test_the_index_rows_that_a_run_keeps_are_bounded(run, monkeypatch):
    run["a"]
    replace(monkeypatch, RECENT_BYTES=2 * len(run.index("a")) * 100)  # the rows of one tap, but not of two
    run["a/grad"]
    monkeypatch.delattr("pyarrow.parquet.ParquetFile.read_row_groups")
    run["a/grad"]
    with pytest.raises(AttributeError, match="read_row_groups"):
        run["a"]
