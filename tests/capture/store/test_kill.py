"""`kill -9` at seeded moments. A server that has done the imports forks each victim."""

import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from private import environment
from synthetic import writing

import capture

SERVER = """
import os, signal, sys, time, numpy as np, pandas
from synthetic import block
from private import Destination, connect, replace
replace(None, CHUNK_BYTES=8192, SEAL_COMMITS=4)  # so that kills land in chunks and seals too
for line in sys.stdin:
    path, delay = line.split()
    reading, flushed = os.pipe()
    if (child := os.fork()) == 0:
        os.write(flushed, (0).to_bytes(4))
        transport = connect(Destination(path), print)
        for step in range(10**6):
            transport.send([
                block("large", np.full((1, 3 + step % 2, 300), step + 1.0), step=step, seq=2 * step),
                block("small", np.array([step + 1]), step=step, seq=2 * step + 1),
            ])
            if step % 3 == 2:
                transport.flush()
                os.write(flushed, (step + 1).to_bytes(4))
    os.close(flushed)
    with open(reading, "rb") as pipe:
        said = pipe.read(8)
        time.sleep(float(delay))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        print(int.from_bytes((said + pipe.read())[-4:]), flush=True)
"""


def true_steps(path):
    """How many steps the run holds, having checked that they are whole, true and in a row."""
    records = list(capture.open(path).records())
    steps = len(records) // 2
    assert [(r.step, r.name) for r in records] == [
        (s, name) for s in range(steps) for name in ("large", "small")
    ]
    for record in records:
        shape = (3 + record.step % 2, 300) if record.name == "large" else ()
        assert record.value.shape == shape
        assert (record.value == record.step + 1).all()
    return steps


@pytest.mark.parametrize("kills", [10, pytest.param(50, marks=pytest.mark.slow)])
def test_a_killed_run_opens_holds_only_true_records_and_resumes(tmp_path, kills):
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=environment()) as server:
        for number, delay in enumerate(np.random.default_rng(0).uniform(0, 0.08, kills)):
            path = tmp_path / str(number)
            print(path, delay, file=server.stdin, flush=True)
            flushed = int(server.stdout.readline())
            steps = true_steps(path)
            assert steps >= flushed > 0
            assert not capture.open(path).complete
            if number % 2:
                capture.seal(path)
                assert true_steps(path) == steps

            with writing(path, if_exists="resume") as run:
                assert run.transport.next_steps == {"train": steps}
                run.tap("large", np.full((3 + steps % 2, 300), steps + 1.0), step=steps)
                run.tap("small", steps + 1, step=steps)
            assert true_steps(path) == steps + 1
            assert capture.open(path).complete
            assert pq.read_table(path / "index").num_rows == 2 * (steps + 1)

        print(path := tmp_path / "overwritten", 0.02, file=server.stdin, flush=True)
        server.stdout.readline()
        with writing(path, if_exists="overwrite") as run:
            run.tap("new", 1)
        assert (capture.open(path).taps, capture.open(path).complete) == (["new"], True)
