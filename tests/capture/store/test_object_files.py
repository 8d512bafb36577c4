import contextlib
import socket
import time
from datetime import timedelta
from types import SimpleNamespace

import fake_gcs
import faulty_proxy
import numpy as np
import pytest
from private import _RETRIES, new_root, open_files, replace
from synthetic import writing

import capture


def test_a_run_in_a_bucket_is_read_live_sealed_resumed_and_overwritten(s3, monkeypatch):
    replace(monkeypatch, REMOTE_CHUNK_BYTES=5000, SEAL_COMMITS=2)
    values = np.random.default_rng(0).random((15, 3, 100), "f4")
    with pytest.raises(FileNotFoundError, match="no run at s3://"):
        capture.open(s3.url)
    with writing(s3.url) as run:
        for step, value in enumerate(values):
            run.tap("x", value, step=step)
            run.flush()
        lazy = capture.open(s3.url)["x"]
        assert capture.seal(s3.url) == 1
        np.testing.assert_array_equal(lazy, values)
    with pytest.raises(FileExistsError), writing(s3.url):
        pass
    with writing(s3.url, if_exists="resume", storage_options={"conditional_put": "disabled"}) as run:
        run.tap("x", -values[0], step=14)
    np.testing.assert_array_equal(capture.open(s3.url)["x"], [*values[:14], -values[0]])
    with writing(s3.url, if_exists="overwrite") as run:
        run.tap("y", 1)
    assert capture.open(s3.url).taps == ["y"]
    with pytest.raises(capture.StoreError, match="is a file"):
        capture.open(f"{s3.url}/zarr.json")


@pytest.fixture
def nowhere(monkeypatch):
    """Options for a port on loopback that is ours, and that refuses connections."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        backoff = {"init_backoff": timedelta(0, 0.01), "max_backoff": timedelta(0, 0.05), "base": 2}
        yield {
            "endpoint": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "access_key_id": "key",
            "secret_access_key": "never-shown",
            "region": "us-east-1",
            "retry_config": {"max_retries": 1, "retry_timeout": timedelta(0, 1), "backoff": backoff},
        }


def test_an_unreachable_bucket_is_named(nowhere):
    message = f"s3://bucket/run.* at {nowhere['endpoint']}"
    with pytest.raises(capture.StoreError, match=message) as reading:
        capture.open("s3://bucket/run", storage_options=nowhere)
    with (
        pytest.raises(capture.StoreError, match=message),
        writing("s3://bucket/run", storage_options=nowhere),
    ):
        pass
    assert "never-shown" not in str(reading.value)


def test_only_obstore_retries_a_connection_that_times_out(nowhere, monkeypatch):
    pauses = []
    replace(monkeypatch, bucket_clock=SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic))
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        endpoint = f"http://127.0.0.1:{full.getsockname()[1]}"
        options = {**nowhere, "endpoint": endpoint, "client_options": {"connect_timeout": "50ms"}}
        with pytest.raises(capture.StoreError, match="after 1 retries"):
            open_files("s3://bucket/run", options).read("a")
    assert pauses == []


def test_a_misspelt_storage_option_is_explained(nowhere):
    with pytest.raises(capture.StoreError, match=r"regoin.*S3Store"):
        capture.open("s3://bucket/run", storage_options={**nowhere, "regoin": "x"})


class Bucket:
    """An empty prefix behind a proxy. `direct` reaches it past the proxy."""

    def __init__(self, url, proxy, upstream, options):
        self.url, self.proxy = url, proxy
        self.direct = open_files(url, options(upstream))
        self.defaults = options(proxy.endpoint)

    def options(self, fault="", **retries):
        """The defaults, but a hang times out sooner. As there, obstore's own retries are over by then."""
        if "hang" not in fault:
            return self.defaults
        return {
            **self.defaults,
            "client_options": {"allow_http": True, "timeout": "500ms"},
            "retry_config": {**_RETRIES, "retry_timeout": timedelta(seconds=0.25), **retries},
        }

    def files(self, fault="", **retries):
        return open_files(self.url, self.options(fault, **retries))


@pytest.fixture(params=["s3", "gs"])
def bucket(request, monkeypatch):
    replace(monkeypatch, _RESEND_PAUSES=(0, 0))
    with contextlib.ExitStack() as stack:
        if request.param == "s3":
            s3 = request.getfixturevalue("s3")
            url, upstream, options = s3.url, s3.endpoint, lambda endpoint: {"endpoint": endpoint}
        else:
            server = stack.enter_context(fake_gcs.running())
            url, upstream, options = "gs://bucket/run", server.endpoint, fake_gcs.options
        yield Bucket(url, stack.enter_context(faulty_proxy.running(upstream)), upstream, options)


@pytest.mark.parametrize("fault", ["hang", "applied, reset"])
def test_every_kind_of_request_is_sent_again_when_it_gets_no_answer(bucket, fault):
    files = bucket.files(fault)

    def despite_the_fault(action, *arguments, **keywords):
        bucket.proxy.fail(fault)
        result = action(*arguments, **keywords)
        assert not bucket.proxy.faults
        return result

    despite_the_fault(files.write, "a/plain", b"0123")
    despite_the_fault(files.write, "a/exclusive", b"4567", exclusive=True)
    assert despite_the_fault(files.read, "a/plain") == b"0123"
    assert despite_the_fault(files.read_range, "a/plain", 1, 3) == b"12"
    assert despite_the_fault(files.open, "a/exclusive").read() == b"4567"
    assert despite_the_fault(files.names, "a") == ["exclusive", "plain"]
    assert despite_the_fault(files.walk, "a") == ["a/exclusive", "a/plain"]
    despite_the_fault(files.delete, ["a/plain"])
    assert bucket.direct.walk("a") == ["a/exclusive"]


@pytest.mark.parametrize("fault", ["applied, hang in body", "applied, close in body"])
def test_an_answer_that_stops_halfway_is_asked_for_again(bucket, fault):
    bucket.direct.write("a/b", b"0123")
    bucket.proxy.fail(fault)
    assert bucket.files(fault).read("a/b") == b"0123"
    bucket.proxy.fail(fault)
    assert bucket.files(fault).walk("a") == ["a/b"]


@pytest.mark.slow
def test_a_hung_request_is_sent_again_with_the_default_timeout(bucket):
    bucket.proxy.fail("hang")
    bucket.files().write("a", b"0123")
    assert bucket.direct.read("a") == b"0123"


@pytest.mark.parametrize(
    ("fault", "retries", "requests"), [("hang", {}, 3), ("hang", {"max_retries": 0}, 1), ("403", {}, 1)]
)
def test_a_request_that_keeps_failing_is_given_up(bucket, fault, retries, requests):
    bucket.proxy.fail(*[fault] * 10)
    with pytest.raises(capture.StoreError, match=f"Can't write {bucket.url}/a"):
        bucket.files(fault, **retries).write("a", b"0123")
    assert len(bucket.proxy.faults) == 10 - requests


@pytest.mark.parametrize(
    ("key", "fault"),
    [
        ("zarr.json", "applied, 500"),
        ("zarr.json", "applied, hang"),
        ("zarr.json", "409"),
        ("workers/0-0.json", "applied, 500"),
    ],
)
def test_a_run_begins_though_a_conditional_put_seems_to_fail(bucket, key, fault):
    bucket.proxy.fail(fault, ending=key)
    with writing(bucket.url, storage_options=bucket.options(fault)) as run:
        run.tap("x", 7)
    assert not bucket.proxy.faults
    stored = capture.open(bucket.url, storage_options=bucket.defaults)
    assert stored.complete
    assert [(record.attempt, record.value) for record in stored.records("x")] == [(0, 7)]


@pytest.mark.parametrize("fault", [faulty_proxy.NO_FAULT, "500", "applied, 500", "hang"])
def test_a_run_that_another_process_began_meanwhile_is_refused_and_kept(bucket, monkeypatch, fault):
    theirs = new_root()

    def lose_the_race():
        bucket.direct.write("zarr.json", theirs)
        bucket.proxy.fail(fault)
        return new_root()

    replace(monkeypatch, new_root=lose_the_race)
    with (
        pytest.raises(FileExistsError, match="Another process began a run"),
        writing(bucket.url, storage_options=bucket.options(fault)),
    ):
        pass
    assert (bucket.direct.names(""), bucket.direct.read("zarr.json")) == (["zarr.json"], theirs)


@pytest.mark.parametrize("exclusive", [True, False])
def test_a_409_with_no_object_there_is_the_stores_failure(bucket, exclusive):
    bucket.proxy.fail(*["409"] * 3, ending="a")
    with pytest.raises(capture.StoreError, match="409"):
        bucket.files().write("a", b"0123", exclusive=exclusive)
