"""One local Ray cluster for a whole test run, started so that it asks nothing of the network."""

from __future__ import annotations

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

SUPPORT = Path(__file__).resolve().parent

#: The cluster's GPUs. No machine has these, so TensorFlow finds none of them wherever the tests run.
GPU_IDS = ["100", "101", "102", "103"]

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # read at import: Ray then uses the loopback address only
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # else each HOME would get a token of its own
}

# `ray start --head` would post a report that usage statistics are off. `ray.init` posts nothing.
_HEAD = """
import os, sys, ray
answer = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
context = ray.init(
    address="local", num_cpus=8, num_gpus=4, include_dashboard=False, log_to_driver=False,
    object_store_memory=2**30, _temp_dir=sys.argv[1],
)
print(context.address_info["gcs_address"], file=answer, flush=True)
sys.stdin.read()  # ends with the test process, however that ends
ray.shutdown()
"""


@dataclass(frozen=True)
class RayCluster:
    address: str
    environment: dict[str, str]  # for a child process, in which `ray.init()` then joins this cluster


def offline_environment(home: Path) -> dict[str, str]:
    """An environment in which starting Ray is safe.

    Without this file in `HOME`, a head node queries cloud metadata addresses even with statistics off.
    """
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    environment = {
        **os.environ,
        **SETTINGS,
        "HOME": str(home),
        "AWS_EC2_METADATA_DISABLED": "true",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")])),
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "RAY_worker_niceness": "0",  # at the default of 15, a busy machine starves the workers
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    for inherited in ("RAY_ADDRESS", "TF_CONFIG", "TF_USE_LEGACY_KERAS"):
        environment.pop(inherited, None)
    return environment


@contextmanager
def running_cluster() -> Iterator[RayCluster]:
    """A head node in a process of its own, with 8 nominal CPUs and 4 GPUs that don't exist."""
    # Not under pytest's folders: the path of a Unix socket has at most 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        environment = offline_environment(Path(folder, "home"))
        log = Path(folder, "head.log")
        with (
            log.open("w") as errors,
            subprocess.Popen(
                [sys.executable, "-c", _HEAD, folder],
                env={**environment, "CUDA_VISIBLE_DEVICES": ",".join(GPU_IDS)},
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            ) as head,
        ):
            address = head.stdout.readline().strip()
            if not address:
                raise RuntimeError(f"Ray did not start:\n{log.read_text()}")
            yield RayCluster(address, {**environment, "RAY_ADDRESS": address})


def pytest_configure() -> None:
    os.environ.update(SETTINGS)


@pytest.fixture(scope="session")
def ray_cluster() -> Iterator[RayCluster]:
    """The running cluster. The test process is not connected to it."""
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def ray_connected(ray_cluster: RayCluster) -> Iterator[RayCluster]:
    """Connects the test process for one test only, since `via="auto"` picks Ray while it is connected."""
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray.init(address=ray_cluster.address, logging_level="warning")
    try:
        yield ray_cluster
    finally:
        ray.shutdown()
        signal.signal(signal.SIGTERM, on_sigterm)
