"""Runs that have yet to start, and steps that have yet to come in from every replica."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from synthetic import writing

import capture


def test_wait(path):
    with pytest.raises(FileNotFoundError, match="no run"):
        capture.open(path, wait=0.05)
    for wait in (-1, float("nan"), "5"):
        with pytest.raises((TypeError, ValueError), match="`wait`"):
            capture.open(path, wait=wait)

    def job():
        with writing(path) as run:
            run.tap("x", 7)

    (path / "joining").mkdir(parents=True)  # as a worker leaves it that starts before the chief
    (timer := threading.Timer(0.1, job)).start()
    assert [int(record.value) for record in capture.open(path, wait=60).follow(poll=0.01)] == [7]
    timer.join()


def test_complete_steps_with_a_worker_that_lags(path):
    def deliver(worker, steps, names="ab"):
        for step in steps:
            for name in names:
                workers[worker].tap(name, np.float32(step), step=step, worker=worker, replica=worker)
        workers[worker].flush()

    def complete():
        return capture.open(path).index("a", complete=True, replica=0)["step"].tolist()

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        workers = list(pool.map(lambda n: stack.enter_context(writing(path, worker=n, workers=2)), range(2)))
        deliver(0, range(6))
        assert complete() == []
        deliver(1, [0, 2])  # it lost step 1
        deliver(1, [3], "a")
        assert complete() == [0, 2]
        following = capture.open(path).follow("b", complete=True, poll=0.01)
        assert [next(following).step for _ in range(4)] == [0, 0, 2, 2]
        deliver(1, [3], "b")
        deliver(1, [4])
        assert complete() == [0, 2, 3, 4]
    assert [record.step for record in following] == [3, 3, 4, 4]
    run = capture.open(path)
    assert run.stats("a", by="step", complete=True)["records"].tolist() == [2] * 4
    assert (len(run.index(complete=False)), run.array("a", complete=True, step=[1, 2]).size) == (20, 2)
    with pytest.raises(TypeError, match="True or False"):
        run.index(complete="yes")
