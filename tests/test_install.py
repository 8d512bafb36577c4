"""A wheel, and an install from a git URL, each record and read a run away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys
from pathlib import Path
import tensorflow as tf
import capture

with capture.session("run"):
    tf.function(lambda x: capture.tap("x", x + 1))(tf.constant(41))
run = capture.open("run")
capture.report(run, "report.html")
folder = Path(sys.argv[1], "capture")
assert Path(sys.modules["capture._analysis"].__file__).parents[1] == folder and (folder / "py.typed").exists()
assert not {"analysis", "strategies"} & {path.name for path in folder.parent.iterdir()}
print(run["x"].values)
"""


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_works(tmp_path, way):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("capture", "strategies", "analysis"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "all"],
        ):
            call("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        requirement,
    )

    elsewhere = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert call(sys.executable, "-c", SCRIPT, site, **elsewhere) == "[42]\n"
    assert "x" in call(site / "bin" / "capture", "ls", "run", **elsewhere).split()
