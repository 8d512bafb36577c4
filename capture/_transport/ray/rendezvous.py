"""Enters a worker in its run, and chooses the node for its writer.

A folder is a folder on the machine of the Ray job's main program. A writer runs beside its worker, where
batches reach it through shared memory, unless that node can't see the run.
"""

from __future__ import annotations

import dataclasses
import os

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from capture._core.errors import StoreError
from capture._store import layout, rendezvous
from capture._store.protocol import Files
from capture._store.workers import Status
from capture._transport.protocol import Destination
from capture._transport.ray import cluster
from capture._transport.ray.actor import WriterConfig

#: What Ray may take to start a process, on top of any wait for the store.
START_SECONDS = 60.0
LEASE_SECONDS = 60.0

# A writer has the environment of its node, but must reach the bucket as its worker would.
_CREDENTIALS = ("AWS_", "GOOGLE_", "SERVICE_ACCOUNT")


def join(destination: Destination) -> WriterConfig:
    files = rendezvous.files_for(destination)
    destination = dataclasses.replace(destination, path=files.path)
    node = ray.get_runtime_context().get_node_id()
    driver_node = node if files.remote else cluster.driver_node()
    if driver_node == node:
        attempt, status = _join(files, destination)
    else:
        attempt, status = _join_on(driver_node, files, destination)
        if not _sees(files, attempt.run_id):
            node = driver_node
    credentials = {name: value for name, value in os.environ.items() if name.startswith(_CREDENTIALS)}
    return WriterConfig(
        destination, attempt, status, node, LEASE_SECONDS, credentials if files.remote else {}
    )


def _join(files: Files, destination: Destination) -> tuple[rendezvous.Attempt, Status]:
    attempt, own = rendezvous.join(files, destination)
    return attempt, own.status


def _join_on(node: str, files: Files, destination: Destination) -> tuple[rendezvous.Attempt, Status]:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(_join).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
    joined = task.remote(files, destination)
    try:
        return ray.get(joined, timeout=destination.stall_timeout + START_SECONDS)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        ray.cancel(joined, force=True)
        raise StoreError(
            f"Can't begin the run at {files.path} on the node of the job's main program: {error}\n"
            "Check that node, or record to a bucket (s3://, gs://)."
        ) from error


def _sees(files: Files, run_id: str) -> bool:
    try:
        return (layout.read_root(files) or {}).get("id") == run_id and os.access(files.path, os.W_OK)
    except OSError:
        return False
