"""A run that is overwritten never mixes with the one that replaces it, for a writer or a reader."""

import shutil
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
from private import Destination, LiveCheck, connect, open_files, replace
from synthetic import Recorder, writing

import capture


def old_job(path):
    losses = []
    job = Recorder(connect(Destination(path, "local"), lambda *loss: losses.append(loss)))
    job.tap("x", 1.0)
    job.flush()
    return job, losses


def assert_only_the_new_job(path):
    run = capture.open(path, attempt="all")
    assert (run["x"].values.tolist(), run.complete, run.dropped, run.attempts) == ([2], True, {}, 1)


@pytest.mark.parametrize("place", ["folder", "folder made again", "bucket"])
def test_the_job_that_was_writing_is_told_and_stops(path, place, request):
    path = request.getfixturevalue("s3").url if place == "bucket" else path
    old, losses = old_job(path)
    if place == "folder made again":
        shutil.rmtree(path)
    with writing(path, if_exists="overwrite") as new:
        new.tap("x", 2.0)
        for step in (1, 2):
            old.tap("x", np.ones(1 << 19), step=step)
            old.flush()
    old.transport.post({"alarm": ["train", 1]})
    old.transport.close(clean=False)
    assert old.transport.dropped == {"x": 2}
    assert [(counts, "has overwritten the run" in cause) for counts, cause in losses] == [
        ({"x": 1}, True)
    ] * 2
    assert_only_the_new_job(path)
    files = open_files(path)
    assert [len(files.walk(folder)) for folder in ("index", "live", "notices", "values")] == [1, 0, 0, 4]


def test_a_job_with_no_more_to_write_is_told_as_it_closes(path):
    old, losses = old_job(path)
    with writing(path, if_exists="overwrite") as new:
        new.tap("x", 2.0)
    old.transport.close(clean=True)
    ((_, cause),) = losses
    assert "has overwritten the run" in cause
    assert_only_the_new_job(path)


def test_a_commit_that_lands_after_the_overwrite_is_never_read(path, monkeypatch):
    files, landed, go_on = open_files(path), threading.Event(), threading.Event()
    with monkeypatch.context() as patch:
        replace(patch, session_files=lambda *_, **__: files)
        old, _ = old_job(path)

    def late(key, data, write=files.write, **options):
        with writing(path, if_exists="overwrite") as new:
            new.tap("x", 2.0)
        write(key, data, **options)
        landed.set()
        go_on.wait(60)

    files.write = late
    old.tap("x", 1.0, step=1)
    closing = threading.Thread(target=old.transport.close, kwargs={"clean": True})
    threading.Thread(target=old.flush).start()
    assert landed.wait(60)
    assert len(list(path.glob("live/*/*"))) == 1
    assert capture.seal(path) == 0
    assert_only_the_new_job(path)
    go_on.set()
    closing.start()
    closing.join()
    assert (old.transport.dropped, list(path.glob("live/*/*"))) == ({"x": 1}, [])
    assert pq.read_table(path / "index").num_rows == 1


def test_an_overwrite_that_was_cut_off_shows_nothing_of_the_old_run(path, monkeypatch):
    with writing(path) as old:
        old.tap("x", 1.0)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(type(open_files(path)), "delete_folder", interrupt)
    with pytest.raises(KeyboardInterrupt), writing(path, if_exists="overwrite"):
        pass
    run = capture.open(path)
    assert (run.taps, run.complete) == ([], False)


def test_a_reader_raises_every_time_until_it_is_refreshed(path):
    old, _ = old_job(path)
    run, check = capture.open(path), LiveCheck(path, True)
    following = capture.open(path).follow(poll=0.001)
    assert (run.taps, next(following).value, check()) == (["x"], 1, [])
    with writing(path, if_exists="overwrite") as new:
        new.tap("y", np.nan)
    old.transport.close(clean=True)
    reads = [run.index, run.stats, run.first_nonfinite, lambda: run.taps, lambda: run.complete]
    for read in [*reads, lambda: run["x"], lambda: run["y"], lambda: "x" in run] * 2 + [following.__next__]:
        with pytest.raises(capture.StoreError, match=r"overwritten.*refresh"):
            read()
    assert "overwritten" in repr(run)
    assert check() == []
    run.refresh()
    assert (run.taps, run.complete) == (["y"], True)


def test_what_was_chosen_before_an_overwrite_is_not_called_damaged(path):
    with writing(path) as old:
        old.taps("x", np.ones((3, 500)))
    run = capture.open(path)
    array, records = run["x"], run.records()
    with writing(path, if_exists="overwrite") as new:
        new.taps("x", np.zeros((3, 500)))
    for read in [
        array.load,
        records.__next__,
        lambda: run.patched,
        lambda: run.replayable,
        lambda: run.cause,
    ]:
        with pytest.raises(capture.StoreError, match=r"overwritten.*refresh"):
            read()
