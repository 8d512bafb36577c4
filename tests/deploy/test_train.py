from shell import ROOT, as_typed, commands

import capture


def test_the_job_runs_on_one_machine_as_the_docs_say(ray_cluster, tmp_path):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    train, look, *_ = commands("docs/deploy.md")
    assert "on 2 replica(s)" in as_typed(train, tmp_path, ray_cluster.environment)
    assert "hidden" in as_typed(look, tmp_path).split()
    run = capture.open(tmp_path / "runs" / "first")
    assert run.complete
    assert run.rows("hidden").shape == (3 * 2048, 64)
