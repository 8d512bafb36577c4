import socket
from datetime import timedelta

import numpy as np
import pytest
from synthetic import writing

import capture
from capture._store import arrays, writer


def test_a_run_in_a_bucket_is_read_live_sealed_resumed_and_overwritten(s3, monkeypatch):
    monkeypatch.setattr(arrays, "REMOTE_CHUNK_BYTES", 5000)
    monkeypatch.setattr(writer, "SEAL_COMMITS", 2)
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


def test_a_misspelt_storage_option_is_explained(nowhere):
    with pytest.raises(capture.StoreError, match=r"regoin.*S3Store"):
        capture.open("s3://bucket/run", storage_options={**nowhere, "regoin": "x"})
