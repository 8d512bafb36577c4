"""A real S3 server on loopback: the one that `CAPTURE_TEST_S3` names, or a seaweedfs started here.

`CAPTURE_TEST_S3` is an endpoint such as `http://127.0.0.1:8333` that accepts the keys below.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from ports import free_ports

KEY, SECRET, REGION, BUCKET = "capture-test", "capture-test-secret", "us-east-1", "capture-test"


@dataclass(frozen=True)
class S3:
    endpoint: str
    url: str  # s3://bucket/prefix, with nothing under it yet

    @property
    def environment(self) -> dict[str, str]:
        """All that a client needs, so that it looks for nothing anywhere else."""
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


def _put(url: str, body: bytes = b"") -> None:
    signed = AWSRequest("PUT", url, data=body, headers={"Content-Type": "application/octet-stream"})
    S3SigV4Auth(Credentials(KEY, SECRET), "s3", REGION).add_auth(signed)
    request = urllib.request.Request(url, body, dict(signed.headers), method="PUT")
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20).close()
    except urllib.error.HTTPError as error:
        with error:
            if error.code != 409:  # the bucket exists
                raise


def _wait_until_writable(endpoint: str, server: subprocess.Popen | None = None) -> None:
    deadline = time.monotonic() + 120
    while True:
        try:
            _put(f"{endpoint}/{BUCKET}")
            for _ in range(3):  # a new seaweedfs takes one object, then holds writes for 15 seconds
                _put(f"{endpoint}/{BUCKET}/ready", b"ready")
            return
        except OSError as error:
            if time.monotonic() > deadline or (server and server.poll() is not None):
                raise RuntimeError(f"The S3 server at {endpoint} takes no writes: {error}") from error
            time.sleep(0.25)


@contextmanager
def running_seaweedfs(weed: str, folder: Path) -> Iterator[str]:
    """Yields the endpoint of a new server that listens on loopback only and reports to nobody."""
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "List", "Tagging", "Write"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [
        *(weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
        *("-s3.port.iceberg=0", "-volume.max=64", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    with (
        (folder / "weed.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            _wait_until_writable(endpoint, server)
            yield endpoint
        finally:
            server.kill()
            for flag, port in ports.items():
                name = flag.replace(".port", "").replace(".", "-")
                Path(f"/tmp/seaweedfs-{name}-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    if endpoint := os.environ.get("CAPTURE_TEST_S3"):
        _wait_until_writable(endpoint)
        yield endpoint
    elif weed := shutil.which("weed"):
        with running_seaweedfs(weed, tmp_path_factory.mktemp("seaweedfs")) as endpoint:
            yield endpoint
    else:
        pytest.skip("no S3 server: put seaweedfs's `weed` on PATH, or set CAPTURE_TEST_S3 to an endpoint")


@pytest.fixture
def s3(s3_endpoint: str, monkeypatch: pytest.MonkeyPatch) -> S3:
    """An empty prefix in a bucket, with this process's environment set to reach it."""
    place = S3(s3_endpoint, f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}")
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in place.environment.items():
        monkeypatch.setenv(name, value)
    return place
