"""`kill -9` at seeded moments of a writer that trims and merges, with a reader open. Each victim resumes the last."""

import subprocess
import sys

import numpy as np
import pytest
from growing import MAX_SIZE, true_steps
from private import environment

import capture

SERVER = """
import os, signal, sys, time, pandas
from growing import MAX_SIZE, blocks_of
from private import Destination, connect, replace
replace(None, SEAL_COMMITS=2, MERGED_FILES=2)
for line in sys.stdin:
    path, delay = line.split()
    reading, flushed = os.pipe()
    if (child := os.fork()) == 0:
        transport = connect(Destination(path, if_exists="resume", max_size=MAX_SIZE), print)
        for step in range(transport.next_steps.get("train", 0), 10**6):
            transport.send(blocks_of(step))
            transport.flush()
            os.write(flushed, (step + 1).to_bytes(4))
    os.close(flushed)
    with open(reading, "rb") as pipe:
        said = pipe.read(4)
        print("running", flush=True)
        time.sleep(float(delay))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        print(int.from_bytes((said + pipe.read())[-4:]), flush=True)
"""
ATTEMPTS = 5  # of one run


@pytest.mark.parametrize("kills", [5, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_run_holds_only_true_records(tmp_path, kills):
    trimmed = 0
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], stdin=-1, stdout=-1, text=True, env=environment()
    ) as server:
        for number, delay in enumerate(np.random.default_rng(0).uniform(0, 0.12, kills)):
            path = tmp_path / str(number // ATTEMPTS)
            print(path, delay, file=server.stdin, flush=True)
            assert server.stdout.readline() == "running\n"
            reader = capture.open(path)
            seen = true_steps(reader)
            flushed = int(server.stdout.readline())
            if number % 3 == 0:
                capture.seal(path)
            assert true_steps(reader) == seen > 0
            reader.refresh()
            assert true_steps(reader) >= max(flushed, seen)
            assert sum(file.stat().st_size for file in path.glob("values/*/*/*")) < 1.1 * MAX_SIZE
            trimmed += reader.index(step=0)["kind"][0] == "stats"
    assert trimmed or kills < 100  # a busy machine may not get that far in a few
