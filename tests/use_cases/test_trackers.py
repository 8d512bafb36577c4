"""The recipes for MLflow and for Weights & Biases, against their real clients and with no server."""

import importlib.util
import json
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from private import environment
from synthetic import writing

import capture

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}


def send(tracker, folder):
    """Runs the recipe on a run with a NaN, and returns the verdict in words."""
    if importlib.util.find_spec(tracker) is None:
        pytest.skip('It needs the extra "trackers"')
    with writing(folder / "run") as run:
        run.taps("hidden", np.float32([1, 2, np.nan]))
    # None of the user's own settings, which may name a server.
    own = {key: text for key, text in environment().items() if not key.startswith(("MLFLOW_", "WANDB_"))}
    command = [sys.executable, EXAMPLES / f"to_{tracker}.py", "run"]
    env = own | QUIET | {"HOME": str(folder)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return str(capture.check(folder / "run"))


def headline(report):
    return json.loads(re.search('id="data">(.*?)</script>', report.read_text())[1])["summary"]["headline"]


def test_mlflow_gets_the_verdict_and_the_report(tmp_path):
    words = send("mlflow", tmp_path)
    tags = dict(sqlite3.connect(tmp_path / "mlflow.db").execute("select key, value from tags"))
    assert (tags["capture.verdict"], tags["capture.causes"]) == ("faulty", "non-finite")
    (folder,) = tmp_path.glob("mlruns/**/artifacts/capture")
    assert (folder / "verdict.txt").read_text() == words
    assert headline(folder / "report.html") == words.splitlines()[0]


def test_wandb_gets_the_verdict_and_the_report(tmp_path):
    words = send("wandb", tmp_path)
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    (report,) = folder.glob("files/media/html/capture/*.html")
    assert headline(report) == words.splitlines()[0]
    # What `wandb sync` would send. Each value is JSON, behind its key.
    log = next(folder.glob("*.wandb")).read_bytes()
    assert re.search(rb'capture/verdict.{1,4}"faulty"', log, re.DOTALL)
    assert json.dumps(words).encode() in log
    assert report.name.encode() in log
