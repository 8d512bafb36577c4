"""A run that lacks any index, live or worker file says so, and names it."""

import contextlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from private import open_files, replace
from synthetic import writing

import capture
from capture import CaptureWarning, StoreError


def job(path, value, *, workers=1, cut_off=None, commits=5, **options):
    """Each step is a commit. `cut_off` gets a copy of the run as a kill would leave it."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        starts = [writing(path, worker=worker, workers=workers, **options) for worker in range(workers)]
        for worker, run in enumerate(list(pool.map(stack.enter_context, starts))):
            for step in range(commits):
                run.tap("x", value, step=step, worker=worker, replica=worker)
                run.flush()
        if cut_off:
            shutil.copytree(path, cut_off)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        replace(patch, SEAL_COMMITS=3)
        job(folder / "closed", 0, commits=8, cut_off=folder / "crashed")
        job(folder / "workers", 0, workers=3, commits=1)
        capture.seal(shutil.copytree(folder / "crashed", folder / "sealed"))
        job(shutil.copytree(folder / "crashed", folder / "resumed"), 1, if_exists="resume")
        job(folder / "resumed", 2, if_exists="resume", workers=2, commits=1)
    return folder


def remove(path, *patterns):
    found = [file for pattern in patterns for file in path.glob(pattern)]
    assert found
    for file in found:
        shutil.rmtree(file) if file.is_dir() else file.unlink()


def assert_named(path, name, **options):
    everything = capture.open(path, attempt="all", **options)
    assert not everything.complete
    assert name in repr(everything)
    with pytest.warns(CaptureWarning, match=f"are missing: .*{re.escape(name)}"):
        everything.index()
    everything.refresh()
    everything.index()  # it warns once


@pytest.mark.parametrize("kind", ["closed", "crashed", "sealed", "workers", "resumed"])
def test_any_one_file_or_folder_is_missed(runs, tmp_path, kind):
    whole = capture.open(runs / kind)
    assert (whole.complete, whole.taps) == (kind not in ("crashed", "sealed"), ["x"])
    files = [*(runs / kind).glob("*/*/*.parquet"), *(runs / kind).glob("workers/*.json")]
    path = shutil.copytree(runs / kind, tmp_path / "run")
    for file in {*files, *(file.parent for file in files), runs / kind / "index"}:
        key = file.relative_to(runs / kind)
        (path / key).rename(tmp_path / "away")
        assert_named(path, str(key.parent if key.suffix == ".parquet" else key))
        (tmp_path / "away").rename(path / key)


@pytest.mark.parametrize(
    "patterns",
    [["index/1-*/00000000-*"], ["index/2-w1-*"], ["*/1-*", "values/*/1-*"], ["*/2-*", "values/*/2-*"]],
)
def test_values_that_may_have_been_replaced_are_not_shown(runs, tmp_path, patterns):
    path = shutil.copytree(runs / "resumed", tmp_path / "run")
    remove(path, *patterns)
    run = capture.open(path)
    assert (run.complete, run.attempts) == (False, 3)
    for read in (lambda: run["x"], run.stats, lambda: capture.check(run)):
        with pytest.raises(StoreError, match=r"are missing: .*not known which earlier records"):
            read()


def test_the_loss_of_a_whole_attempt_outlasts_a_resume_and_ends_with_a_restore(runs, tmp_path):
    path = shutil.copytree(runs / "resumed", tmp_path / "run")
    remove(path, "*/0-*")
    job(path, 3, if_exists="resume", commits=1)
    assert_named(path, "workers/0-0.json")
    for folder in ("index", "workers"):
        shutil.copytree(runs / "resumed" / folder, path / folder, dirs_exist_ok=True)
    run = capture.open(path)
    assert (run.complete, run["x"].values.tolist()) == (True, [0, 0, 0, 1, 1, 1, 1, 3])


def test_a_resume_lists_the_commit_that_a_kill_kept_out_of_the_status(tmp_path):
    with writing(tmp_path / "live") as run:
        before = (tmp_path / "live/workers/0-0.json").read_bytes()
        run.tap("x", 0)
        run.flush()
        path = shutil.copytree(tmp_path / "live", tmp_path / "run")
    (path / "workers/0-0.json").write_bytes(before)
    job(path, 1, if_exists="resume", commits=0)
    assert capture.open(path).complete
    remove(path, "index/0-*")
    assert_named(path, "commit 0 in index/0-w0")


def test_a_worker_that_never_joined_is_not_missed(tmp_path):
    with pytest.raises(StoreError, match="did not join"), writing(tmp_path, workers=2, stall_timeout=0.01):
        pass
    job(tmp_path, 1, if_exists="resume", commits=1)
    assert capture.open(tmp_path).complete


def test_a_file_that_goes_after_the_run_was_opened_is_an_error_every_time(runs, tmp_path):
    path = shutil.copytree(runs / "closed", tmp_path / "run")
    run = capture.open(path)
    remove(path, "index/*/00000003-*")
    for _ in range(2):
        with pytest.raises(StoreError, match="lost files in index/0-w0"):
            run.index()


def test_a_file_is_missed_in_a_bucket(s3):
    job(s3.url, 0, commits=1)
    files = open_files(s3.url)
    files.delete_folder("index")
    assert_named(s3.url, "commit 0 in index/0-w0")


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    ("patterns", "name"),
    [
        (["index/0-*"], "index/0-w0-0-e926b0"),
        (["workers/0-0.json"], "workers/0-0.json"),
        (["workers/1-0.json", "live"], "workers/1-0.json"),
        (["*/0-*", "values/*/0-*"], "workers/0-0.json"),
    ],
)
def test_what_format_1_shows_of_a_missing_file(tmp_path, patterns, name, resume):
    path = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    remove(path, *patterns)
    if resume:
        job(path, np.float32(1), if_exists="resume", commits=1)
    assert_named(path, name)


def test_a_gap_in_the_commits_of_format_1(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    (file,) = path.glob("live/*/*")
    file.rename(file.with_name("00000002.parquet"))
    assert_named(path, "commits 0 to 1 in index/1-w0-0-37a4b5/")
    with pytest.raises(StoreError, match="attempt 1 replaced"):
        capture.open(path).index()
