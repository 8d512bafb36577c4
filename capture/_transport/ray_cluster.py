"""Connects this process to Ray, starting a local cluster where there is none to join.

This is the one module that uses Ray's private ones.
"""

from __future__ import annotations

import logging
import os
import re
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, services, state
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.utils import get_num_cpus

from capture._core.text import without_secrets

CONNECT_SECONDS = 10.0


@contextmanager
def connected(address: str | None = None, *, cpus: int = 0) -> Iterator[None]:
    """Keeps this process connected, and leaves it as it was. A local cluster offers at least `cpus`."""
    _refuse_url(address)
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "auto") and services.canonicalize_bootstrap_address(address) != current:
            raise ValueError(
                f"address={address!r}, but this process is connected to the Ray cluster at {current}. "
                "Leave `address` out to use that one, or call ray.shutdown() first."
            )
        yield
        return
    # As `ray.init` resolves it: the argument, RAY_ADDRESS, the last `ray start`, else a new cluster.
    if address in (None, "auto"):
        address = services.get_ray_address_from_environment(address, None)  # type: ignore[arg-type]
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        if address is None or address == "local":
            ensure_token_if_auth_enabled()  # as `ray.init` does, but while HOME is still the user's
            home = stack.enter_context(home_without_cloud_queries())
            _start(home, cpus)
        else:
            _join(address)
        yield


def driver_node() -> str:
    """The node that runs the main program of this Ray job."""
    context = ray.get_runtime_context()
    here: str = context.get_node_id()
    if context.worker.mode != ray.WORKER_MODE:
        return here
    driver = next(job["DriverIPAddress"] for job in state.jobs() if job["JobID"] == context.get_job_id())  # type: ignore[no-untyped-call]
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] == driver]  # type: ignore[no-untyped-call]
    return here if here in nodes or not nodes else nodes[0]


@contextmanager
def home_without_cloud_queries() -> Iterator[Path]:
    """A folder that links to all that the user's home holds, and adds a cluster file.

    A head node that finds no such file asks the cloud metadata addresses where it runs, even with usage
    statistics off. The links keep its token and packages installed with `pip --user` within reach.
    """
    with tempfile.TemporaryDirectory(prefix="capture-ray-") as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
        with suppress(OSError):
            for entry in Path.home().iterdir():
                with suppress(FileExistsError):
                    Path(folder, entry.name).symlink_to(entry)
        yield Path(folder)


def _start(home: Path, cpus: int) -> None:
    """Only Ray's own processes get `home`. `ray.init` turns usage statistics off by itself.

    On Linux, Ray would listen on every interface, though no other machine joins this cluster. Its switch for clusters
    of several nodes, which it reads at import, keeps it on loopback.
    """
    own, switch = str(Path.home()), ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    several_nodes, as_given = ray_constants.ENABLE_RAY_CLUSTER, os.environ.get(switch)
    os.environ.update({"HOME": str(home), switch: "0"})
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        _init(
            address="local",
            num_cpus=cpus if cpus > get_num_cpus() else None,
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": own}, "worker_process_setup_hook": _silence_dashboard_warning},
        )
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = several_nodes
        del os.environ[switch]
        os.environ.update({"HOME": own} | ({} if as_given is None else {switch: as_given}))


def _silence_dashboard_warning() -> None:
    """With no dashboard to ask, one of Ray Train's actors would warn every second that it can't ask it."""
    cleaner = logging.getLogger("ray.train.v2._internal.execution.controller.placement_group_cleaner")
    cleaner.addFilter(lambda record: "State API" not in record.getMessage())


def _refuse_url(address: str | None) -> None:
    """It comes before any message that quotes the address, since a URL may hold a password or a token."""
    if address is not None and re.search(r"://|[@?]", address):
        shown = without_secrets(address if "://" in address else f"://{address}").removeprefix("://")
        raise ValueError(
            f"{shown} is not the address of a Ray head node's cluster port. Ray Client and the job server "
            "can't carry a run: give host:port, or run this script on the cluster with `ray job submit`."
        )


def _join(address: str) -> None:
    _refuse_url(address)
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or port is None:
        raise ValueError(f"{address!r} is no Ray address. Give host:port, 'auto' or 'local'.")
    # Ray itself would retry for many minutes.
    deadline = time.monotonic() + CONNECT_SECONDS
    while True:
        try:
            socket.create_connection((host, port), timeout=CONNECT_SECONDS).close()
            break
        except OSError as error:
            if time.monotonic() >= deadline:
                raise ConnectionError(
                    f"No Ray cluster answers at {address} ({error}). Check the address and that its head "
                    "node runs, or set RAY_ADDRESS=local to start a cluster on this machine."
                ) from None
            time.sleep(0.5)
    _init(address=address)


def _init(**arguments: Any) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(logging_level=logging.WARNING, **arguments)
    finally:  # Ray replaces the handler and never puts it back
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
