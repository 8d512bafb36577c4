"""`max_size`, and the merging of index files."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from faulty import FaultyFiles, new_run
from private import MERGED_BYTES, Limit, Writer, open_files, replace
from synthetic import block, writing

import capture

LIMIT = 4_000_000


def value(step, size=10_000):
    return np.arange(size, dtype="f4").reshape(10, -1) + step


def size_of(path):
    """The bytes of its files, and on a disk the whole blocks that its arrays take."""
    files = open_files(path)
    size = sum(sum(files.sizes(folder).values()) for folder in files.names("") if "." not in folder)
    for entry in () if files.remote else [*path.glob("values/*/*/"), *path.glob("values/*/*/*")]:
        stat = entry.stat()
        size += max(512 * stat.st_blocks - stat.st_size * entry.is_file(), 0)
    return size


def record(run, steps, **columns):
    for step in steps:
        run.tap("x", value(step), step=step, **columns)
        if step % 5 == 4:
            run.flush()


def steps_with_values(path, steps, **where):
    """Checks that every step has its true value or else its true statistics."""
    run = capture.open(path)
    records = list(run.records("x", **where))
    assert [one.step for one in records] == list(steps)
    np.testing.assert_allclose(run.stats("x", **where)["mean"], 4999.5 + np.array(steps))
    for one in records:
        if one.value is None:
            assert one.stats["max"] == 9999 + one.step
        else:
            np.testing.assert_array_equal(one.value, value(one.step))
    return [one.step for one in records if one.value is not None]


def test_the_oldest_values_give_way_and_the_size_holds_throughout(path):
    sizes = []
    with writing(path, max_size=LIMIT) as run:
        for first in range(0, 250, 10):
            record(run, range(first, first + 10))
            sizes.append(size_of(path))
    assert 0.9 * LIMIT < min(*sizes[11:], size_of(path)) <= max(sizes) < 1.1 * LIMIT
    kept = steps_with_values(path, range(250))
    assert kept == list(range(kept[0], 250))
    run = capture.open(path)
    assert (run.complete, run.dropped) == (True, {})
    assert run["x"].step.values.tolist() == kept
    assert run.overview()[["records", "values"]].values.tolist() == [[250, len(kept)]]

    # With no capture, a value that has given way is an error, and never zeros.
    rows = sorted(pq.read_table(path / "index").to_pylist(), key=lambda row: row["step"])
    with pytest.raises(FileNotFoundError):
        zarr.open_array(path / rows[0]["array"], mode="r")
    last = zarr.open_array(path / rows[-1]["array"], mode="r")[rows[-1]["start"] : rows[-1]["stop"]]
    np.testing.assert_array_equal(last.reshape(json.loads(rows[-1]["shape"])), value(249))


def test_small_values_count_as_the_blocks_that_they_take(path):
    with writing(path, max_size=1_000_000) as run:
        for step in range(25):
            for name in "abcdef":
                run.tap(name, np.float32(step), step=step)
            record(run, [step])
    assert steps_with_values(path, range(25))[-1] == 24
    assert size_of(path) < 1_100_000


def test_one_batch_that_is_larger_than_the_limit_keeps_its_latest_steps(path):
    with writing(path, max_size=LIMIT, compression="lz4") as run:
        run.taps("text", np.array([b"word"] * 400, object))
        run.taps("ragged", [capture.Ragged(np.ones(300), (np.array([0, 300]),))] * 2)
        run.taps("x", np.stack([value(step) for step in range(400)]))
    assert steps_with_values(path, range(400))[-1] == 399
    assert 0.9 * LIMIT < size_of(path) < 1.1 * LIMIT
    first = {one.name: (one.value, one.stats["count"]) for one in capture.open(path).records(step=0)}
    assert first == {"text": (None, 1), "ragged": (None, 300), "x": (None, 10_000)}


@pytest.mark.parametrize("bucket", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_holds_across_uneven_workers(path, bucket, request):
    path = request.getfixturevalue("s3").url if bucket else path
    steps = [range(150), range(0, 150, 3), range(0)]

    def work(worker):
        with writing(path, max_size=LIMIT, worker=worker, workers=3) as run:
            record(run, steps[worker], worker=worker, replica=worker)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert 0.9 * LIMIT < size_of(path) < 1.1 * LIMIT
    assert sum(len(steps_with_values(path, steps[worker], worker=worker)) for worker in (0, 1)) > 75


def test_earlier_attempts_give_way_first_unless_they_had_no_limit_or_a_flight_recorder(tmp_path):
    path, crashed = tmp_path / "run", tmp_path / "crashed"
    with writing(path) as run:
        record(run, range(10))
    with writing(path, if_exists="resume", max_size=LIMIT, keeps_values=True) as run:
        record(run, range(10, 20))
    with writing(path, if_exists="resume", max_size=100 * LIMIT) as run:
        record(run, range(20, 40))
        shutil.copytree(path, crashed)
    with writing(crashed, if_exists="resume", max_size=LIMIT) as run:
        record(run, range(40, 140))
    kept = steps_with_values(crashed, range(140))
    assert kept == [*range(20), *range(kept[20], 140)]
    assert kept[20] > 40
    assert 0.9 * LIMIT < size_of(crashed) < 1.1 * LIMIT


def test_a_reader_that_chose_its_records_before_they_gave_way(path):
    with writing(path, max_size=LIMIT) as run:
        record(run, range(20))
        early = capture.open(path)
        records, array = early.records("x"), early["x"]
        record(run, range(20, 150))
    assert [(one.value, one.stats["min"]) for one in records] == [(None, step) for step in range(20)]
    with pytest.raises(capture.StoreError, match="given way"):
        array.load()
    assert early.index("x")["kind"].tolist() == ["stats"] * 20
    with pytest.raises(ValueError, match="given way"):
        early["x"]


@pytest.mark.slow
def test_a_write_that_fails_anywhere_leaves_true_records(tmp_path):
    for failing in range(0, 60, 7):
        files = FaultyFiles(new_run(path := tmp_path / str(failing)))
        store = Writer(files, 0, "w0", limit=Limit(400_000))
        files.fail_after, files.landing = 30 + failing, failing % 2
        for step in range(25):
            for _ in range(2):
                try:
                    store.add("a", step + 1, [block("x", value(step)[None], step=step)])
                    store.commit()
                except OSError:
                    continue
        store.close()
        assert steps_with_values(path, range(25))[-1] == 24
        assert size_of(path) < 440_000


@pytest.mark.parametrize(
    ("merged_bytes", "most_files"), [(MERGED_BYTES, 7), pytest.param(1, 37, marks=pytest.mark.slow)]
)
def test_index_files_merge_under_an_open_reader(path, monkeypatch, merged_bytes, most_files):
    replace(monkeypatch, SEAL_COMMITS=2, MERGED_BYTES=merged_bytes)
    store, counts = Writer(new_run(path), 0, "w0"), []
    for step in range(74):
        store.add("a", step + 1, [block(name, np.array([step]), step=step) for name in "ba"])
        store.commit()
        counts.append(len(list(path.glob("index/*/*"))))
        if step == 12:
            early = capture.open(path)
    store.close()
    assert max(counts) == most_files
    assert len(list(path.glob("index/*/*"))) == (1 if most_files < 10 else most_files)
    assert early["a"].values.tolist() == list(range(13))
    assert capture.open(path)["b"].values.tolist() == list(range(74))
    assert pq.read_table(path / "index").num_rows == 2 * 74
