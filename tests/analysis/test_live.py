import subprocess
import sys
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
from private import replace
from synthetic import writing

import capture


def test_a_run_is_a_snapshot_until_it_is_refreshed(tmp_path):
    with writing(tmp_path) as recorder:
        recorder.taps("x", np.arange(3.0))
        recorder.flush()
        run = capture.open(tmp_path)
        lazy = run["x"]
        recorder.tap("x", 3.0, step=3)
        recorder.tap("y", 0.0, step=3)
    # Closing has replaced the files that `run` and `lazy` knew.
    assert (lazy.values.tolist(), len(run.index()), run.complete) == ([0, 1, 2], 3, False)
    run.refresh()
    assert (run["x"].values.tolist(), run.taps, run.complete) == ([0, 1, 2, 3], ["x", "y"], True)


def test_an_array_looks_only_once_for_values_that_were_sealed(tmp_path, monkeypatch):
    with writing(tmp_path) as recorder:
        recorder.taps("x", np.arange(5.0))
        recorder.flush()
        lazy = capture.open(tmp_path)["x"]
    assert lazy.sel(step=0).item() == 0
    replace(monkeypatch, list_files=None)
    assert [lazy.sel(step=step).item() for step in (4, 2)] == [4, 2]


def test_following_gives_each_record_once_through_seals_and_ends_with_the_run(tmp_path, monkeypatch):
    replace(monkeypatch, SEAL_COMMITS=3)
    with writing(tmp_path) as recorder:

        def train():
            for step in range(60):
                recorder.tap("x", np.full(500, step), step=step)
                recorder.tap("y", 0, step=step)
                recorder.flush()
            recorder.transport.close(clean=False)

        records = capture.open(tmp_path).follow("x", poll=0.001)
        thread = threading.Thread(target=train)
        thread.start()
        found = [record.value.tolist() for record in records]
        thread.join()
    assert found == [[step] * 500 for step in range(60)]
    assert len(list(capture.open(tmp_path))) == 120


def test_following_a_run_that_never_closes_times_out(tmp_path):
    with writing(tmp_path) as recorder:
        recorder.tap("x", 1)
        recorder.flush()
        records = capture.open(tmp_path).follow(timeout=0.05)
        assert next(records).value == 1
        with pytest.raises(TimeoutError, match="If its job died"):
            next(records)


def test_a_run_that_was_overwritten_is_not_mistaken_for_the_old_one(tmp_path):
    with writing(tmp_path) as recorder:
        recorder.tap("x", 1)
        recorder.flush()
        run = capture.open(tmp_path)
        lazy = run["x"]
    with writing(tmp_path, if_exists="overwrite") as recorder:
        recorder.tap("x", 2)
    for read in (lazy.load, run.index):
        with pytest.raises(capture.StoreError, match="overwritten"):
            read()
    run.refresh()
    assert run["x"].item() == 2


def test_filters_pass_over_row_groups(tmp_path, monkeypatch):
    replace(monkeypatch, GROUP_ROWS=100)
    with writing(tmp_path) as recorder:
        for name in "abc":
            recorder.taps(name, np.arange(1000))
    read, original = [], pq.ParquetFile.read_row_groups

    def spy(parquet, groups, *arguments, **options):
        read.extend(groups)
        return original(parquet, groups, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", spy)
    run = capture.open(tmp_path)
    assert (run.taps, run.first_nonfinite(), read) == (["a", "b", "c"], None, [])
    assert ([record.value for record in run.records("b", step=[250, 999])], read) == ([250, 999], [12, 19])


def test_reading_imports_neither_tensorflow_nor_ray(tmp_path):
    with writing(tmp_path) as recorder:
        recorder.tap("x", 1)
    script = (
        "import sys, capture; run = capture.open(sys.argv[1]); run['x'].load(); run.stats();"
        "assert not {'tensorflow', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
