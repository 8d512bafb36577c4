import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from private import environment, main, replace
from synthetic import writing

import capture

VALUES = np.random.default_rng(0).normal(size=(30, 4, 100)).astype("f4")
ODD = "odd\x1b[2J\nname"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name in ("good", "bad"):
        with writing(folder / name, description={"every": 1}) as run:
            run.taps("d/output", VALUES)
            run.taps(ODD, np.where((np.arange(30) == 7) & (name == "bad"), np.nan, np.arange(30.0)))
            run.taps("reduced", VALUES[: 30 if name == "good" else 20], stats=True)
    with writing(folder / "empty"):
        pass
    with writing(folder / "open") as run:
        run.taps("d/output", VALUES)
        run.flush()
        shutil.copytree(folder / "open", folder / "crashed")
    return folder


@pytest.fixture
def cli(runs, capsys, monkeypatch):
    monkeypatch.chdir(runs)

    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        assert "\x1b" not in out + err
        if status == 2:
            assert not out
            assert "Traceback" not in err
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out

    return call


def test_ls(cli):
    heading, _, *rows = cli("ls", "good").splitlines()
    assert heading.endswith("3 taps, complete")
    assert rows[0].split() == ["d/output", "30", "30", "train", "0", "29", "float32", "(4,", "100)"]
    assert rows[1].startswith(r"odd\x1b[2J\nname")
    assert [tap["name"] for tap in cli("ls", "good", "--json")["taps"]] == ["d/output", ODD, "reduced"]
    listed = {run["run"]: run["state"] for run in cli("ls", ".", "--json")}
    assert (listed["good"], listed["crashed"]) == ("complete", "still open, or crashed")


def test_ls_lists_a_run_that_is_linked_into_the_folder(cli, runs, tmp_path):
    (tmp_path / "latest").symlink_to(runs / "good")
    assert cli("ls", tmp_path, "--json") == [{"run": "latest", "state": "complete", "taps": 3, "dropped": 0}]


def test_show(cli):
    (record,) = cli("show", "good", "d/output", "--step", "3", "--json")
    np.testing.assert_array_equal(np.float32(record["value"]), VALUES[3])
    assert [record["value"] for record in cli("show", "bad", "odd*", "--step", "6:8", "--json")] == [6, "NaN"]
    assert "28 more records" in cli("show", "good", "d/output", "-n", "2")
    assert "..." in cli("show", "good", "d/output", "--step", "0")
    assert "..." not in cli("show", "good", "d/output", "--step", "0", "--full")
    assert f"max {VALUES[1].max():.6g}" in cli("show", "good", "reduced", "--step", "1")
    assert "no record matches" in cli("show", "good", "reduced", "--mode", "eval")
    assert cli("show", "good").splitlines()[-1].split() == ["every", "1"]


def test_stats(cli):
    stored, reduced = cli("stats", "good", "d/*", "reduced", "--step", "10:", "--json")
    for row in (stored, reduced):
        assert (row["records"], row["count"], row["min"]) == (20, VALUES[10:].size, VALUES[10:].min())
        assert row["std"] == pytest.approx(VALUES[10:].std())
    rows = cli("stats", "good", "reduced", "--records", "--json")
    np.testing.assert_allclose([row["l2"] for row in rows], np.linalg.norm(VALUES, axis=(1, 2)), rtol=1e-5)
    assert len(cli("stats", "good", "--records").splitlines()) == 91


def test_check(cli):
    verdict, gradients, loss, *_, dropped = cli("check", "good").splitlines()
    assert verdict == "Unknown: no findings, but the loss and the gradients were not both judged."
    assert "vanishing-gradient. The run has no gradients." in gradients
    assert 'The run has no loss. Record it with what="health".' in loss
    assert dropped == "No records were dropped."
    assert r"non-finite in 'odd\x1b[2J\nname' at step 7" in cli("check", "bad", status=1)
    (finding,) = cli("check", "bad", "--json", status=1)["findings"]
    assert (finding["rule"], finding["name"], finding["step"]) == ("non-finite", ODD, 7)
    cli("check", "bad", "--ignore", "non-finite")
    assert "Not judged" not in cli("check", "bad", "--checks", "all-zero,unchanging")


def test_check_says_what_it_could_not_see(cli, runs, tmp_path, capsys):
    with writing(tmp_path / "lossy") as run:
        run.transport.lose({"y": 2})
        run.flush()
        assert "2 records of y" in cli("check", tmp_path / "lossy", "--json", status=2)
        run.tap("x", np.nan)
    assert "not checked: 2 records of y" in cli("check", tmp_path / "lossy", status=1)
    assert "overfitting" in cli("check", tmp_path / "lossy", "--json", status=1)["unjudged"]

    (shutil.copytree(runs / "good", tmp_path / "copy") / "workers/0-0.json").unlink()
    assert main(["check", str(tmp_path / "copy")]) == 2
    assert "not complete: files are missing" in capsys.readouterr().out
    assert cli("ls", tmp_path / "copy", "--json")["missing"] == ["workers/0-0.json"]
    assert '"missing":["workers/0-0.json"]' in cli("report", tmp_path / "copy", "-o", "-")


@pytest.mark.parametrize(
    "arguments",
    [
        "stats good --json reduced --step 3 d/output",
        "stats --step 3 good reduced --traceback --json d/output",
        "--json --step 3 stats good reduced d/output",
        "stats --json --step 3 -- good reduced d/output",
        "stats good --json --step 3 -- reduced d/output",
    ],
)
def test_flags_may_stand_anywhere(cli, arguments):
    assert cli(*arguments.split()) == cli("stats", "good", "reduced", "d/output", "--step", "3", "--json")


def test_standard_output_and_folders(cli, runs, tmp_path):
    assert cli("report", "good", "-o", "-").lower().startswith("<!doctype html>")
    assert len(pd.read_csv(io.StringIO(cli("export", "good", "-o", "-", "reduced")))) == 30
    command = [sys.executable, "-m", "capture", "export", "good", "-o", "-", "--format", "npz"]
    with np.load(io.BytesIO(subprocess.check_output(command, cwd=runs))) as file:
        np.testing.assert_array_equal(file["d/output"], np.concatenate(VALUES))
    assert not (runs / "-").exists()
    for flags in (
        ["report"],
        ["export"],
        ["export", "--format", "npz"],
        ["export", "--format", "tensorboard"],
    ):
        cli(*flags, "good", "-o", f"{tmp_path}/new/")
    assert sorted(os.listdir(tmp_path / "new")) == ["good.csv", "good.npz", "report.html", "train"]


@pytest.mark.parametrize(
    "flag", ["--step=N", "--step=1,N", "--step=-N:", "--step=0:9:N", "--epoch=N", "--backward=-N", "-nN"]
)
def test_a_huge_number_is_explained(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["show", "run", "x", flag.replace("N", "9" * 30)])
    assert "is too large" in capsys.readouterr().err


def test_diff(cli):
    assert "No difference in 90 records" in cli("diff", "good", "good")
    assert "at step 7" in cli("diff", "good", "bad", status=1)
    result = cli("diff", "good", "bad", "--json", "--rtol", "0.5", status=1)
    assert (result["first"]["name"], result["taps"][0]["max_abs_error"], result["rtol"]) == (
        ODD,
        "Infinity",
        0.5,
    )
    assert "10 records had nothing" in cli("diff", "good", "bad", "reduced")
    cli("diff", "good", "bad", "reduced", "--strict", status=1)
    with pytest.warns(capture.CaptureWarning):
        capture.diff("good", "empty")


def test_export_and_seal(cli, runs, tmp_path):
    cli("export", "good", "d/output", "--step", "0:30:10", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as file:
        np.testing.assert_array_equal(file["d/output"], np.concatenate(VALUES[::10]))
    crashed = shutil.copytree(runs / "crashed", tmp_path / "crashed")
    assert cli("seal", crashed) == "Sealed 30 records.\n"
    assert cli("seal", crashed) == "There was nothing to seal.\n"


@pytest.mark.parametrize("run", ["empty", "crashed"])
def test_every_command_takes_an_empty_and_a_crashed_run(cli, run, tmp_path):
    for command in (["ls"], ["show"], ["stats"], ["stats", "--records"], ["check"], ["diff", run]):
        status = 2 if (command, run) == (["check"], "empty") else 0
        assert cli(*command, run, status=status)
        cli(*command, run, "--json", status=status)
    for command, file in (("report", "out.html"), ("export", "out.csv")):
        assert str(tmp_path / file) in cli(command, run, "-o", tmp_path / file)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("ls nowhere", "There is no run at"),
        ("check .", "Did you mean a folder inside it"),
        ("show good d/outptu", "error: No tap matches 'd/outptu'. Did you mean 'd/output'?"),
        ("check good --checks dead", "There is no rule 'dead'"),
        ("diff good bad --atol -1", "atol must be"),
        ("report good -o good", "is a folder"),
        ("report good -o good/zarr.json/x.html", "Can't write"),
        ("export good -o s3://bucket/x.csv", "is a URL"),
        ("check empty", "has no records"),
        ("ls good/zarr.json", "is a file"),
        ("seal good/zarr.json", "is a file"),
        ("export good -o - --format tensorboard", "can't go to standard output"),
        ("run -o - train.py", "can't go to standard output"),
        ("run", "Name the script"),
        ("run python train.py", "no `python` before it"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(cli, arguments, words):
    assert words in cli(*arguments.split(), status=2)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(runs, capsys, monkeypatch, terminal):
    replace(monkeypatch, PROGRESS_DELAY=0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert main(["check", str(runs / "good")]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Unknown: no findings")
    assert "Reading" in err if terminal else not err


def test_a_bad_flag_is_explained(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["show", "run", "x", "--step", "1-5"])
    assert "a range (10:20)" in capsys.readouterr().err


def test_analysis_imports_neither_tensorflow_nor_ray(runs, tmp_path):
    program = f"""
import sys
from private import main
for command in ("ls good", "stats good", "check good", "diff good good", "report good -o {tmp_path}/r.html",
                "export good --format tensorboard -o {tmp_path}/events"):
    assert main(command.split()) == 0
assert not {{"tensorflow", "keras", "ray"}} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", program], env=environment(), cwd=runs, check=True, capture_output=True
    )


def test_a_closed_pipe_ends_the_command_quietly(runs):
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "capture", "show", "good", "d/output", "-n", "0", "--full"]
    done = subprocess.run(command, cwd=runs, stdout=write, stderr=subprocess.PIPE, check=False)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")
