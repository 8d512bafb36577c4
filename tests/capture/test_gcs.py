"""`gs://` against a small stand-in for Google's XML API, on loopback.

It shows that such a URL and its options reach the GCS client, and that the store needs only these requests.
It has Google's limit of one write a second to a name, and outages. It says nothing of listings in pages.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import fake_gcs
import keras
import numpy as np
import pytest
from ray_writers import steps, stored_steps
from synthetic import writing

import capture
from capture._store import buckets as object_files
from capture._transport import connect
from capture._transport.protocol import Destination

URL = "gs://bucket/runs/a"


@pytest.fixture
def bucket():
    with fake_gcs.running() as server:
        yield server


@pytest.mark.parametrize("via", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_a_run_is_written_read_live_and_resumed(bucket, via, request):
    if via == "ray":
        request.getfixturevalue("ray_connected")
    losses = []
    for attempt in range(2):
        destination = Destination(URL, via=via, if_exists="resume", storage_options=bucket.options)
        transport = connect(destination, lambda *loss: losses.append(loss))
        transport.send(steps(5 * attempt, 5 * attempt + 5, attempt=attempt))
        transport.flush()
        assert stored_steps(URL, storage_options=bucket.options) == list(range(5 * attempt + 5))
        transport.close(clean=True)

    assert stored_steps(URL, storage_options=bucket.options) == list(range(10))
    assert (capture.open(URL, storage_options=bucket.options).complete, losses) == (True, [])
    assert {key.split("/")[2] for key in bucket.objects} == {"zarr.json", "workers", "values", "index"}
    with pytest.raises(FileExistsError):
        connect(Destination(URL, via=via, storage_options=bucket.options), print)


@pytest.mark.parametrize(("workers", "taps"), [(8, 3), pytest.param(32, 20, marks=pytest.mark.slow)])
def test_many_workers_start_and_flush_under_one_write_a_second_to_a_name(bucket, workers, taps):
    bucket.spacing = 1

    def work(worker):
        with writing(URL, storage_options=bucket.options, worker=worker, workers=workers) as run:
            for step in range(2):
                for tap in range(taps):
                    run.tap(
                        f"x{tap}", np.full(3, 10 * worker + step), step=step, worker=worker, replica=worker
                    )
                run.flush()

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, range(workers)))
    run = capture.open(URL, storage_options=bucket.options)
    assert (run.complete, run.dropped, len(run.index())) == (True, {}, 2 * workers * taps)
    assert all((record.value == 10 * record.worker + record.step).all() for record in run.records("x0"))
    groups = [times for key, times in bucket.writes.items() if "/values/x" in key and key.count("/") == 4]
    assert list(map(len, groups)) == [1] * taps, "or each worker would wait a second for each of the others"


@pytest.mark.parametrize("via", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_short_epochs_wait_for_no_notice_and_the_last_is_stored(bucket, via, request):
    if via == "ray":
        request.getfixturevalue("ray_connected")
    bucket.spacing, notice = 1, "runs/a/notices/0-0.json"
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="head")])
    model.compile("sgd", "mse")
    with capture.session(URL, via=via, storage_options=bucket.options) as session:
        capture.watch(model)
        model.fit(np.ones((2, 1)), np.ones(2), batch_size=1, epochs=20, verbose=0)
        session.flush()
        assert json.loads(bucket.objects[notice])["epochs"]["20"]["train"] == 40
    assert len(bucket.writes[notice]) < 20
    assert capture.open(URL, storage_options=bucket.options)["head/output"].step.values.tolist() == [
        *range(40)
    ]


@pytest.mark.parametrize(
    ("seconds", "window", "via"),
    [
        (1.5, 0.2, "local"),
        pytest.param(20, 30, "local", marks=pytest.mark.slow),
        pytest.param(70, 30, "ray", marks=pytest.mark.slow),
    ],
)
def test_an_outage_that_is_shorter_than_the_stall_timeout_loses_nothing(
    bucket, monkeypatch, request, seconds, window, via
):
    """obstore's own retries end after `window`, which is 30 s by default."""
    if via == "ray":
        request.getfixturevalue("ray_connected")
    monkeypatch.setitem(object_files._RETRIES, "retry_timeout", timedelta(seconds=window))
    losses = []
    transport = connect(
        Destination(URL, via=via, storage_options=bucket.options), lambda *loss: losses.append(loss)
    )
    bucket.down_until = time.monotonic() + seconds
    transport.send(steps(0, 5))
    transport.post({"patched": ["h"]})
    transport.flush()
    assert stored_steps(URL, storage_options=bucket.options) == list(range(5))
    transport.close(clean=True)
    run = capture.open(URL, storage_options=bucket.options)
    assert (run.complete, run.patched, losses) == (True, ["h"], [])


def test_a_longer_outage_is_counted_and_a_bucket_that_never_answered_is_not_waited_for(bucket, monkeypatch):
    monkeypatch.setitem(object_files._RETRIES, "retry_timeout", timedelta(seconds=0.1))
    transport = connect(Destination(URL, stall_timeout=0.5, storage_options=bucket.options), lambda *_: None)
    bucket.down_until = np.inf
    transport.send(steps(0, 5))
    transport.flush()
    assert transport.dropped == {"a": 5}
    with pytest.raises(capture.StoreError, match="503"):
        connect(Destination("gs://bucket/b", stall_timeout=1e6, storage_options=bucket.options), print)
    bucket.down_until = 0
    transport.close(clean=True)


@pytest.mark.slow
def test_a_reader_outlasts_20_seconds_of_server_errors(bucket):
    with writing(URL, storage_options=bucket.options) as run:
        run.tap("x", 7)
    bucket.down_until = time.monotonic() + 20
    assert capture.open(URL, storage_options=bucket.options)["x"].values.tolist() == [7]
