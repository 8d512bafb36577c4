"""Runs a script as the workers of a plain `TF_CONFIG` job, on loopback."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ports import free_ports

SUPPORT = Path(__file__).resolve().parent
PATIENCE = 600


@dataclass(frozen=True)
class Worker:
    process: subprocess.Popen
    log: Path

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")


@contextmanager
def started(
    arguments: Sequence[object], count: int, *, chief: bool = False, environment: Mapping[str, str] = {}
) -> Iterator[list[Worker]]:
    """Starts `python *arguments` for each worker, the chief last. Any still running at the end is killed."""
    addresses = [f"127.0.0.1:{port}" for port in free_ports(count)]
    cluster = {"chief": addresses[:1], "worker": addresses[1:]} if chief else {"worker": addresses}
    tasks = [{"type": role, "index": index} for role in cluster for index in range(len(cluster[role]))]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = []
        for rank, task in reversed(list(enumerate(tasks))):
            log = folder / f"{rank}.log"
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")])),
                    "TF_CONFIG": json.dumps({"cluster": cluster, "task": task}),
                    **environment,
                },
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            workers.insert(0, Worker(process, log))
        yield workers


def succeed(workers: Sequence[Worker]) -> None:
    """Waits for all workers, and fails as soon as one does, since its peers would wait for it."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        codes = [worker.process.poll() for worker in workers]
        if any(codes) or None not in codes:
            break
        time.sleep(0.2)
    logs = "\n".join(f"--- worker {rank}\n{worker.output[-6000:]}" for rank, worker in enumerate(workers))
    assert codes == [0] * len(workers), f"exit statuses {codes}\n{logs}"
