import subprocess
import sys

import pytest
from shell import ROOT, as_typed, commands
from synthetic import writing

import capture


@pytest.mark.slow
def test_the_job_runs_on_one_machine_as_the_docs_say(ray_cluster, tmp_path):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    train, look, *_ = commands("docs/guides/deploy.md")
    assert "on 2 replica(s)" in as_typed(train, tmp_path, ray_cluster.environment)
    assert "hidden" in as_typed(look, tmp_path).split()
    run = capture.open(tmp_path / "runs" / "first")
    assert run.complete
    assert run.rows("hidden").shape == (3 * 2048, 64)


@pytest.mark.slow
def test_the_job_fails_without_the_gpus_that_it_was_given_and_overwrites_nothing(ray_cluster, path):
    with writing(path) as old:
        old.tap("old", 1.0)
    command = [sys.executable, ROOT / "deploy/train.py", path, "--gpus-per-worker=2", "--if-exists=overwrite"]
    job = subprocess.run(command, env=ray_cluster.environment, capture_output=True, text=True, timeout=900)
    assert job.returncode == 1
    assert "2 GPU(s), but TensorFlow finds 0" in job.stderr
    assert "tensorflow[and-cuda]" in job.stderr
    assert capture.open(path).taps == ["old"]
