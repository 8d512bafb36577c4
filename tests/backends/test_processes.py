"""Whole programs, each in a process of its own."""

import subprocess
import sys

import numpy as np
import private
import pytest
from framework import only_jax
from ports import free_ports
from stored import assert_close, records

import capture


@only_jax
@pytest.mark.cluster
def test_two_processes_each_write_their_own_shards(tmp_path, path):
    import jax_job

    environment, port = private.environment() | {"JAX_NUM_CPU_DEVICES": "2"}, str(free_ports(1)[0])
    workers = [
        subprocess.Popen([sys.executable, jax_job.__file__, path, port, index], env=environment) for index in "01"
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    jax_job.train(tmp_path / "alone", jax_job.network(), np.split(jax_job.X, 4))
    run, alone = capture.open(path), capture.open(tmp_path / "alone")
    assert run.complete
    assert [(one.worker, len(one.value)) for one in records(path, "out/output", step=0)] == [(0, 4), (1, 4)]
    assert [one.worker for one in records(path, "out/kernel/grad")] == [0] * 4
    assert_close(run.rows("out/output").values, alone.rows("out/output").values)
    assert_close(run.stats("stats/out/output")["std"][:2], alone.stats("stats/out/output")["std"][:2])
    assert capture.diff(run, alone).first is None
    cause = capture.explain(run, jax_job.network())
    assert (cause.step, cause.layer, cause.examples) == (2, "root", [5])
