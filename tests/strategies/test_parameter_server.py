import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from ports import free_ports
from stored import assert_close, column, records, values

import capture

pytestmark = pytest.mark.cluster

JOB = Path(__file__).parents[1] / "support" / "parameter_server_job.py"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    chief, ps, *workers = (f"127.0.0.1:{port}" for port in free_ports(4))
    command = [sys.executable, JOB, json.dumps({"chief": [chief], "ps": [ps], "worker": workers})]
    with ExitStack() as stack:
        for role, index in (("ps", "0"), ("worker", "0"), ("worker", "1")):
            server = stack.enter_context(subprocess.Popen([*command, role, index, folder]))
            stack.callback(server.kill)
        result = subprocess.run([*command, "chief", "0", folder], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-5000:]
    return folder


def test_a_step_is_the_one_in_which_its_function_was_scheduled(runs):
    steps = list(range(0, 60, 2))
    assert sorted(column(runs / "loop", "y", "step")) == steps
    for name, of_step in {"y": lambda n: 3 * n, "y/grad": lambda n: n, "compiled": lambda n: n + 1}.items():
        found = records(runs / "loop", name)
        assert len(found) == len(steps)
        assert all((record.value == of_step(record.step)).all() for record in found)
    index = capture.open(runs / "loop").index()
    assert set(index["worker"]) == {0, 1}
    assert not index.duplicated(["worker", "replica", "seq"]).any()
    assert capture.open(runs / "loop").complete


def test_a_compiled_function_runs_between_sessions_and_records_in_the_next(runs):
    assert sorted((r.step, r.value) for r in records(runs / "again", "compiled")) == [(0, 4), (1, 4)]


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_keras_fit(runs, steps_per_execution):
    path = runs / f"fit-{steps_per_execution}"
    assert sorted((r.step, r.epoch) for r in records(path, "y_pred")) == [(n, n // 32) for n in range(96)]
    inputs = values(path, "d/input")
    assert_close(values(path, "y_pred"), [x.sum(1, keepdims=True) for x in inputs])
    assert_close(values(path, "d/bias/grad"), [[2 * np.mean(x.sum(1) - x[:, 0])] for x in inputs])
    assert_close(values(path, "d/kernel"), [np.ones((32, 1))] * 96)


def test_a_compiled_step_on_a_remote_device_is_drained(runs):
    assert_close(values(runs / "remote", "x"), [np.full(500, n) for n in range(30)])


@pytest.mark.parametrize("way", ["eager-worker", "dispatched"])
def test_callbacks_strings_and_large_taps_on_another_machine(runs, way):
    for step in range(2):
        assert values(runs / way, "text", step=step) == [str(step).encode()]
        assert_close(values(runs / way, "large", step=step), [np.full(1 << 20, step)])
        assert values(runs / way, "i", step=step) == list(range(1100))
