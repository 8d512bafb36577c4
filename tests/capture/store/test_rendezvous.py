import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from private import Destination, connect
from synthetic import Recorder, writing

import capture


def join(path, order=(0, 1, 2), **options):
    """Each worker's future transport, by rank. They start in the given order."""
    with ThreadPoolExecutor(len(order)) as pool:
        futures = {}
        for worker in order:
            place = path(worker) if callable(path) else path
            destination = Destination(place, "local", **{"worker": worker, "workers": len(order), **options})
            futures[worker] = pool.submit(connect, destination, print)
            time.sleep(0.03)
    return [futures[worker] for worker in sorted(order)]


def job(path, value, **options):
    for worker, future in enumerate(join(path, **options)):
        Recorder(future.result()).tap("x", value, worker=worker, replica=worker)
        future.result().close(clean=True)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
@pytest.mark.parametrize("name", [None, "the same at every start"])
def test_workers_join_in_any_order_and_tell_an_old_run_from_theirs(tmp_path, order, name):
    def found():
        run = capture.open(tmp_path, attempt="all")
        assert run.complete
        return [(record.attempt, record.worker, record.value) for record in run.records("x")]

    job(tmp_path, 10, order=order, job=name)
    assert found() == [(0, worker, 10) for worker in range(3)]
    before = contents(tmp_path)
    for future in join(tmp_path, order, job=name):
        with pytest.raises(FileExistsError, match='if_exists="resume"'):
            future.result()
    assert contents(tmp_path) == before
    job(tmp_path, 11, order=order, job=name, if_exists="resume")
    assert found() == [(attempt, worker, 10 + attempt) for attempt in range(2) for worker in range(3)]
    job(tmp_path, 12, order=order, job=name, if_exists="overwrite")
    assert found() == [(0, worker, 12) for worker in range(3)]
    assert len(list(tmp_path.glob("values/*/*/zarr.json"))) == 3


def test_a_request_that_a_dead_job_left_does_not_stand_for_a_worker(tmp_path):
    (tmp_path / "joining").mkdir()
    (tmp_path / "joining" / "1-dead.request").write_text("{}")
    job(tmp_path, 1, order=(0, 1))
    assert capture.open(tmp_path)["x"].size == 2
    assert not (tmp_path / "joining").exists()


def test_a_worker_that_has_not_closed_leaves_the_run_open(tmp_path):
    transports = [future.result() for future in join(tmp_path)]
    transports[2].post({"step": 7})
    transports[2].flush()
    assert [transport.notices() for transport in transports] == [[{"step": 7}], [{"step": 7}], []]
    for worker in range(2):
        Recorder(transports[worker]).tap("x", worker, worker=worker)
        transports[worker].lose({"y": 2})
        transports[worker].close(clean=True)
    run = capture.open(tmp_path)
    assert (run.closed, run["x"].values.tolist(), run.dropped) == (False, [0, 1], {"y": 4})
    transports[2].close(clean=True)
    run.refresh()
    assert run.closed
    with writing(tmp_path, if_exists="resume") as later:
        assert later.transport.notices() == []


def test_workers_that_share_no_folder_are_told(tmp_path):
    chief, other = join(lambda worker: tmp_path / str(worker), (0, 1), stall_timeout=0.2)
    with pytest.raises(capture.StoreError, match=r"\[1\] did not join.*file system that they share"):
        chief.result()
    with pytest.raises(capture.StoreError, match=r"no answer from the chief.*file system that they share"):
        other.result()
    for future in join(None, (0, 1)):
        with pytest.raises(ValueError, match="same path on every worker"):
            future.result()


def test_a_worker_of_another_job_is_turned_away(tmp_path):
    with ThreadPoolExecutor() as pool:
        chief = pool.submit(connect, Destination(tmp_path, "local", workers=2, job="a"), print)
        with pytest.raises(capture.StoreError, match="Another job"):
            connect(Destination(tmp_path, "local", worker=1, workers=2, job="b"), print)
        connect(Destination(tmp_path, "local", worker=1, workers=2, job="a"), print).close(clean=True)
        chief.result().close(clean=True)


@pytest.mark.parametrize("if_exists", ["error", "resume", "overwrite"])
@pytest.mark.parametrize("file", ["values/thesis.tex", "zarr.json"])
def test_a_folder_that_is_not_a_run_is_left_alone(tmp_path, if_exists, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text('{"zarr_format": 3}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="is not a run"):
        connect(Destination(tmp_path, if_exists=if_exists), print)
    with pytest.raises(capture.StoreError, match="is not a run"):
        capture.open(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("spelling", ["~/dé jà/run", Path("dé jà/run/"), "file://{}/d%C3%A9%20j%C3%A0/run"])
def test_spellings_of_a_path(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    spelling = spelling.format(tmp_path) if isinstance(spelling, str) else spelling
    with writing(spelling) as run:
        run.tap("x", np.float32(2))
    opened = capture.open(spelling)
    monkeypatch.chdir("/")
    assert (opened.path, opened["x"].item()) == (str(tmp_path / "dé jà" / "run"), 2)


def test_each_session_with_no_path_gets_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        with writing(None):
            pass
    assert len(list(tmp_path.glob("captures/*/zarr.json"))) == 2
    with pytest.raises(capture.StoreError, match="Did you mean a folder inside it"):
        capture.open("captures")


def test_bad_paths(tmp_path):
    (tmp_path / "file").write_text("kept")
    for path in (tmp_path / "file", tmp_path / "file" / "run"):
        with pytest.raises(capture.StoreError, match="is a file"):
            connect(Destination(path), print)
    assert (tmp_path / "file").read_text() == "kept"
    with pytest.raises(FileNotFoundError, match="no run at"):
        capture.open(tmp_path / "missing")
    for path, error in [(3, TypeError), ("", ValueError), ("ftp://a/b", ValueError), ("s3://", ValueError)]:
        with pytest.raises(error):
            capture.open(path)
