import subprocess
import sys
from pathlib import Path

import capture

JOB = Path(__file__).resolve().parents[2] / "deploy" / "train.py"


def test_the_job_runs_on_a_local_cluster(ray_cluster, tmp_path):
    command = [sys.executable, JOB, tmp_path / "run", "--workers", "2", "--epochs", "2"]
    job = subprocess.run(command, env=ray_cluster.environment, capture_output=True, text=True, timeout=900)
    assert job.returncode == 0, job.stderr[-12000:]
    assert "on 2 replica(s)" in job.stdout
    run = capture.open(tmp_path / "run")
    assert run.complete
    assert run.rows("hidden").shape == (2 * 2048, 64)
