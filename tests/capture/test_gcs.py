"""`gs://` against a small stand-in for Google's XML API, on loopback.

It shows that such a URL and its options reach the GCS client, and that the store needs only these requests.
It says nothing of Google's authentication, limits or listings in pages.
"""

import fake_gcs
import pytest
from ray_writers import steps, stored_steps

import capture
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
